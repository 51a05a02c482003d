"""This module holds the RabbitMQ transport and its connections."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from datetime import timedelta
from typing import Literal

from servicebus.errors import BrokerUnavailableError, ConfigurationError
from servicebus.messages.addresses import is_reply_queue
from servicebus.messages.envelope import Envelope
from servicebus.ports.contents import IContents
from servicebus.ports.diagnostics import Examination
from servicebus.ports.transport import BriefDelay, IConnection, IConsumer, IDelivery, ListedQueue
from servicebus.transports.rabbitmq import topology
from servicebus.transports.rabbitmq.browsing import Browser
from servicebus.transports.rabbitmq.consuming import RabbitMqConsumer
from servicebus.transports.rabbitmq.contents import Contents
from servicebus.transports.rabbitmq.diagnostics import examine, list_queues
from servicebus.transports.rabbitmq.io_thread import IoThread
from servicebus.transports.rabbitmq.keeping import QueueKeeper
from servicebus.transports.rabbitmq.probing import probe_delays
from servicebus.transports.rabbitmq.publishing import Publisher
from servicebus.transports.rabbitmq.settings import Settings, read_settings


class RabbitMqTransport:
    """This transport uses RabbitMQ at `amqp://user:password@host:5672/vhost`, or `amqps://` for TLS.

    Join several URLs with `;` to fail over between them. Each setting can also be an option of the URL,
    with times in seconds, as in `?queue_type=quorum&heartbeat=10`. An argument wins over the URL.

    - `queue_type`: of the queues that are made. "classic" by default; "quorum" is replicated in a cluster.
    - `delivery_limit`: "lifted" vouches that quorum queues have none, so that a poison queue may be read.
    - `heartbeat`: 8 s, or the broker's if that is shorter. Two missed ones end a connection. Zero is off.
    - `confirm_timeout`: how long a send waits for the broker, 15 s.
    - `connect_timeout`: how long each address gets to answer, 5 s.
    - `ca_file`: the authorities to trust, in place of the system's.
    - `cert_file`, `key_file`: a client certificate.
    - `server_name`: the name that the broker's certificate must have, in place of the URL's host.
    """

    _messaging_system = "rabbitmq"

    networked = True

    def __init__(
        self,
        url: str,
        *,
        queue_type: Literal["classic", "quorum"] | None = None,
        delivery_limit: Literal["lifted"] | None = None,
        heartbeat: timedelta | float | None = None,
        confirm_timeout: timedelta | float | None = None,
        connect_timeout: timedelta | float | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        cert_file: str | os.PathLike[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
        server_name: str | None = None,
    ) -> None:
        arguments = {
            "queue_type": queue_type,
            "delivery_limit": delivery_limit,
            "heartbeat": heartbeat,
            "confirm_timeout": confirm_timeout,
            "connect_timeout": connect_timeout,
            "ca_file": ca_file,
            "cert_file": cert_file,
            "key_file": key_file,
            "server_name": server_name,
        }
        self._settings = read_settings(url, arguments)

    def __repr__(self) -> str:
        return f"<RabbitMqTransport {self._broker_address}>"

    @property
    def _broker_address(self) -> str:
        return f"{self._settings.where} vhost {self._settings.addresses[0].vhost!r}"

    @property
    def _server(self) -> tuple[str, int]:
        first = self._settings.addresses[0]
        return first.host, first.port

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[IConnection]:
        async with aclosing(_Connection(self._settings)) as connection:
            await connection.open()
            yield connection

    @asynccontextmanager
    async def _contents(self) -> AsyncIterator[IContents]:
        async with aclosing(IoThread(self._settings, "migrating")) as io:
            yield Contents(io)

    def _topic_of(self, type_name: str) -> str:
        return topology.exchange_of(type_name)

    async def _unsubscribe(self, queue: str, type_name: str) -> bool | None:
        exchange = self._topic_of(type_name)
        _check_names(queue, exchange)
        async with aclosing(IoThread(self._settings, "unsubscribing")) as io:
            return await io.call(lambda broker: topology.unsubscribe(broker, queue, exchange))

    async def _list_queues(
        self, candidates: Collection[str] = (), *, roll_call: bool = False
    ) -> list[ListedQueue]:
        names = sorted(name for name in set(candidates) if _is_a_name(name) and not is_reply_queue(name))
        async with aclosing(IoThread(self._settings, "listing")) as io:
            return await io.call(lambda broker: list_queues(broker, names))

    async def _delete_queue(self, queue: str) -> None:
        _check_names(queue)
        async with aclosing(IoThread(self._settings, "deleting")) as io:
            await io.call(lambda broker: topology.delete_queue(broker, queue))

    async def _examine_queues(self, queues: Mapping[str, Collection[str]]) -> Examination:
        _check_names(*queues)
        async with aclosing(IoThread(self._settings, "examining")) as io:
            found = await io.call(lambda broker: examine(broker, self._settings, queues))
        async with self.connect() as connection:
            found.remarks.append(await probe_delays(connection, self._settings.reply_timeout))
        return found


class _Connection:
    def __init__(self, settings: Settings) -> None:
        self._publishing = IoThread(settings, "publishing")
        self._consuming = IoThread(settings, "consuming", admitted=True)
        self._publisher = Publisher(self._publishing)
        self._keeper = QueueKeeper(self._publisher, self._consuming)

    async def open(self) -> None:
        await self._publishing.call(self._publisher.channel_on)

    async def aclose(self) -> None:
        if not self._publishing.inherited:
            self._keeper.stop()
            await asyncio.gather(self._publishing.aclose(), self._consuming.aclose())

    async def _check_for_worker(self, endpoint: str) -> None:
        await self._keeper.start(endpoint)
        self._publishing.started = True

    async def declare(
        self, queue: str, *, subscriptions: Collection[str] = (), error_queue: str | None = None
    ) -> None:
        exchanges = frozenset(map(topology.exchange_of, subscriptions))
        _check_names(queue, *exchanges, *([] if error_queue is None else [error_queue]))
        endpoint = topology.Endpoint(queue, exchanges, error_queue)
        await self._publishing.call(lambda broker: self._publisher.declare(broker, endpoint))

    @asynccontextmanager
    async def temporary_queue(self, queue: str) -> AsyncIterator[None]:
        _check_names(queue)
        endpoint = topology.Endpoint(queue, temporary=True)
        await self._publishing.call(lambda broker: self._publisher.declare(broker, endpoint))
        try:
            yield
        finally:
            if not self._publishing.inherited:
                with suppress(BrokerUnavailableError):  # It expires.
                    await self._publishing.call(lambda broker: self._publisher.remove(broker, queue))

    def send(self, queue: str, envelope: Envelope, *, delay: timedelta | None = None) -> Awaitable[None]:
        if isinstance(delay, BriefDelay):
            return self._publisher.send_with_brief_delay(queue, envelope, delay)
        return self._publisher.send(queue, envelope, delay)

    def publish(self, type_name: str, envelope: Envelope) -> Awaitable[None]:
        return self._publisher.publish(type_name, envelope)

    def consume(
        self, queue: str, receive: Callable[[IDelivery], None], *, prefetch: int
    ) -> AbstractAsyncContextManager[IConsumer]:
        _check_names(queue)
        return RabbitMqConsumer(self._consuming, self._publisher, queue, receive, prefetch).running()

    def browse(self, queue: str) -> AbstractAsyncContextManager[AsyncIterator[IDelivery]]:
        _check_names(queue)
        return Browser(self._consuming, queue).running()

    async def depth(self, queue: str) -> int:
        _check_names(queue)
        return await self._consuming.call(lambda broker: topology.depth(broker, queue))


def _is_a_name(name: str) -> bool:
    # The broker makes up a name for an empty one, and silently removes line breaks.
    return name.isprintable() and 0 < len(name.encode()) < 256


def _check_names(*names: str) -> None:
    for name in names:
        if not _is_a_name(name):
            raise ConfigurationError(
                f"RabbitMQ cannot take the name {name[:60]!r}. Use 1 to 255 bytes of printable text."
            )
