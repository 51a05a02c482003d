"""`servicebus doctor` sends a probe through the delay queues."""

import asyncio
import secrets
from datetime import timedelta

from servicebus.errors import BrokerUnavailableError, ConfigurationError
from servicebus.messages.envelope import Envelope
from servicebus.ports.diagnostics import Remark
from servicebus.ports.transport import IConnection, IDelivery
from servicebus.transports.rabbitmq import delays, topology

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
        reason = str(error).partition(". ")[0]
        if topology.at_queue_limit(reason):
            return Remark("error", topology.delays_refused(reason))
        # A user that may make no queue can still watch them, or work on those that were made for it.
        advice = f"Run doctor as a user with configure, write and read on {delays.PREFIX}*."
        return Remark("note", f"No probe was sent through the delay queues. {reason}.", advice)
    except BrokerUnavailableError as error:
        return Remark("error", f"A probe could not be sent through the delay queues. {error}")
    except TimeoutError:
        return Remark(
            "error",
            f"A message delayed by {_DELAY.total_seconds():g} s had not come after {within:g} s, "
            "so retries do not come either.",
            f"Look for a full or failed {delays.PREFIX}* queue: rabbitmqctl list_queues name state messages.",
        )
    return Remark("ok", "A probe came through the delay queues.")
