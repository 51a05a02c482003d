"""All that the tools may see of a bus, beyond its public names. `servicebus.bus.view_of` gives it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Any

from servicebus.endpoint.adapters import Adapters
from servicebus.endpoint.health import Checkup
from servicebus.endpoint.registry import Registry
from servicebus.endpoint.session import Session
from servicebus.endpoint.worker import Worker
from servicebus.engine.definition import SagaDefinition
from servicebus.messages.codec import MessageCodec
from servicebus.pipeline.limit import Limit
from servicebus.ports.clock import IClock
from servicebus.telemetry.tally import Tally
from servicebus.timers.schedules.definition import Schedule
from servicebus.workflows.orchestrator import Orchestrator


@dataclass(frozen=True, slots=True, kw_only=True)
class BusView:
    """A tool asks for a view each time that it needs one, since a harness changes what a bus runs on."""

    registry: Registry
    sagas: Sequence[SagaDefinition]
    orchestrators: Mapping[str, Orchestrator]
    routes: Mapping[type, str]
    schedules: Mapping[str, Schedule]
    subscriptions: Callable[[], set[str]]
    limits: Callable[[], Mapping[str, Limit]]
    sent_types: Mapping[type, MessageCodec[Any]]
    has_outbox: bool
    store_is_named: Callable[[], bool]
    """If it is not, the store may follow the transport."""
    clock: IClock
    adapters: Callable[[], Adapters]
    session: Callable[[], Session]
    """This raises unless the bus is connected."""
    workers: Sequence[Worker]
    checkup: Checkup
    tally: Tally
    running_on: Callable[[Adapters], AbstractContextManager[None]]
    working_without_jobs: Callable[[], AbstractAsyncContextManager[Worker]]
    """The caller runs this worker's background jobs itself."""
