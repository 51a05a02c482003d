"""An endpoint makes all its spans and measurements through one object."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from servicebus.drivers.urls import redact
from servicebus.logs import get_logger
from servicebus.ports.transport import Broker
from servicebus.telemetry.metrics import Metric
from servicebus.telemetry.tally import Labels, Series, Tally

if TYPE_CHECKING:
    from servicebus.telemetry.otel import Meter, Tracer

log = get_logger(__name__)

GAUGE_SECONDS: Final = 10.0
_PROBE_SECONDS: Final = 20.0
Readings: TypeAlias = Iterable[tuple[Metric, Labels, float]]
Probe: TypeAlias = Callable[[], Awaitable[Readings]]

_NO_SPAN: Final = nullcontext()
_process_labels: Final[dict[str, int]] = {}


def label_by_process() -> None:
    """Tell this worker from the others, since an application may give them all the same resource."""
    _process_labels["process.pid"] = os.getpid()


def _otel_is_imported() -> bool:
    # An application that has not imported it has set no provider, so merely installing it costs nothing.
    return "opentelemetry.context" in sys.modules


@cache
def _otel() -> ModuleType:
    from servicebus.telemetry import otel

    return otel


def with_trace(headers: Mapping[str, str] | None) -> Mapping[str, str] | None:
    """Add the current span to the headers of a message that is being made, unless they name another."""
    if not _otel_is_imported() or (headers and "traceparent" in headers):
        return headers
    return {**_otel().headers_of(), **(headers or {})}


class Telemetry:
    def __init__(self, endpoint: str, broker: Broker, tally: Tally) -> None:
        self.endpoint = endpoint
        self.system = broker.system
        self.server = dict(zip(("server.address", "server.port"), broker.server, strict=False))
        self.tracer: Tracer | None = None
        self._meter: Meter | None = None
        self._tally = tally
        self._probes: list[Probe] = []
        self.reset()

    def reset(self) -> None:
        """Forget an earlier worker's probes, and look again for OpenTelemetry's providers."""
        self._probes = []
        if _otel_is_imported():
            self.tracer = _otel().Tracer.if_configured()
            common = {"messaging.system": self.system, **_process_labels}
            self._meter = _otel().Meter.if_configured(common, self.server)

    # Spans

    def span(
        self, name: str, attributes: Mapping[str, Any], *, parent: Any = None
    ) -> AbstractContextManager[None]:
        """Make an internal span current within the block. On a hot path, look at `tracer` first."""
        if self.tracer is None:
            return _NO_SPAN
        return self.tracer.inside(self.tracer.start(name, attributes, parent))

    def current_span(self) -> Any:
        """Give a `parent` for work that another task will do, or None."""
        return None if self.tracer is None else self.tracer.current()

    # Metrics

    def count(self, counter: Metric, *labels: str, amount: int = 1) -> None:
        self._tally.count(counter, labels, amount)
        if self._meter is not None:
            self._meter.record(counter, self._tally.bounded(counter, labels), amount)

    def observe(self, histogram: Metric, value: float, *labels: str) -> None:
        self._tally.observe(histogram, labels, value)
        if self._meter is not None:
            self._meter.record(histogram, self._tally.bounded(histogram, labels), value)

    def set(self, gauge: Metric, value: float, *labels: str) -> Series:
        """Export a gauge that this worker knows without asking a store."""
        labels = self._tally.bounded(gauge, labels)
        if self._meter is not None:
            self._meter.record(gauge, labels, value)
        return Series(gauge, labels, [value])

    def watch(self, probe: Probe) -> None:
        """Read these gauges for each scrape, and every `GAUGE_SECONDS` if OpenTelemetry exports them."""
        self._probes.append(probe)

    @property
    def exports_metrics(self) -> bool:
        return self._meter is not None

    async def export_gauges(self) -> None:
        if self._meter is not None:
            for gauge, labels, (value,) in await self.read_gauges():
                self._meter.record(gauge, labels, value)

    async def read_gauges(self) -> list[Series]:
        """A gauge that cannot be read is left out, since its last value would pass for the truth."""
        gauges: dict[tuple[Metric, Labels], float] = {}
        for probe in self._probes:
            try:
                async with asyncio.timeout(_PROBE_SECONDS):
                    readings = await probe()
            except Exception as error:
                log.warning("A gauge could not be read", error=redact(str(error) or type(error).__name__))
                continue
            for gauge, labels, value in readings:
                # A timer queue may be in several stores.
                key = gauge, self._tally.bounded(gauge, labels)
                gauges[key] = max(value, gauges.get(key, value))
        return [Series(*key, [value]) for key, value in gauges.items()]
