"""What the handlers of one running worker share."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextvars import Context
from dataclasses import dataclass
from random import Random

from servicebus.pipeline.admission import Admission
from servicebus.pipeline.middleware import IncomingMiddleware
from servicebus.pipeline.outages import Outages
from servicebus.pipeline.retry import RetryPolicy
from servicebus.pipeline.routing import Router
from servicebus.pipeline.sender import Sender
from servicebus.ports.clock import IClock
from servicebus.telemetry.recorder import Telemetry


@dataclass(frozen=True, slots=True)
class Runtime:
    endpoint: str
    retry: RetryPolicy
    clock: IClock
    random: Random
    """The bus has its own, since a handler may seed the global one."""
    router: Router
    sender: Sender
    outages: Outages
    threads: Executor
    telemetry: Telemetry
    context: Context
    """Each handler runs in a copy of this. A worker's resources are open in it."""
    middleware: Sequence[IncomingMiddleware] = ()
    admission: Admission | None = None
    """Only a worker has one. A direct call has no queue to go back to, so it is never put off."""
