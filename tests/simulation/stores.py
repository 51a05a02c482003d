"""The memory store as a worker sees it over the network. Every write that lands is told to the ledger."""

from contextvars import ContextVar

import msgspec

from servicebus.formats.record import SIDE_ROWS
from tests.simulation.loop import PROCESS, at_once

_first_run = ContextVar("first_run_after_the_load")
_loaded = ContextVar("the_loaded_record_but_for_its_effects", default=None)


def _but_for_effects(data):
    return msgspec.json.encode(data | {"_saga": data["_saga"] | {"effects": []}}, order="sorted")


def _over_network(name):
    async def call(self, *arguments):
        # A driver encodes its arguments at once, and their owner may then change them.
        sent = [list(it) if isinstance(it, list | set) else it for it in arguments]
        return await self._call(name, lambda: at_once(getattr(self._inner, name)(*sent)))

    return call


class Timeouts:
    def __init__(self, world):
        self._world = world
        self._inner = world.store.timeouts
        self._call = world.to_store.call

    claim_due = _over_network("claim_due")
    next_due = _over_network("next_due")
    delete = _over_network("delete")
    _schedule = _over_network("schedule")

    async def schedule(self, timeout):
        body = msgspec.json.decode(timeout.payload)["body"]
        if (stamp := self._world.workload.stamp_of(body)) is not None:
            self._world.ledger.leaving(stamp, timeout.id)
        await self._schedule(timeout)


class FourMethodStore:
    def __init__(self, world):
        self._world = world
        self._ledger = world.ledger
        self._inner = world.store
        self._call = world.to_store.call

    _find = _over_network("find_by_correlation_id")

    async def find_by_correlation_id(self, data_type, key):
        # A save holds the runs that its process finished for the key since its task loaded the record.
        if not data_type.startswith(SIDE_ROWS):
            _first_run.set(len(self._ledger.runs))
        found = await self._find(data_type, key)
        if not data_type.startswith(SIDE_ROWS):
            _loaded.set(found and _but_for_effects(found.data))
        return found

    async def insert(self, data_type, data):
        return await self._save(self._inner.insert, data_type, data)

    async def update(self, data_type, data, token):
        if data.get("_saga", {}).get("expired"):
            await self._race_expiry(data["correlationId"])
        return await self._save(self._inner.update, data_type, data, token)

    async def delete(self, data_type, key):
        await self._remove(self._inner.delete, data_type, key)

    def _save(self, write, data_type, data, *token):
        data, process = msgspec.to_builtins(data), PROCESS.get()
        key = data["correlationId"]
        if data_type.startswith(SIDE_ROWS):
            return self._call("side row", lambda: at_once(write(data_type, data, *token)))
        # Retention writes outside the key's lane, so what was decided meanwhile is none of its business.
        expiring = data["_saga"].get("expired")
        # The same goes for the sweeper, if it began to clear effects before the key had a lane.
        clearing = _but_for_effects(data) == _loaded.get()
        runs = [] if expiring or clearing else self._ledger.runs_since(key, _first_run.get())

        def land():
            if process.dead:
                self._ledger.note("save by a dead worker", key)
            elif runs and runs[0].number < process.runs_at_last_freeze:
                self._ledger.note("save by a stale worker", key)
            new_token = at_once(write(data_type, data, *token))
            if not runs and not expiring:
                self._ledger.note("effects cleared by update", key)
            self._ledger.saved(key, runs, self._world.workload.history_of(data))
            self._world.histories.saved(data_type, data)
            return new_token

        return self._call("save", land)

    async def _remove(self, remove, data_type, key, *token):
        if data_type.startswith(SIDE_ROWS):
            return await self._call("side row", lambda: at_once(remove(data_type, key, *token)))

        def find():
            return at_once(self._inner.find_by_correlation_id(data_type, key))

        def land():
            existed, result = find(), at_once(remove(data_type, key, *token))
            if existed and not find():
                self._world.histories.deleted(data_type, existed.data)
                self._ledger.deleted(key)
            elif existed:
                self._ledger.note("expiry stopped by the token", key)
            return result

        await self._race_expiry(key)
        return await self._call("delete", land)

    async def _race_expiry(self, key):
        if self._world.race_expiry(key):
            await self._world.loop.sleep(self._world.random.random())


class FullStore(FourMethodStore):
    clear_effects = _over_network("clear_effects")
    find_expired = _over_network("find_expired")
    _find_stranded = _over_network("find_stranded")
    _add_marks = _over_network("add_marks")
    _find_marks = _over_network("find_marks")

    async def delete_if_unchanged(self, data_type, key, token):
        return await self._remove(self._inner.delete_if_unchanged, data_type, key, token)

    async def find_stranded(self, *arguments):
        if keys := await self._find_stranded(*arguments):
            self._ledger.note("stranded effects found", keys)
        return keys

    async def add_marks(self, *arguments):
        await self._add_marks(*arguments)
        self._ledger.note("marks spilled")

    async def find_marks(self, *arguments):
        if marks := await self._find_marks(*arguments):
            self._ledger.note("repeat found in side rows")
        return marks
