"""The code that is being checked, and what the stores say of the endpoints that run now."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self, runtime_checkable

from servicebus.bus import Bus, view_of
from servicebus.endpoint.forwarding import types_to_forward
from servicebus.endpoint.predecessors import read_endpoints
from servicebus.endpoint.session import Session
from servicebus.engine.storage import Storage
from servicebus.formats.endpoints import EndpointState
from servicebus.operations.check.report import Findings
from servicebus.operations.sagas import Sagas
from servicebus.ports.diagnostics import IExaminedStore
from servicebus.ports.store import ISagaListing, ISagaStore
from servicebus.telemetry.tally import Tally
from servicebus.transports import InMemoryTransport


@runtime_checkable
class ListedStore(ISagaStore, ISagaListing, Protocol): ...


@dataclass
class Site:
    session: Session
    """It has no middleware, which may do I/O, and is connected to no broker."""
    has_middleware: bool
    stores: list[object]
    """Those that a worker has used. They are open."""
    stored: list[tuple[str, ListedStore]]
    """Each data type that has a row, and its store."""
    own: EndpointState | None
    others: Mapping[str, EndpointState]
    found: Findings

    @classmethod
    async def open(cls, bus: Bus, found: Findings, stack: AsyncExitStack) -> Self:
        view = view_of(bus)
        adapters, registry = view.adapters(), view.registry
        shared = adapters.shared.rows if adapters.shared else None
        archives = [it.archive for it in adapters.storages.values()]
        needed: list[object] = [it.store for it in adapters.storages.values()]
        needed += [it for it in adapters.openable if it not in archives]
        every = {id(it): it for it in (*needed, shared) if it is not None}
        stores = [it for it in every.values() if await _opened(it, it in needed, found, stack)]
        stored = [
            (data_type, store)
            for store in stores
            if isinstance(store, ListedStore)
            for data_type in (await Sagas.in_store(store)).types
        ]
        rows = await read_endpoints(adapters.shared) if adapters.shared and shared in stores else {}
        bare = replace(registry, incoming=[], outgoing=[], sent=dict(registry.sent), tally=Tally())
        nowhere = await stack.enter_async_context(InMemoryTransport().connect())
        session, own = Session(bare, adapters, nowhere, stack), rows.pop(bus.name, None)
        return cls(session, bool(registry.incoming or registry.outgoing), stores, stored, own, rows, found)

    @property
    def name(self) -> str:
        return self.session.registry.name

    @cached_property
    def included(self) -> Mapping[str, Storage]:
        """By data type."""
        return {it.data_type: it for it in self.session.adapters.storages.values()}

    @cached_property
    def ever_included(self) -> set[str]:
        return {*self.own.sagas, *self.own.had} if self.own else set()

    def taken_by(self, data_type: str) -> str | None:
        """Name another endpoint that includes the data type."""
        return next((name for name, row in self.others.items() if data_type in row.sagas), None)

    @cached_property
    def forwarded(self) -> set[str]:
        """The types of message whose saga has moved from here to another endpoint."""
        return {
            name
            for row in self.others.values()
            for data_type, saga in row.sagas.items()
            if data_type not in self.included
            for name in types_to_forward(self.session.registry, self.ever_included, data_type, saga)
        }

    def shares(self, data_type: str) -> bool:
        """Two endpoints may include one saga, each with handlers of its own."""
        return bool(self.own and data_type in self.own.sagas and self.taken_by(data_type))


async def _opened(store: object, needed: bool, found: Findings, stack: AsyncExitStack) -> bool:
    # Opening a store that no worker has used would make its tables.
    if isinstance(store, IExaminedStore) and not (await store._examine_sagas()).used:
        if needed:
            remedy = "Unless this is the first deploy, pass --store, or run this where the workers run."
            text = "No worker has used this store, so it has nothing to check."
            found.add("warning", "unread", repr(store).strip("<>"), None, text, remedy, count=0)
        return False
    if isinstance(store, AbstractAsyncContextManager):
        await stack.enter_async_context(store)
    return True
