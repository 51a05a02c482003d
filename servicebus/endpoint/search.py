"""The bus's call that finds sagas by the values of their fields, and the jobs that build its indexes."""

from collections.abc import Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar, overload

from servicebus.dsl.definition import Definition
from servicebus.dsl.model import State
from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.jobs import BackgroundJob
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.shared import SharedSession
from servicebus.engine.definition import Includable
from servicebus.engine.search import FieldSearch, indexes_of
from servicebus.formats.record import bookkeeping_of
from servicebus.messages.checks import check_count
from servicebus.messages.identity import key_text
from servicebus.processes.data import Data
from servicebus.processes.process import Process

T = TypeVar("T")

_LARGEST_PAGE: Final = 10_000
_INDEX_SECONDS: Final = (5.0, 60.0)


@dataclass(frozen=True, slots=True)
class SagaPage(Generic[T]):
    """Some of the sagas that a search found, in the order of their keys."""

    instances: list[T]
    keys: list[str]
    """Each instance has its key at the same place here."""
    next: str | None
    """Pass it as `after` for the following page. The last page has None."""


class Search:
    _registry: Registry
    _shared: SharedSession

    @overload
    async def search(
        self,
        saga: Process[Data],
        *,
        where: Mapping[str, object],
        include_completed: bool = False,
        after: str | None = None,
        limit: int = 50,
    ) -> SagaPage[Data]: ...
    @overload
    async def search(
        self,
        saga: Definition[State],
        *,
        where: Mapping[str, object],
        include_completed: bool = False,
        after: str | None = None,
        limit: int = 50,
    ) -> SagaPage[State]: ...
    async def search(
        self,
        saga: Includable,
        *,
        where: Mapping[str, object],
        include_completed: bool = False,
        after: str | None = None,
        limit: int = 50,
    ) -> SagaPage[Any]:
        """A page of the sagas whose searchable fields equal all the values in `where`."""
        check_count("The limit of a search", limit, _LARGEST_PAGE)
        start = "" if after is None else key_text(after, "The after of a search") + "\0"
        storage = await self._shared.get().sagas.storage(saga._definition)
        statuses = None if include_completed else storage.definition.style.open_statuses
        instances: list[Any] = []
        keys: list[str] = []
        async with aclosing(FieldSearch(storage, where, statuses).matches(start, limit + 1)) as matches:
            async for key, document, state in matches:
                if include_completed or bookkeeping_of(document).get("closedAt") is None:
                    if len(keys) == limit:
                        return SagaPage(instances, keys, keys[-1])
                    instances.append(state)
                    keys.append(key)
        return SagaPage(instances, keys, None)


def index_jobs(adapters: Adapters) -> Iterator[BackgroundJob]:
    """Each goes on looking, so an index that was dropped comes back."""
    for storage in adapters.storages.values():
        for index in indexes_of(storage):
            yield BackgroundJob(f"index:{index.name}", index.build, *_INDEX_SECONDS)
