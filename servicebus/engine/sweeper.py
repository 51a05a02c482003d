"""Work off the path of any message: clearing confirmed effects, and sending stranded ones."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeAlias

from servicebus.engine.outbox import STRANDED_AFTER_MS, Outbox
from servicebus.engine.paging import PAGE, Pager, each_saga
from servicebus.engine.storage import Storage
from servicebus.errors import ConcurrencyError, UnavailableError
from servicebus.formats import record
from servicebus.ports.clock import IClock, from_millis, to_millis

InLane: TypeAlias = Callable[[str, Callable[[], Awaitable[None]]], Awaitable[None]]
"""Runs some work in the lane of a key."""

# The saga's next save often comes sooner, and then clears them at no cost.
CLEAR_AFTER_MS = 5000
_MOST_UNCLEARED = 8000


class Sweeper:
    def __init__(self, storage: Storage, outbox: Outbox, clock: IClock, in_lane: InLane) -> None:
        self._storage = storage
        self._outbox = outbox
        self._clock = clock
        self._in_lane = in_lane

    async def clear_confirmed(self, *, older_than_ms: int = CLEAR_AFTER_MS) -> None:
        uncleared, before = self._outbox.uncleared, to_millis(self._clock.now()) - older_than_ms
        # Under load the oldest go early and all at once, or memory would grow with the backlog.
        await self._each(self.clear_confirmed_of, list(uncleared)[:-_MOST_UNCLEARED])
        while keys := [key for key, (since, _) in islice(uncleared.items(), PAGE) if since <= before]:
            await self._each(self.clear_confirmed_of, keys)

    async def send_stranded(self) -> None:
        if (housekeeping := self._storage.housekeeping) is None:
            return
        data_type, before = self._storage.data_type, to_millis(self._clock.now()) - STRANDED_AFTER_MS
        pager, find = Pager(data_type), partial(housekeeping.find_stranded, data_type, from_millis(before))
        while await pager.work_on_page(find, partial(self._rescue, before)):
            pass

    async def _each(self, work: Callable[[str], Awaitable[None]], keys: Sequence[str]) -> None:
        await each_saga(self._storage.data_type, work, keys)

    async def clear_confirmed_of(self, key: str) -> None:
        if (entry := self._outbox.uncleared.pop(key, None)) is None:
            return
        try:
            await self._clear(key, entry[1])
        except UnavailableError:
            self._outbox.uncleared.setdefault(key, (entry[0], set()))[1].update(entry[1])
            raise

    async def _clear(self, key: str, effect_ids: Collection[str]) -> None:
        if (housekeeping := self._storage.housekeeping) is not None:
            await housekeeping.clear_effects(self._storage.data_type, key, effect_ids)
        else:
            await self._in_lane(key, partial(self._clear_by_update, key, effect_ids))

    async def _clear_by_update(self, key: str, effect_ids: Collection[str]) -> None:
        store, data_type = self._storage.store, self._storage.data_type
        if (found := await store.find_by_correlation_id(data_type, key)) is None:
            return
        _, bookkeeping = record.split(data_type, found.data)
        if bookkeeping is not None and any(effect.id in effect_ids for effect in bookkeeping.effects):
            # Whoever won carries the effects along, and at worst sends them again.
            with suppress(ConcurrencyError):
                await store.update(
                    data_type, record.without_effects(found.data, effect_ids), found.concurrency_token
                )

    async def _rescue(self, before: int, key: str) -> None:
        loaded = await self._storage.load(key)
        if loaded is None or loaded.bookkeeping is None:
            return
        stranded = [effect for effect in loaded.bookkeeping.effects if effect.created_at <= before]
        await self._outbox.carry_out(key, self._outbox.unconfirmed(stranded))
        effect_ids = [effect.id for effect in stranded]
        await self._clear(key, effect_ids)
        self._outbox.cleared(key, effect_ids)
