"""Holds each saga's history against the ledger, straight from the store, as it expires or the run ends."""

from contextvars import Context
from itertools import groupby

from servicebus.engine.history import History
from servicebus.formats import record
from tests.simulation.ledger import Check
from tests.simulation.loop import at_once


class Histories:
    def __init__(self, world):
        self._world, self._ledger, self._store = world, world.ledger, world.store
        self._doomed = {}

    def saved(self, data_type, document):
        books = document["_saga"]
        if books.get("expired"):
            self._ledger.note("marked as expired", document["correlationId"])
            self._doomed[books["id"]] = self._pages_of(data_type, document)
            self._check(data_type, document)

    def deleted(self, data_type, document):
        if "historyPages" not in document["_saga"]:
            self._check(data_type, document)
        left = self._pages_of(data_type, document)
        # A worker that was frozen may write one anew, and then answers for it.
        left &= self._doomed.pop(document["_saga"]["id"], left)
        self._ledger.require(not left, Check.NOT_STRANDED, f"the pages {left} outlived their saga")

    def check_all(self):
        for row in at_once(self._store.list_sagas(limit=10_000)):
            if not row.key.data_type.startswith(record.SIDE_ROWS):
                self._check(row.key.data_type, row.data)
        self._world.loop.run_for(0)

    def _pages_of(self, data_type, document):
        books, pages = document["_saga"], record.side_type("history", data_type)
        keys = [f"{books['id']}:{page}" for page in range(books.get("historyPages", 0) + 2)]
        rows = [(key, at_once(self._store.find_by_correlation_id(pages, key))) for key in keys]
        return {(key, found.concurrency_token) for key, found in rows if found}

    def _check(self, data_type, document):
        ledger, key = self._ledger, document["correlationId"]
        fields, books = record.split(data_type, document)
        entries = at_once(History(self._store, data_type).read(key, fields, books, None))
        if books.history_pages:
            ledger.note("history read from pages", key)
        instances = [list(group) for _, group in groupby(entries, lambda entry: entry.instance)]
        versions = [[entry.version for entry in instance] for instance in instances]
        whole = len(versions) == books.generation and all(it == [*range(1, len(it) + 1)] for it in versions)
        ledger.require(whole, Check.HISTORY, f"{key} has the versions {versions}")
        if whole:
            runs = [self._world.workload.history_of(entry.after)[-1] for entry in instances[-1]]
            right = list(dict.fromkeys(runs)) == ledger.sagas[key].history
            ledger.require(right, Check.HISTORY, f"the history of {key} tells of the runs {runs}")
            self._world.loop.create_task(self._replay(data_type, instances[-1]), context=Context())

    async def _replay(self, data_type, history):
        try:
            difference = await self._world.workload.replay(data_type, history)
        except Exception as error:
            difference = repr(error)
        self._ledger.require(difference is None, Check.HISTORY, f"{history[0].key}: {difference}")
