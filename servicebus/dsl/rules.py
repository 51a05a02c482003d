"""The rules of a pure saga are all that its builder has been told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeAlias

from servicebus.dsl.effects import Effect
from servicebus.dsl.model import Signal
from servicebus.dsl.state import StateForm
from servicebus.engine.definition import Default, Upgrade
from servicebus.formats.record import Fields
from servicebus.messages.names import class_of
from servicebus.pipeline.retry import RetryPolicy
from servicebus.ports.store import ISagaStore
from servicebus.processes.steps import Correlation

HandlerEffects: TypeAlias = Sequence[Effect] | None


@dataclass(frozen=True, slots=True)
class Handler:
    name: str
    function: Callable[..., HandlerEffects]
    """It takes the saga, the message and the context."""
    correlate_by: Correlation | None = None
    can_start: bool = True
    after_complete: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    name: str
    state: StateForm[Any] | None = None
    version: int = 1
    upgrade: Upgrade | None = None
    forward: Mapping[type, Handler] = field(default_factory=dict)
    undo: Mapping[type, Handler] = field(default_factory=dict)
    failures: Mapping[type, Handler] = field(default_factory=dict)
    signals: Mapping[str, tuple[Signal[Any], Handler]] = field(default_factory=dict)
    queries: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    correlate_by: Correlation | None = None
    retry: RetryPolicy | None = None
    timeout: timedelta | None = None
    concurrency: tuple[int, Callable[[Any], object] | None] | None = None
    keep_completed: timedelta | Default | None = Default.BY_STORE
    archive: ISagaStore | str | None = None
    history: bool = True
    searchable: tuple[str, ...] | None = None
    commands: bool = False
    store: ISagaStore | str | None = None
    data_type: str | None = None

    @property
    def form(self) -> StateForm[Any]:
        assert self.state is not None
        return self.state

    def instance_id(self, key: str, notes: Fields) -> str:
        return f"{self.name}:{key}{notes.get('suffix', '')}"

    def forward_for(self, message: object) -> Handler | None:
        return _nearest(self.forward, message)

    def failure_for(self, message: object) -> Handler | None:
        return _nearest(self.failures, message)

    def undo_for(self, message: object) -> Handler | None:
        return _nearest(self.undo, message)


def _nearest(table: Mapping[type, Handler], message: object) -> Handler | None:
    by_class = {class_of(hint): handler for hint, handler in table.items()}
    return next((by_class[cls] for cls in type(message).__mro__ if cls in by_class), None)
