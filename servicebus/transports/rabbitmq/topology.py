"""This module declares queues, exchanges and bindings. Everything here runs on an I/O thread."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from amqp.exceptions import AccessRefused, NotFound, PreconditionFailed

from servicebus.errors import BrokerUnavailableError, QueueNotFoundError
from servicebus.transports.rabbitmq import delays
from servicebus.transports.rabbitmq.connection import AmqpConnection
from servicebus.transports.rabbitmq.dialing import reason_of

UNUSED_MILLISECONDS = 60_000
"""A temporary queue outlives its last consumer by this long."""
FOR_AN_ANCESTOR = "servicebus.ancestor"
"""A copy with this header was published to the exchange of one of its type's base classes."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    queue: str
    exchanges: frozenset[str] = frozenset()
    error_queue: str | None = None
    temporary: bool = False


def exchange_of(type_name: str) -> str:
    return type_name.replace(".", "")


def declare_endpoint(broker: AmqpConnection, endpoint: Endpoint, queue_type: str) -> None:
    # Not exclusive, or a reconnect would lose the replies in it.
    expiring = {"x-queue-type": "classic", "x-expires": UNUSED_MILLISECONDS}
    declare_queue(
        broker, endpoint.queue, expiring if endpoint.temporary else arguments_for(broker, queue_type)
    )
    for exchange in sorted(endpoint.exchanges):
        declare_exchange(broker, exchange, "fanout")
        broker.spare.queue_bind(endpoint.queue, exchange)
    if endpoint.error_queue is not None:
        declare_error_queue(broker, endpoint.error_queue, queue_type)


def restore_endpoint(broker: AmqpConnection, endpoint: Endpoint, queue_type: str) -> None:
    """Declare it again. If its queue was deleted, delayed messages find their way to the new one."""
    declare_endpoint(broker, endpoint, queue_type)
    with suppress(NotFound, AccessRefused):
        broker.spare.queue_bind(endpoint.queue, delays.DUE, endpoint.queue)


def unsubscribe(broker: AmqpConnection, queue: str, exchange: str) -> bool | None:
    """RabbitMQ answers alike whether or not there was a binding. Without the exchange there was none."""
    counts(broker, queue)  # Raises if the queue is missing.
    if not has_exchange(broker, exchange):
        return False
    broker.spare.queue_unbind(queue, exchange)
    return None


def delete_queue(broker: AmqpConnection, queue: str) -> None:
    """Its bindings go with it. What is still on the delay ladder will end among the undeliverable."""
    for name in (delays.exit_of(queue), queue):
        broker.spare.queue_delete(name)


def declare_error_queue(broker: AmqpConnection, name: str, queue_type: str) -> None:
    declare_queue(broker, name, arguments_for(broker, queue_type))
    # The exchange is for ServiceConnect's endpoints, which insist that it is not durable. We send straight to
    # the queue, so it does no harm if somebody has made it otherwise.
    with suppress(PreconditionFailed, AccessRefused):
        broker.spare.exchange_declare(name, "direct", durable=False, auto_delete=False)
        broker.spare.queue_bind(name, name)


def declare_exchange(
    broker: AmqpConnection, name: str, kind: str, arguments: Mapping[str, object] | None = None
) -> None:
    try:
        broker.spare.exchange_declare(name, kind, durable=True, auto_delete=False, arguments=arguments)
    except AccessRefused as refusal:
        # A user without the configure permission can still use what an administrator has made.
        try:
            broker.spare.exchange_declare(name, kind, passive=True)
        except NotFound:
            raise refusal from None


def depth(broker: AmqpConnection, queue: str) -> int:
    return counts(broker, queue)[0]


def counts(broker: AmqpConnection, queue: str) -> tuple[int, int]:
    """Count the messages that are waiting, and the consumers."""
    try:
        found = _send_declare(broker, queue, passive=True)
    except NotFound as error:
        raise missing(queue, error) from None
    return found.message_count, found.consumer_count


def missing(queue: str, error: NotFound) -> Exception:
    """RabbitMQ also answers "not found" for a queue whose node is down."""
    if _is_absent(error):
        return QueueNotFoundError.of(queue)
    return BrokerUnavailableError(f"Queue {queue!r} is out of reach: {reason_of(error)}. Try again.")


def _is_absent(error: NotFound) -> bool:
    return "NOT_FOUND - no queue" in reason_of(error)


def _send_declare(broker: AmqpConnection, name: str, **options: object) -> Any:
    """If another client makes the queue at that very moment, RabbitMQ says once that its node is down."""
    try:
        return broker.spare.queue_declare(name, **options)
    except NotFound as error:
        if _is_absent(error):
            raise
    return broker.spare.queue_declare(name, **options)


def declare_queue(broker: AmqpConnection, name: str, arguments: Mapping[str, object]) -> None:
    try:
        _send_declare(broker, name, durable=True, auto_delete=False, arguments=arguments)
    except (PreconditionFailed, AccessRefused) as refusal:
        # Its owner gave it other arguments, or we may use queues but not make them.
        try:
            _send_declare(broker, name, passive=True)
        except NotFound:
            raise refusal from None


def arguments_for(broker: AmqpConnection, queue_type: str) -> dict[str, object]:
    if queue_type == "classic":
        return {"x-queue-type": "classic"}  # A virtual host may have another default.
    # By default a quorum queue drops a message after 20 redeliveries. RabbitMQ 3 takes -1 literally.
    unlimited = -1 if broker.major_version >= 4 else 2**31 - 1
    return {"x-queue-type": "quorum", "x-delivery-limit": unlimited}


def delays_refused(reason: str) -> str:
    if at_queue_limit(reason):
        remedy = (
            f"Raise its max-queues, to leave room for {len(delays.RUNGS) + 3} shared delay queues and "
            "one more for each queue that gets delayed messages."
        )
    else:
        remedy = (
            r"Add ^servicebus\.delay\. to the user's configure, write and read patterns with rabbitmqctl "
            "set_permissions, and let it write to the queues that it delays messages for."
        )
    return f"Retries and delayed messages cannot use RabbitMQ's delay queues: {reason}. {remedy}"


def at_queue_limit(reason: str) -> bool:
    return "queue limit" in reason


def has_exchange(broker: AmqpConnection, name: str) -> bool:
    try:
        broker.spare.exchange_declare(name, "fanout", passive=True)
    except NotFound:
        return False
    return True
