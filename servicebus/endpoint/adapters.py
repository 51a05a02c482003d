"""What an endpoint runs on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Any

from servicebus.endpoint.resources import Resource
from servicebus.engine.storage import Storage
from servicebus.patterns.requests import Alarm, set_alarm
from servicebus.ports.clock import IClock
from servicebus.ports.outbox import IOutbox
from servicebus.ports.transport import ITransport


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
