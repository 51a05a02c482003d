"""The hand-written chain on our transport and store: the most that any engine on top of them could do.

Like `by_hand`, it has no deduplication, no outbox and no history.
"""

import asyncio
import gc
import os

import msgspec
import uvloop

from benchmarks.contenders import gun
from servicebus.messages.envelope import Envelope
from servicebus.ports.transport import IDelivery
from servicebus.stores import store_from_url
from servicebus.transports import transport_from_url


async def main() -> None:
    async with (
        transport_from_url(os.environ["SERVICEBUS_TRANSPORT"]).connect() as connection,
        store_from_url(os.environ["SERVICEBUS_STORE"]) as store,
        asyncio.TaskGroup() as tasks,
    ):

        async def handle(delivery: IDelivery) -> None:
            message = msgspec.json.decode(delivery.envelope.body)
            key = message["OrderId"]
            if (found := await store.find_by_correlation_id(gun.DATA_TYPE, key)) is None:
                await store.insert(gun.DATA_TYPE, {"correlationId": key, "steps": 1})
            else:
                state = found.data | {"steps": found.data["steps"] + 1}
                await store.update(gun.DATA_TYPE, state, found.concurrency_token)
            queue = gun.QUEUE if message["Step"] < gun.STEPS else gun.SINK
            message["Step"] += 1
            await connection.send(queue, Envelope(msgspec.json.encode(message), delivery.envelope.headers))
            delivery.ack()

        def receive(delivery: IDelivery) -> None:
            tasks.create_task(handle(delivery))

        await gun.fired()
        async with connection.consume(gun.QUEUE, receive, prefetch=576) as consumer:  # As a worker's is.
            raise await consumer.failure()


if __name__ == "__main__":
    gc.set_threshold(50_000)  # As under `servicebus run`.
    uvloop.run(main())
