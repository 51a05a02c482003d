"""The canary is an unused queue with one message. AMQP does not show policies, but it shows what they do.

An exchange of the same name, which no policy removes, says that the queue and its message were there.
"""

from typing import Final, Literal, TypeAlias

from servicebus.errors import QueueNotFoundError
from servicebus.messages.envelope import Envelope
from servicebus.ports.diagnostics import Remark
from servicebus.transports.rabbitmq import delays, topology
from servicebus.transports.rabbitmq.connection import AmqpConnection
from servicebus.transports.rabbitmq.publishing import Publisher

State: TypeAlias = Literal["absent", "well", "deleted", "emptied"]

NAME: Final = f"{delays.PREFIX}canary"

_REMEDY = (
    "Exempt this bus's queues: rabbitmqctl set_policy -p <vhost> --apply-to queues --priority 1000 "
    r"""servicebus '^(servicebus\..*|errors|audit|<endpoints>)$|\.Suspects$' """
    """'{"overflow":"reject-publish"}'. An operator policy must itself be narrowed. Then restart a worker."""
)
FINDINGS: Final[dict[State, Remark]] = {
    "deleted": Remark(
        "warning",
        f"The unused queue {NAME!r} was deleted, as a policy with `expires` does. Running workers keep the "
        "delay and poison queues alive, but if none runs for that long, those go with their messages.",
        _REMEDY,
    ),
    "emptied": Remark(
        "error",
        f"The message in {NAME!r} was dropped, as a policy with `message-ttl` does. Such a policy also drops "
        "what waits that long in the poison queue or an endpoint's queue.",
        _REMEDY,
    ),
}


def look(broker: AmqpConnection) -> State:
    """This runs on an I/O thread."""
    if _read(broker) == "well":
        return "well"
    # It is read again, because another worker may have placed it since.
    return _read(broker) if topology.has_exchange(broker, NAME) else "absent"


def _read(broker: AmqpConnection) -> State:
    try:
        # A quorum queue that is slow to answer counts as empty, so it is asked more than once.
        for _ in range(3):
            if topology.depth(broker, NAME):
                return "well"
    except QueueNotFoundError:
        return "deleted"
    return "emptied"


async def place(publisher: Publisher) -> None:
    def prepare(broker: AmqpConnection) -> None:
        broker.spare.exchange_delete(NAME)
        topology.declare_queue(broker, NAME, topology.arguments_for(broker, "quorum"))

    await publisher.io.call(prepare)
    await publisher.send(NAME, Envelope(b'"Leave this here. It shows whether a policy drops it."', {}), None)
    await publisher.io.call(lambda broker: topology.declare_exchange(broker, NAME, "fanout"))
