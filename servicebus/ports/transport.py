"""A transport keeps durable queues, and delivers each message at least once."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import NamedTuple, Protocol, runtime_checkable

from servicebus.messages.envelope import Envelope
from servicebus.ports.store import ISagaStore


class BriefDelay(timedelta):
    """A delay of under a second, which a transport may leave to the worker that gets the message."""


class IDelivery(Protocol):
    """A consumer holds a message. Unless it is acknowledged, it returns to its queue when they let go."""

    @property
    def envelope(self) -> Envelope:
        """It is as it was sent, without any header that the broker or the transport owns."""

    @property
    def redelivered(self) -> bool:
        """This says whether a consumer has held it before and did not acknowledge it."""

    @property
    def published(self) -> bool:
        """This says whether it came through a subscription and was not sent to this queue."""

    @property
    def held(self) -> bool:
        """This is false once the transport knows that the broker has taken it back."""

    def ack(self) -> None:
        """Remove it from the queue, promptly but in the background.

        Never raises. A second call does nothing, nor does a call on a delivery that is no longer held.
        """


@runtime_checkable
class IKnowsOfOutages(Protocol):
    """This delivery's broker takes back every held message when a connection is lost."""

    @property
    def _follows_an_outage(self) -> bool:
        """This says whether it came again soon after the worker had to reconnect."""


class IConsumer(Protocol):
    @property
    def active(self) -> bool:
        """This is false while the transport is restoring a lost connection or queue."""

    async def stop(self) -> None:
        """Take no more messages. Those delivered stay held and can still be acknowledged."""

    async def failure(self) -> BaseException:
        """Wait until intake has ended for a reason that reconnecting cannot mend, and give the reason."""


class IConnection(Protocol):
    """It belongs to the event loop that opened it, and reconnects by itself.

    Calls raise `BrokerUnavailableError`, within a bounded time, when the broker is unreachable or does not
    confirm. The message may still have arrived.
    """

    async def declare(
        self, queue: str, *, subscriptions: Collection[str] = (), error_queue: str | None = None
    ) -> None:
        """Make the queue and the poison queue if they are missing, and subscribe to these type names."""

    def temporary_queue(self, queue: str) -> AbstractAsyncContextManager[None]:
        """Make a queue that lasts, through reconnects, while the block consumes it. Leaving removes it.

        If the process dies, the queue goes away by itself, a minute or more later.
        """

    def send(self, queue: str, envelope: Envelope, *, delay: timedelta | None = None) -> Awaitable[None]:
        """It finishes once the broker has the message for good. Calls made in order arrive in order.

        A delayed message is never early, does not wait behind a longer delay, and is held by no consumer.
        A message with a `BriefDelay` may arrive out of order, and may wait in its consumer.
        Raises `QueueNotFoundError`, or `MessageRefusedError` if the broker will not take it.
        """

    def publish(self, type_name: str, envelope: Envelope) -> Awaitable[None]:
        """Send to every queue that subscribes to the type, online or not. There may be none.

        The header `PublishedAs` holds `type_name` if that is not the message's own. It may lose its dots.
        """

    def consume(
        self, queue: str, receive: Callable[[IDelivery], None], *, prefetch: int
    ) -> AbstractAsyncContextManager[IConsumer]:
        """Call `receive` on the event loop, in queue order, with at most `prefetch` deliveries held.

        A delivery stays held for as long as its process lives. Leaving the block writes out the
        acknowledgements and returns the other deliveries to the queue.
        """

    def browse(self, queue: str) -> AbstractAsyncContextManager[AsyncIterator[IDelivery]]:
        """Give each message that is waiting now, once, oldest first. It raises `QueueNotFoundError`.

        Leaving the block writes out the acknowledgements; the other messages stay in the queue.
        """

    async def depth(self, queue: str) -> int:
        """Count the messages that are neither held nor delayed. It raises `QueueNotFoundError`."""


@runtime_checkable
class ITransport(Protocol):
    """It holds only settings. Making one does no I/O, and it may be used from any thread or after a fork."""

    @property
    def networked(self) -> bool:
        """This says whether workers on other machines can share its queues."""

    def connect(self) -> AbstractAsyncContextManager[IConnection]:
        """Open a new, independent connection.

        Entering raises `ConfigurationError` on refused credentials, and `BrokerUnavailableError` promptly
        if nothing answers. Neither shows a password.
        """


@runtime_checkable
class IUnsubscribingTransport(Protocol):
    """The shipped transports offer this for `servicebus endpoints unsubscribe`."""

    def _topic_of(self, type_name: str) -> str:
        """Give the broker's name for the type. Types with one topic share a subscription."""

    async def _unsubscribe(self, queue: str, type_name: str) -> bool | None:
        """Say if it was subscribed, or None if the broker cannot tell. It raises `QueueNotFoundError`."""


class ListedQueue(NamedTuple):
    """What the broker cannot tell is None."""

    name: str
    subscriptions: list[str] | None
    waiting: int
    delayed: int | None
    consumers: int | None


@runtime_checkable
class IQueueListing(IUnsubscribingTransport, Protocol):
    """The shipped transports let tools list and delete their queues."""

    async def _list_queues(
        self, candidates: Collection[str] = (), *, roll_call: bool = False
    ) -> list[ListedQueue]:
        """Give the queues by name, without the temporary ones. It creates nothing.

        A broker that cannot list gives those of `candidates` that exist. Where an idle consumer looks like a
        dead one, as on SQLite, `roll_call` spends two seconds to tell them apart.
        """

    async def _delete_queue(self, queue: str) -> None:
        """Delete it with its messages and subscriptions. A missing queue is not an error."""


@runtime_checkable
class IDatabaseTransport(Protocol):
    """Its queues are in a database that can hold the sagas too."""

    def _own_store(self) -> ISagaStore:
        """Give a store in that database, for a bus that names none."""

    def _share_with(self, store: object) -> None:
        """If the store is in that database, use its pool, and wake workers for its outbox."""


@runtime_checkable
class IBrowsedInPlace(Protocol):
    """Its browsers look at messages where they lie, so several may see the same one."""

    def _turn_to_take(self, queue: str) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        """Wait until no other connection has the turn. It gives a check, which raises if the turn is lost."""

    async def _depth_and_newest(self, queue: str) -> tuple[int, int]:
        """Give the depth, and a number that is higher for a later message, of the last that is waiting."""


@runtime_checkable
class IWakingConnection(Protocol):
    """It hears when an application commits to an outbox, which spares the wait for the next poll."""

    def _wake_for(self, timer_queue: str, wake: Callable[[], None]) -> None: ...


class Broker(NamedTuple):
    """A transport states which broker it leads to. Two with equal values lead to the same queues."""

    system: str
    """Telemetry shows this name, such as `rabbitmq`. It is `_messaging_system`, or the class's name."""
    address: object
    """This is the transport's `_broker_address`. One that states none shares its queues with no other."""
    server: tuple[str, int] | tuple[()]
    """A broker on the network has a host and a port, which are the transport's `_server`."""


def broker_of(transport: ITransport) -> Broker:
    system = getattr(type(transport), "_messaging_system", type(transport).__name__)
    address = getattr(transport, "_broker_address", id(transport))
    match getattr(transport, "_server", None):
        case (str(host), int(port)):
            return Broker(system, address, (host, port))
    return Broker(system, address, ())
