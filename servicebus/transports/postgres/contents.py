"""This module reads and adds the rows of a whole queue, for `servicebus migrate`."""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import AsyncExitStack
from typing import Final

from servicebus.drivers.postgres.parts import DURABLY
from servicebus.drivers.postgres.server import Server
from servicebus.drivers.postgres.statements import escape, to_json, unescape
from servicebus.ports.contents import Queued, due_in
from servicebus.transports.contents import WINDOW, PackedContents
from servicebus.transports.deliveries import PAGE_SIZE
from servicebus.transports.packing import delay_milliseconds, pack_fields
from servicebus.transports.postgres.diagnostics import examine
from servicebus.transports.postgres.schema import NOW
from servicebus.transports.postgres.tables import Tables

# The server may still be running the insert of a process that was killed, so a reader waits for its lock.
_LOCK: Final = "SELECT true FROM pg_advisory_xact_lock(hashtextextended('migrate ' || %s, 0))"
_KEYS: Final = f"""
    SELECT id, holder, due_at, due_at - {NOW} FROM servicebus_messages
    WHERE queue = %s AND id > %s ORDER BY id LIMIT {WINDOW}"""
_APPEND: Final = f"""
    WITH locked AS MATERIALIZED ({_LOCK}), added AS (
        INSERT INTO servicebus_messages (queue, due_at, published, properties, body)
        SELECT %s, CASE delay WHEN 0 THEN 0 ELSE {NOW} + delay END, published,
            substr(packed, at, head), substr(packed, at + head, size)
        FROM locked, (SELECT %b::bytea AS packed) AS bytes, jsonb_to_recordset(%s::jsonb)
            AS copy(delay bigint, published boolean, at integer, head integer, size integer)
        ORDER BY at
    ) SELECT {DURABLY}"""
_IDENTITY: Final = """
    SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database()::text, tableoid::text
    FROM servicebus_queues LIMIT 1"""


class Contents(PackedContents):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._stack = AsyncExitStack()
        self._tables: Tables | None = None

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def identity(self) -> object:
        return await self._tables.run(_IDENTITY) if self._tables else None

    async def consumers(self, queue: str) -> int | None:
        # Opening would make the tables, so the doctor's look comes first.
        facts = (await examine(self._server.new_source(), {queue: ()})).queues.get(queue)
        if facts is None:
            return None
        await self._opened()
        return facts.consumers

    async def subscriptions(self, queue: str) -> set[str]:
        if (tables := await self._having(queue)) is None:
            return set()
        found = await tables.run(
            "SELECT type FROM servicebus_subscriptions WHERE queue = %s", [escape(queue)]
        )
        return {unescape(name) for (name,) in found}

    async def read(self, queue: str, types: Collection[str] = ()) -> AsyncGenerator[Queued, None]:
        if (tables := await self._having(queue)) is None:
            return
        await tables.run(_LOCK, [escape(queue)])
        after = 0
        while rows := await tables.run(_KEYS, [escape(queue), after]):
            dues = {id: due_in(left) for id, _, _, left in rows if left > 0}
            for start in range(0, len(rows), PAGE_SIZE):
                keys = [(id, holder, due_at) for id, holder, due_at, _ in rows[start : start + PAGE_SIZE]]
                for message in await tables.read(queue, keys):
                    yield Queued(message.envelope, message.published, dues.get(message.id[0], 0))
            after = rows[-1][0]

    async def declare(self, queue: str, *, types: Collection[str] = (), parked: bool = False) -> None:
        await (await self._opened()).declare([queue], queue, types)

    async def append(self, queue: str, messages: Sequence[Queued], *, parked: bool) -> None:
        copies, parts, at = [], list[bytes](), 1
        for it in messages:
            head, body = pack_fields(it.envelope), it.envelope.body
            place = {"at": at, "head": len(head), "size": len(body)}
            copies.append({"delay": delay_milliseconds(it.delay), "published": it.published, **place})
            parts += (head, body)
            at += len(head) + len(body)
        tables = await self._opened()
        await tables.run(_APPEND, [escape(queue), escape(queue), b"".join(parts), to_json(copies)])

    async def _having(self, queue: str) -> Tables | None:
        if self._tables is None:
            await self.consumers(queue)
        return self._tables

    async def _opened(self) -> Tables:
        if self._tables is None:
            self._tables = await self._stack.enter_async_context(Tables.opened(self._server))
        return self._tables
