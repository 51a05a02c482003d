"""Sending a message through the delays, for `servicebus doctor`."""

import asyncio
import secrets
from datetime import timedelta

from servicebus.errors import ConfigurationError
from servicebus.messages.envelope import Envelope
from servicebus.ports.examination import Remark
from servicebus.ports.transport import IConnection, IDelivery
from servicebus.transports.rabbitmq import delays, topology
from servicebus.transports.rabbitmq.publishing import ForbiddenError

_DELAY = timedelta(milliseconds=310)


async def probe_delays(connection: IConnection, within: float) -> Remark:
    queue = f"{delays.PREFIX}probe.Replies.{secrets.token_hex(16)}"
    arrived: asyncio.Queue[IDelivery] = asyncio.Queue()
    try:
        async with (
            connection.temporary_queue(queue),
            connection.consume(queue, arrived.put_nowait, prefetch=1),
        ):
            await connection.send(queue, Envelope(b'"A probe from servicebus doctor."', {}), delay=_DELAY)
            (await asyncio.wait_for(arrived.get(), within)).ack()
    except ConfigurationError as error:
        return Remark("error", topology.delays_refused(str(error).partition(". ")[0]))
    except ForbiddenError as error:
        return Remark("error", str(error))
    except TimeoutError:
        return Remark(
            "error",
            f"A message delayed by {_DELAY.total_seconds():g} s had not come after {within:g} s, "
            "so retries do not come either.",
            f"Look for a full or failed {delays.PREFIX}* queue: rabbitmqctl list_queues name state messages.",
        )
    return Remark("ok", "A probe came through the delay queues.")
