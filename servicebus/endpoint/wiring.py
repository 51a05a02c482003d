"""Choosing an endpoint's transport and stores: from the code, else the environment, else the default."""

import os
from collections.abc import Iterable, Mapping

from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.outbox import outbox_in
from servicebus.endpoint.registry import Registry
from servicebus.engine.storage import Storage
from servicebus.errors import ConfigurationError
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import IClock, SystemClock
from servicebus.ports.database import AppDatabase
from servicebus.ports.diagnostics import IServerClock
from servicebus.ports.outbox import IOutbox
from servicebus.ports.store import ISagaStore, ITimeoutStore
from servicebus.ports.transport import IDatabaseTransport, ITransport
from servicebus.stores import InMemorySagaStore, store_from_url
from servicebus.timers.clock import CheckedClock
from servicebus.transports import transport_from_url

DEFAULT_URL = "sqlite:///servicebus.db"
TRANSPORT_VARIABLE = "SERVICEBUS_TRANSPORT"
STORE_VARIABLE = "SERVICEBUS_STORE"


class Wiring:
    """The environment is read at first use, so that it may be loaded after the bus is imported."""

    def __init__(
        self,
        clock: IClock | None,
        timeout_store: ITimeoutStore | ISagaStore | str | None,
        outbox: ISagaStore | AppDatabase | str | bool,
    ) -> None:
        self.clock = clock or SystemClock()
        self._checks_clock = clock is None
        self._transport: ITransport | AppDatabase | None = None
        self._store: ISagaStore | AppDatabase | None = None
        self._store_is_named = False
        self._by_url: dict[str, ISagaStore] = {}
        self._lender = self._as_store(timeout_store) if isinstance(timeout_store, str) else timeout_store
        lent = getattr(self._lender, "timeouts", self._lender)
        if not isinstance(lent, ITimeoutStore | None):
            raise ConfigurationError(
                f"timeout_store is a {type(timeout_store).__name__}, which cannot keep timeouts. "
                "Pass a shipped store, its URL, or an ITimeoutStore."
            )
        self._lent = lent
        self._outbox_store = outbox if isinstance(outbox, bool | AppDatabase) else self._as_store(outbox)
        self._outbox: tuple[object, IOutbox] | None = None
        """It is kept with the store that it was found in."""

    def choose(
        self, transport: ITransport | AppDatabase | str | None, store: ISagaStore | AppDatabase | str | None
    ) -> None:
        if transport is not None:
            self._transport = transport if isinstance(transport, AppDatabase) else _as_transport(transport)
            self._outbox = None
            if not self._store_is_named:
                self._store = None
        if store is not None:
            self._store = store if isinstance(store, AppDatabase) else self._as_store(store)
            self._store_is_named, self._outbox = True, None

    @property
    def transport(self) -> ITransport:
        if self._transport is None:
            self._transport = transport_from_url(os.environ.get(TRANSPORT_VARIABLE) or DEFAULT_URL)
        return (
            self._transport._as_transport() if isinstance(self._transport, AppDatabase) else self._transport
        )

    @property
    def store(self) -> ISagaStore:
        if self._store is None:
            url = os.environ.get(STORE_VARIABLE)
            if not url and isinstance(self._transport, AppDatabase):
                self._store = self._transport
            elif not url and isinstance(self.transport, IDatabaseTransport):
                self._store = self.transport._own_store()
            else:
                self._store, self._store_is_named = self._as_store(url or DEFAULT_URL), bool(url)
        return self._store._as_store() if isinstance(self._store, AppDatabase) else self._store

    def store_is_named(self) -> bool:
        return self._store_is_named or bool(os.environ.get(STORE_VARIABLE))

    @property
    def has_outbox(self) -> bool:
        return self._outbox_store is not False

    @property
    def outbox(self) -> IOutbox | None:
        if (store := self._store_of_outbox()) is None:
            return None
        if self._outbox is None or self._outbox[0] is not store:
            self._outbox = store, outbox_in(store)
            self._share([store])
        return self._outbox[1]

    def stores(self, registry: Registry) -> Mapping[str, ISagaStore]:
        """By the saga's name."""
        return {
            saga.name: self.store if saga.store is None else self._as_store(saga.store)
            for saga in registry.sagas
        }

    def adapters(self, registry: Registry) -> Adapters:
        stores = self.stores(registry)
        defaulted = not self._store_is_named and any(saga.store is None for saga in registry.sagas)
        if defaulted and self.transport.networked and not isinstance(self.transport, IDatabaseTransport):
            raise ConfigurationError(
                f"Endpoint {registry.name!r} has sagas on a network broker and no store, so each machine "
                f"would keep its own. Pass store= to the Bus, or set {STORE_VARIABLE}."
            )
        archives = {saga.name: self._archive(saga.archive) for saga in registry.sagas}
        storages = {
            saga.name: Storage.of(
                saga, registry.name, stores[saga.name], self._lent, archive=archives[saga.name]
            )
            for saga in registry.sagas
        }
        shared = self._shared_store(registry)
        needed = shared.rows if shared is not None and registry.needs_shared_store() else None
        used = (*stores.values(), *archives.values(), self._lender, self._store_of_outbox(), needed)
        openable = {id(store): store for store in used if store is not None}
        self._share([*openable.values(), *([shared.rows] if shared else ())])
        holders: list[object] = [*stores.values(), self._lender, needed]
        server = next((store for store in holders if isinstance(store, IServerClock)), None)
        clock = CheckedClock(server) if self._checks_clock and server is not None else self.clock
        return Adapters(
            self.transport, storages, tuple(openable.values()), clock, outbox=self.outbox, shared=shared
        )

    def _shared_store(self, registry: Registry) -> SharedStore | None:
        """Raises if there is none, and something that is registered needs it."""
        needs = registry.needs_shared_store()
        try:
            return self._find_shared_store(bool(needs) or any(saga.store is None for saga in registry.sagas))
        except ConfigurationError as error:
            if needs:
                raise ConfigurationError(
                    f"{needs[0]} needs a store that all workers share. {error}"
                ) from None
            return None

    def why_no_shared_store(self) -> str:
        try:
            self._find_shared_store(False)
        except ConfigurationError as error:
            return str(error)
        return ""

    def _find_shared_store(self, may_make_a_file: bool) -> SharedStore:
        store, transport = self.store, self.transport
        if not (
            self._store_is_named
            or self._store is self._transport
            or isinstance(transport, IDatabaseTransport)
        ):
            file = getattr(transport, "path", None)
            if transport.networked or not (may_make_a_file or file == getattr(store, "path", "")):
                raise ConfigurationError(f"Pass store= to the Bus, or set {STORE_VARIABLE}.")
        if transport.networked and isinstance(store, InMemorySagaStore):
            raise ConfigurationError("Each process has a memory store of its own. Use another.")
        if (shared := SharedStore.of(store) or SharedStore.of(self._lender)) is None:
            raise ConfigurationError(
                f"{type(store).__name__} lacks one of IHousekeeping, ISagaListing, ITimeoutLeases and "
                "ITimeoutForecast. Implement them, or lend it a shipped store with Bus(timeout_store=...)."
            )
        return shared

    def _share(self, stores: Iterable[object]) -> None:
        if isinstance(self.transport, IDatabaseTransport):
            for store in stores:
                self.transport._share_with(store)

    def _archive(self, archive: ISagaStore | str | None) -> ISagaStore | None:
        return None if archive is None else self._as_store(archive)

    def _store_of_outbox(self) -> ISagaStore | None:
        if isinstance(self._outbox_store, bool):
            return self.store if self._outbox_store else None
        return (
            self._outbox_store._as_store()
            if isinstance(self._outbox_store, AppDatabase)
            else self._outbox_store
        )

    def _as_store(self, store: ISagaStore | str) -> ISagaStore:
        if isinstance(store, str):
            if store not in self._by_url:
                self._by_url[store] = store_from_url(store)
            return self._by_url[store]
        if isinstance(store, type) or not isinstance(store, ISagaStore):
            raise ConfigurationError(
                f"The store is a {type(store).__name__}. Pass a URL, or an object with "
                "find_by_correlation_id, insert, update and delete."
            )
        return store


def _as_transport(transport: ITransport | str) -> ITransport:
    if isinstance(transport, str):
        return transport_from_url(transport)
    if isinstance(transport, type) or not isinstance(transport, ITransport):
        raise ConfigurationError(
            f"The transport is a {type(transport).__name__}. Pass a URL or an ITransport."
        )
    return transport
