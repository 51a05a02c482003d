"""The sagas that some buses include, and what each of them takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

import msgspec

from servicebus.bus import Bus, view_of
from servicebus.engine.definition import SagaDefinition, StyleDescription
from servicebus.errors import UsageError
from servicebus.operations.views import NotFoundError
from servicebus.ports.store import ISagaStore

StyleName: TypeAlias = Literal["process", "pure", "workflow", "workflow_step", "transactional_handler"]


class HandledMessage(msgspec.Struct, frozen=True):
    type: str
    handler: str
    starts: bool
    timeout: bool


class SignalDescription(msgspec.Struct, frozen=True):
    name: str
    fields: list[str]


class StepDescription(msgspec.Struct, frozen=True):
    name: str
    owner: str
    compensable: bool
    external: bool
    timeout_seconds: float


class Description(msgspec.Struct, frozen=True):
    """`saga` is the stored name, which every other route takes. Only a workflow has `steps`."""

    saga: str
    name: str
    endpoint: str
    style: StyleName
    keeps_history: bool
    cancellable: bool
    open_statuses: list[str]
    messages: list[HandledMessage]
    signals: list[SignalDescription]
    steps: list[StepDescription]
    searchable: list[str]


@dataclass(frozen=True, slots=True)
class RegisteredSaga:
    bus: Bus
    definition: SagaDefinition
    data_type: str

    @property
    def store(self) -> ISagaStore:
        return self.bus.saga_stores[self.data_type]

    @property
    def style(self) -> StyleDescription:
        return self.definition.style.description

    @property
    def style_name(self) -> StyleName:
        return cast(StyleName, self.style.name)

    def describe(self) -> Description:
        it = self.definition
        return Description(
            saga=self.data_type,
            name=it.name,
            endpoint=self.bus.name,
            style=self.style_name,
            keeps_history=it.history,
            cancellable=self.style.cancel is not None,
            open_statuses=list(it.style.open_statuses),
            messages=[
                HandledMessage(s.codec.name, s.name, s.when_missing == "start", s.kind == "timeout")
                for s in it.steps
                if s.role != "internal"
            ],
            signals=[
                SignalDescription(name, list(step.codec.fields)) for name, step in self.style.signals.items()
            ],
            steps=self.steps(),
            searchable=list(it.searchable),
        )

    def steps(self, version: int | None = None) -> list[StepDescription]:
        """List the steps of a version, or of the newest. There are none if the bus lacks that version."""
        plans = self.style.plans
        return [
            StepDescription(*it)
            for it in plans.get(max(plans, default=0) if version is None else version, ())
        ]


class Catalog:
    def __init__(self, buses: Sequence[Bus]) -> None:
        known = [
            RegisteredSaga(bus, it, it.data_type_in(bus.name)) for bus in buses for it in view_of(bus).sagas
        ]
        self._known = sorted(known, key=lambda it: it.data_type)

    def __iter__(self) -> Iterator[RegisteredSaga]:
        return iter(self._known)

    def find(self, name: str) -> RegisteredSaga:
        """Find a saga by its stored name, such as `orders.Order`, or just `Order`."""
        found = [it for it in self if it.data_type == name][:1] or self.called(name)
        if len(found) > 1:
            names = ", ".join(it.data_type for it in found)
            raise UsageError(f"Several sagas are called {name!r}. Name one of: {names}.")
        if not found:
            names = ", ".join(it.data_type for it in self) or "none"
            raise NotFoundError(f"There is no saga type {name!r:.200}. The types here are: {names}.")
        return found[0]

    def called(self, name: str) -> list[RegisteredSaga]:
        return [it for it in self if it.definition.name == name]
