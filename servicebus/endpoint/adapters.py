"""What an endpoint runs on."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from random import Random
from typing import Any

from servicebus.endpoint.resources import Resource
from servicebus.engine.storage import Storage
from servicebus.patterns.requests import Alarm, set_alarm
from servicebus.pipeline.shared_store import SharedStore
from servicebus.ports.clock import IClock
from servicebus.ports.outbox import IOutbox
from servicebus.ports.transport import ITransport
from servicebus.stores import InMemorySagaStore


@dataclass(frozen=True, slots=True)
class Adapters:
    transport: ITransport
    storages: Mapping[str, Storage]
    """By the saga's name."""
    openable: tuple[object, ...]
    """The stores. Those that are async context managers are open while they are in use."""
    clock: IClock
    new_random: Callable[[], Random] = Random
    stand_ins: Mapping[Resource[Any], object] = field(default_factory=dict)
    alarm: Alarm = set_alarm
    """For the deadlines of requests."""
    outbox: IOutbox | None = None
    shared: SharedStore | None = None
    """If nothing that is registered needs it, it is only for pauses, and is not among the `openable`."""
    time_passes: bool = True
    """Whether the clock moves while a task sleeps. A harness's does not."""
    thread: Executor | None = None
    """A test's own thread, to run the `def` handlers in place of a pool."""

    @property
    def seen_by_others(self) -> SharedStore | None:
        """The shared store, unless it is in memory or a harness's, where no other process can see it."""
        hidden = self.shared is None or isinstance(self.shared.rows, InMemorySagaStore)
        return self.shared if self.time_passes and not hidden else None
