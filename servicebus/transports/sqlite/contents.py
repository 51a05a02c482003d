"""This module reads and adds the rows of a whole queue, for `servicebus migrate`."""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, Collection, Sequence
from functools import partial

from servicebus.drivers.sqlite import Database
from servicebus.drivers.sqlite.diagnostics import examine
from servicebus.drivers.sqlite.own_thread import on_own_thread
from servicebus.ports.contents import Queued, due_in
from servicebus.transports.contents import PackedContents
from servicebus.transports.deliveries import PAGE_SIZE
from servicebus.transports.packing import delay_milliseconds, pack_fields
from servicebus.transports.sqlite import leases, tables

_ROLL_CALL_SECONDS = 2.5
"""An idle consumer looks at least once a second, and registers again if its row is gone."""

_PAGE = f"""
    SELECT iif({tables.UNTIMED}, 0, due_at), id, {tables.FLAGS}, CAST(properties AS BLOB), CAST(body AS BLOB)
    FROM servicebus_messages NOT INDEXED WHERE id > ? AND queue = ? ORDER BY id LIMIT {PAGE_SIZE}"""
_SUBSCRIPTIONS = "SELECT name FROM servicebus_routes WHERE kind = 'type' AND queue = ?"


class Contents(PackedContents):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._is_open = False

    async def aclose(self) -> None:
        if self._is_open:
            await self._database.close()

    async def identity(self) -> object:
        return self._database.path.resolve()

    async def consumers(self, queue: str) -> int | None:
        if not await self._has(queue):
            return None
        view = await self._look(queue)
        # An idle consumer is as silent as a dead one. It holds nothing, so it loses nothing with its row.
        idle = [it for it in view.holders if not it.held and it.is_silent(view.at)]
        if idle and not _alive(view):
            await self._database.change(leases.LeaseCommit(queue, None, 0, (), evict=idle, leave=True))
            await asyncio.sleep(_ROLL_CALL_SECONDS)
            view = await self._look(queue)
            return sum(not (it.held and it.is_silent(view.at)) for it in view.holders)
        return _alive(view)

    async def subscriptions(self, queue: str) -> set[str]:
        if not await self._has(queue):
            return set()
        return await self._database.query(
            lambda db: {name for (name,) in db.execute(_SUBSCRIPTIONS, [queue])}
        )

    async def read(self, queue: str, types: Collection[str] = ()) -> AsyncGenerator[Queued, None]:
        if await self._has(queue):
            after = 0
            while page := await self._database.query(partial(_page, queue=queue, after=after)):
                for message in page.values():
                    yield message
                after = max(page)

    async def declare(self, queue: str, *, types: Collection[str] = (), parked: bool = False) -> None:
        await self._open()
        await self._database.check_writable()
        routes = [("queue", queue, queue), *(("type", name, queue) for name in types)]
        await self._database.change(partial(tables.declare, routes=routes))

    async def append(self, queue: str, messages: Sequence[Queued], *, parked: bool) -> None:
        rows = []
        for it in messages:
            delay = delay_milliseconds(it.delay)
            due_at = tables.now() + delay if delay else 0
            rows.append((queue, due_at, int(it.published), pack_fields(it.envelope), it.envelope.body))
        await self._database.change(partial(tables.insert, rows=rows))

    async def _look(self, queue: str) -> leases.View:
        return await self._database.query(partial(leases.look, queue=queue, limit=1))

    async def _has(self, queue: str) -> bool:
        """Opening would make the file and its tables, so the doctor's look comes first."""
        survey = partial(tables.survey, {queue: ()})
        if found := (await on_own_thread(examine, self._database.path, tables.SCHEMA, survey)).queues:
            await self._open()
        return bool(found)

    async def _open(self) -> None:
        if not self._is_open:
            await self._database.open()
            self._is_open = True


def _alive(view: leases.View) -> int:
    return sum(not holder.is_silent(view.at) for holder in view.holders)


def _page(db: sqlite3.Connection, queue: str, after: int) -> dict[int, Queued]:
    page, now = {}, tables.now()
    for due_at, *row in db.execute(_PAGE, (after, queue)).fetchall():
        message = tables.unpack(*row)
        page[message.id] = Queued(message.envelope, message.published, due_in(due_at - now))
    return page
