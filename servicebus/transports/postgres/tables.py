"""Statements on the transport's tables, apart from sending and consuming."""

import hashlib
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Final, TypeAlias

import psycopg

from servicebus.drivers.postgres.location import Location
from servicebus.drivers.postgres.parts import DURABLY
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.server import Server
from servicebus.drivers.postgres.statements import Row, escape, to_json
from servicebus.errors import (
    BrokerUnavailableError,
    InvalidMessageError,
    MessageRefusedError,
    QueueNotFoundError,
    StoreUnavailableError,
)
from servicebus.transports.deliveries import Message
from servicebus.transports.packing import unpack_fields
from servicebus.transports.postgres.schema import LIVE_QUEUE, NOW, PART, between_consumers

Key: TypeAlias = tuple[int, int, int]
"""A row has this id, holder and due time."""

TEMPORARY_MILLISECONDS = 60_000

_NAMES: Final = "jsonb_array_elements_text(%s::jsonb)"
_DECLARE: Final = f"""
    WITH queues AS (
        INSERT INTO servicebus_queues SELECT * FROM {_NAMES} ORDER BY 1 ON CONFLICT DO NOTHING
    ), subscriptions AS (
        INSERT INTO servicebus_subscriptions SELECT *, %s FROM {_NAMES} ORDER BY 1 ON CONFLICT DO NOTHING
    ) SELECT {DURABLY}"""
_EXISTS: Final = f"SELECT true FROM servicebus_queues WHERE name = %s AND {LIVE_QUEUE}"
_UNSUBSCRIBE: Final = (
    f"DELETE FROM servicebus_subscriptions WHERE queue = %s AND type = %s RETURNING {DURABLY}"
)
_DELETE_QUEUE: Final = f"""
    WITH queue AS (DELETE FROM servicebus_queues WHERE name = %s),
        subscriptions AS (DELETE FROM servicebus_subscriptions WHERE queue = %s),
        messages AS (DELETE FROM servicebus_messages WHERE queue = %s)
    SELECT {DURABLY}"""
_LEASE_QUEUE: Final = f"""
    INSERT INTO servicebus_queues VALUES (%s, {NOW} + %s)
    ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at RETURNING {DURABLY}"""
# The row of a queue outlives it for a while, so that a send which was under way leaves nothing behind.
_REMOVE_LAPSED: Final = f"""
    WITH gone AS (
        DELETE FROM servicebus_queues WHERE name IN (
            SELECT name FROM servicebus_queues WHERE expires_at < {NOW} - {TEMPORARY_MILLISECONDS}
            FOR UPDATE SKIP LOCKED
        ) RETURNING name
    ) DELETE FROM servicebus_messages WHERE queue = ANY (ARRAY(TABLE gone))"""
# A dead consumer's messages count as waiting even while no other consumer is there to take them back.
WAITING: Final = f"""(
    SELECT id, holder, due_at FROM servicebus_messages WHERE queue = %s AND holder = 0 AND due_at <= {NOW}
    UNION ALL
    SELECT orphan.* FROM {between_consumers("%s", f"expires_at > {NOW}")}, LATERAL (
        SELECT id, holder, due_at FROM servicebus_messages WHERE queue = %s AND holder > low AND holder < high
        OFFSET 0
    ) AS orphan
) AS waiting"""
_BY_KEY: Final = """
    FROM jsonb_array_elements(%s::jsonb) AS key, LATERAL (
        SELECT ctid, * FROM servicebus_messages
        WHERE queue = %s AND id = (key ->> 0)::bigint AND holder = (key ->> 1)::bigint
            AND due_at = (key ->> 2)::bigint
        LIMIT 1
    ) AS found"""
_READ: Final = f"SELECT id, holder, due_at, published, redelivered, properties, body {_BY_KEY} ORDER BY id"
_REMOVE: Final = f"""
    WITH removed AS (DELETE FROM servicebus_messages WHERE ctid = ANY (ARRAY(SELECT found.ctid {_BY_KEY})))
    SELECT {DURABLY}"""
# A turn is a lease like a consumer's. Its id comes from the queue's name, and its `queue` is the holder.
_EXTEND_TURN: Final = (
    f"UPDATE servicebus_consumers SET expires_at = {NOW} + %s WHERE id = %s AND queue = %s RETURNING true"
)
_TAKE_TURN: Final = f"""
    INSERT INTO servicebus_consumers AS turn (expires_at, id, queue) VALUES ({NOW} + %s, %s, %s)
    ON CONFLICT (id) DO UPDATE SET queue = excluded.queue, expires_at = excluded.expires_at
    WHERE turn.expires_at <= {NOW} OR turn.queue = excluded.queue RETURNING true"""


@contextmanager
def as_a_broker() -> Iterator[None]:
    """The driver's errors are worded for both, but are a store's."""
    try:
        yield
    except StoreUnavailableError as error:
        raise BrokerUnavailableError(str(error)) from None
    except InvalidMessageError as error:
        raise MessageRefusedError(str(error)) from None


class Tables:
    def __init__(self, source: ConnectionSource, location: Location) -> None:
        self.source = source
        self.location = location
        self.search_path = location.search_path

    @classmethod
    @asynccontextmanager
    async def opened(cls, server: Server) -> AsyncIterator["Tables"]:
        async with server.opened() as source:
            with as_a_broker():
                location = await PART.install(source)
            yield cls(source, location)

    async def run(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        with as_a_broker():
            try:
                return await self.source.run(self.location.qualified(sql), parameters, binary=True)
            except psycopg.Error as error:
                raise self.source.translated(error) from None

    async def declare(self, queues: Collection[str], subscriber: str, types: Collection[str]) -> None:
        await self.run(_DECLARE, [to_json(list(queues)), escape(subscriber), to_json(list(types))])

    async def require(self, queue: str) -> None:
        if not await self.run(_EXISTS, [escape(queue)]):
            raise QueueNotFoundError.of(queue)

    async def unsubscribe(self, queue: str, type_name: str) -> bool:
        await self.require(queue)
        return bool(await self.run(_UNSUBSCRIBE, [escape(queue), escape(type_name)]))

    async def delete_queue(self, queue: str) -> None:
        await self.run(_DELETE_QUEUE, [escape(queue)] * 3)

    async def keep_temporary(self, queue: str) -> None:
        await self.run(_LEASE_QUEUE, [escape(queue), TEMPORARY_MILLISECONDS])
        await self.run(_REMOVE_LAPSED)

    async def remove_temporary(self, queue: str) -> None:
        await self.run(_LEASE_QUEUE, [escape(queue), 0])
        await self.run("DELETE FROM servicebus_messages WHERE queue = %s", [escape(queue)])

    async def depth_and_newest(self, queue: str) -> tuple[int, int]:
        await self.require(queue)
        sql = f"SELECT count(*), coalesce(max(id), 0) FROM {WAITING}"
        [(count, newest)] = await self.run(sql, [escape(queue)] * 3)
        return count, newest

    async def claim_turn(self, queue: str, *, holder: str, milliseconds: int, new: bool) -> bool:
        id = 1 + int.from_bytes(hashlib.sha256(escape(queue).encode()).digest()[:7])
        return bool(await self.run(_TAKE_TURN if new else _EXTEND_TURN, [milliseconds, id, f"turn:{holder}"]))

    async def waiting(self, queue: str) -> list[Key]:
        await self.require(queue)
        return await self.run(f"SELECT * FROM {WAITING} ORDER BY id", [escape(queue)] * 3)

    async def read(self, queue: str, keys: Sequence[Key]) -> list[Message]:
        found = await self.run(_READ, [to_json(keys), escape(queue)])
        return [
            Message((id, holder, due_at), unpack_fields(properties, body), published, redelivered)
            for id, holder, due_at, published, redelivered, properties, body in found
        ]

    async def remove(self, queue: str, keys: Sequence[Key]) -> list[None]:
        await self.run(_REMOVE, [to_json(keys), escape(queue)])
        return [None] * len(keys)
