"""Taking one run's queues and sagas off servers that belong to the user."""

import asyncio
import sqlite3
from collections.abc import Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from servicebus import Bus, ITimeoutStore
from servicebus.demo.shop import TYPE_NAMES
from servicebus.drivers.sqlite import Database, absolute_path
from servicebus.errors import BrokerUnavailableError
from servicebus.formats.endpoints import ENDPOINTS
from servicebus.formats.heartbeats import HEARTBEATS, key_prefix
from servicebus.formats.record import side_type
from servicebus.formats.timers import PREFIXES
from servicebus.ports.store import ISagaListing, SagaKey
from servicebus.transports.sqlite import tables

_PAGE = 500
_PAST_EVERY_DEADLINE = timedelta(days=30)


async def remove_sagas(bus: Bus) -> None:
    """The store is open, and the workers have ended."""
    for saga_type, store in bus.saga_stores.items():
        for data_type in (side_type("history", saga_type), side_type("retention", saga_type), saga_type):
            while isinstance(store, ISagaListing) and (
                page := await store.list_sagas(data_type=data_type, limit=_PAGE)
            ):
                await asyncio.gather(*(store.delete(*saga.key) for saga in page))
    await bus.store.delete(ENDPOINTS, bus.name)
    if isinstance(bus.store, ISagaListing):
        after = SagaKey(HEARTBEATS, key_prefix(bus.name))
        for row in await bus.store.list_sagas(data_type=HEARTBEATS, after=after, limit=_PAGE):
            if row.data.get("endpoint") == bus.name:
                await bus.store.delete(*row.key)
    timeouts = getattr(bus.store, "timeouts", None)
    later = datetime.now(UTC) + _PAST_EVERY_DEADLINE
    for line in PREFIXES.values():
        while isinstance(timeouts, ITimeoutStore) and (
            due := await timeouts.claim_due(line + bus.name, later, _PAGE, timedelta(seconds=1))
        ):
            await asyncio.gather(*(timeouts.delete(timeout.id) for timeout in due))


async def remove_queues(url: str, queues: Sequence[str]) -> None:
    # Deleting a queue is not among the things that a transport offers, so this speaks to each broker itself.
    match url.strip().lower().partition("://")[0]:
        case "sqlite":
            await _remove_from_sqlite(url.strip(), queues)
        case "postgresql" | "postgres":
            await _remove_from_postgres(url.strip(), queues)
        case "amqp" | "amqps":
            await _remove_from_rabbitmq(url.strip(), queues)
        case "redis" | "rediss":
            await _remove_from_redis(url, queues)


async def _remove_from_sqlite(url: str, queues: Sequence[str]) -> None:
    def remove(db: sqlite3.Connection) -> None:
        for table in ("servicebus_routes", "servicebus_messages", "servicebus_consumers"):
            db.executemany(f"DELETE FROM {table} WHERE queue = ?", [(queue,) for queue in queues])

    database = Database(absolute_path(url), tables.SCHEMA, BrokerUnavailableError)
    await database.open()
    try:
        await database.change(remove)
    finally:
        await database.close()


async def _remove_from_postgres(url: str, queues: Sequence[str]) -> None:
    from servicebus.drivers.postgres.server import TIMEOUT, Server
    from servicebus.transports.postgres.tables import Tables

    async with Tables.opened(Server("The demo", url, None, TIMEOUT)) as database:
        for table in ("servicebus_subscriptions", "servicebus_messages", "servicebus_consumers"):
            await database.run(f"DELETE FROM {table} WHERE queue = ANY (%s)", [list(queues)])
        await database.run("DELETE FROM servicebus_queues WHERE name = ANY (%s)", [list(queues)])


async def _remove_from_rabbitmq(url: str, queues: Sequence[str]) -> None:
    from amqp.exceptions import AccessRefused, PreconditionFailed

    from servicebus.transports.rabbitmq.connection import AmqpConnection
    from servicebus.transports.rabbitmq.delays import exit_of
    from servicebus.transports.rabbitmq.io_thread import IoThread
    from servicebus.transports.rabbitmq.settings import read_settings
    from servicebus.transports.rabbitmq.topology import exchange_of

    def remove(broker: AmqpConnection) -> None:
        for queue in (*map(exit_of, queues), *queues):
            with suppress(AccessRefused):
                broker.spare.queue_delete(queue)
        # A poison queue has an exchange of its name. The types' exchanges stay while another run uses them.
        for exchange in (*queues, *map(exchange_of, TYPE_NAMES)):
            with suppress(AccessRefused, PreconditionFailed):
                broker.spare.exchange_delete(exchange, if_unused=True)

    async with aclosing(IoThread(read_settings(url, {}), "demo")) as io:
        await io.call(remove)


async def _remove_from_redis(url: str, queues: Sequence[str]) -> None:
    from servicebus.transports.redis.queues import Queues
    from servicebus.transports.redis.settings import read_settings
    from servicebus.transports.redis.transport import open_thread

    async with open_thread(read_settings(url, {})) as thread:
        for queue in queues:
            await thread.call(partial(Queues.remove, queue=queue))
