"""One saga type's view of its store: the ports that it has, and how long closed records stay."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from servicebus.engine.definition import Default, SagaDefinition
from servicebus.errors import ConfigurationError, NewerStateError
from servicebus.formats import record
from servicebus.formats.record import Fields, Loaded
from servicebus.messages.codec import details
from servicebus.ports.store import (
    IBlockingTransactions,
    IFieldIndex,
    IHousekeeping,
    ISagaStore,
    ITimeoutStore,
    ITransactions,
)

KEEP_COMPLETED = timedelta(days=7)
_GRACE = timedelta(minutes=1)
_BATCH = 250
_SEARCHED_VERSIONS = 1000


@dataclass(frozen=True, slots=True)
class Storage:
    definition: SagaDefinition
    data_type: str
    store: ISagaStore
    housekeeping: IHousekeeping | None
    timeouts: ITimeoutStore | None
    keep_completed: timedelta | None
    transactions: ITransactions | None = None
    """Set only if a step needs them."""
    archive: ISagaStore | None = None
    blocking_transactions: IBlockingTransactions | None = None

    @classmethod
    def of(
        cls,
        definition: SagaDefinition,
        endpoint: str,
        store: ISagaStore,
        lent: ITimeoutStore | None,
        stand_in: ITransactions | None = None,
        archive: ISagaStore | None = None,
    ) -> Self:
        """Raises if the saga needs a port that the store lacks."""
        store_name = type(store).__name__
        housekeeping = store if isinstance(store, IHousekeeping) else None
        own = getattr(store, "timeouts", None)
        timeouts = lent if lent is not None else own if isinstance(own, ITimeoutStore) else None
        if timeouts is not None:
            definition.style.check_timeout_store(timeouts)
        elif definition.timer_effects:
            raise ConfigurationError(
                f"{definition.name} has timeouts, and {store_name} cannot keep them. "
                "Lend it a shipped store with Bus(timeout_store=...)."
            )
        keep = definition.keep_completed
        if isinstance(keep, Default):
            keep = timedelta(0) if housekeeping is None else KEEP_COMPLETED
        if keep and housekeeping is None:
            raise ConfigurationError(
                f"{definition.name} keeps completed sagas for {keep}, and {store_name} cannot find expired "
                "ones. Pass keep_completed=None to keep them for ever, or implement IHousekeeping."
            )
        gathering = [step.name for step in definition.steps if step.role == "gathers"]
        if gathering and keep == timedelta(0):
            raise ConfigurationError(
                f"{gathering[0]} gathers replies, and {definition.name} is deleted as soon as it completes, "
                "so a repeat would pass for a late one. Pass keep_completed=None, or a time if the store "
                "can expire records."
            )
        late = [step.name for step in definition.handlers_after_complete]
        if late and keep == timedelta(0):
            raise ConfigurationError(
                f"{late[0]} has after_complete=True, and {definition.name} is deleted as soon as it "
                "completes. Pass keep_completed=None, or a time if the store can expire records."
            )
        if archive is not None and (archive is store or not keep):
            raise ConfigurationError(
                f"{definition.name} has an archive, which takes sagas from another store as they expire. "
                "Give the archive a database of its own, and the saga a keep_completed above zero."
            )
        if definition.searchable and not isinstance(store, IFieldIndex):
            raise ConfigurationError(
                f"{definition.name} has searchable fields, and {store_name} cannot index them. "
                "Give the saga a shipped store, or implement IFieldIndex."
            )
        if definition.searchable and definition.version > _SEARCHED_VERSIONS:
            raise ConfigurationError(
                f"{definition.name} has searchable fields and version {definition.version}, and a search "
                f"looks for records of each earlier version. Keep it at {_SEARCHED_VERSIONS:,} or below."
            )
        needy = [step for step in (*definition.steps, *definition.calls.values()) if step.transactional]
        transactions, blocking = None, None
        if names := [step.name for step in needy if not step.blocks]:
            transactions = store if isinstance(store, ITransactions) else stand_in
            if transactions is None:
                raise ConfigurationError(
                    f"{names[0]} has transactional=True, and {store_name} has no transactions. Use SQLite, "
                    "PostgreSQL or a MongoDB replica set; give a Harness store= or transaction=."
                )
        if names := [step.name for step in needy if step.blocks]:
            candidates: list[object] = [store, stand_in]
            blocking = next((it for it in candidates if isinstance(it, IBlockingTransactions)), None)
            if blocking is None:
                raise ConfigurationError(
                    f"{names[0]} has transactional=True, and the connections of {store_name} belong to the "
                    "event loop. Make it an `async def`. With Django, use a DjangoDatabase as the store, and "
                    "a DjangoHarness in tests."
                )
        data_type = definition.data_type_in(endpoint)
        return cls(
            definition, data_type, store, housekeeping, timeouts, keep, transactions, archive, blocking
        )

    @property
    def deletes_on_completion(self) -> bool:
        return self.keep_completed is not None and not self.keep_completed

    @property
    def grace_for_delayed_ms(self) -> int:
        """How long a record outlives the due time of a delayed message that it may still send."""
        grace = _GRACE if self.keep_completed is None else min(self.keep_completed, _GRACE)
        return grace // timedelta(milliseconds=1)

    async def load(self, key: str) -> Loaded | None:
        found = await self.store.find_by_correlation_id(self.data_type, key)
        if found is None:
            return None
        return Loaded(*record.split(self.data_type, found.data), found.concurrency_token)

    def upgraded(self, key: str, fields: Fields, stored_version: int) -> Fields:
        """The fields in the shape that this code expects."""
        version, upgrade = self.definition.version, self.definition.upgrade
        if stored_version > version:
            raise NewerStateError(
                f"Saga {self.data_type} {key!r} has state of version {stored_version}, and this code knows "
                f"version {version}. Deploy the newer code here."
            )
        if stored_version == version or upgrade is None:
            return fields
        upgraded = upgrade(deepcopy(details.without(fields)), stored_version)
        if not isinstance(upgraded, dict):
            raise ConfigurationError(
                f"The upgrade function of {self.definition.name} returned {type(upgraded).__name__}. "
                "Have it return the dict of fields."
            )
        return upgraded | {details.FIELD: fields[details.FIELD]} if details.FIELD in fields else upgraded


async def in_batches(work: Callable[[str], Awaitable[None]], keys: Sequence[str], size: int = _BATCH) -> None:
    for start in range(0, len(keys), size):
        await asyncio.gather(*map(work, keys[start : start + size]))
