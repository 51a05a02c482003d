"""The metrics of all workers, past and present, in Prometheus's text format."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING

from servicebus.hosting.channel import Report
from servicebus.telemetry.metrics import STALLED, Metric
from servicebus.telemetry.tally import Labels, Series, Tally

if TYPE_CHECKING:
    from prometheus_client import Metric as Family

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# However often it is scraped, the stores are asked no more often than this.
_FRESH_SECONDS = 1.0
# Well within the 10 s for which Prometheus waits.
_READING_SECONDS = 3.0
_WORKERS = Metric("gauge", "servicebus.workers", "{worker}", "Worker processes.", ("state",))
_RESTARTS = Metric("counter", "servicebus.worker.restarts", "{restart}", "Workers that were replaced.")


class Totals:
    """Workers report only what is new, so no total falls when one of them ends."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._tally.count(_RESTARTS, (), 0)
        self._gauges: list[Series] = []
        self._ever_stalled: set[Labels] = set()
        self._fresh_until = 0.0
        self._gauges_heard = asyncio.Event()

    def hear(self, report: Report) -> None:
        self._tally.add(report.counts)
        self._ever_stalled.update(series.labels for series in report.stalled)
        if report.gauges is not None:
            self._gauges, self._fresh_until = report.gauges, time.monotonic() + _FRESH_SECONDS
            self._gauges_heard.set()

    async def refresh_gauges(self, ask: Callable[[], bool]) -> None:
        """Gauges that no worker reports are left out, since their last values would pass for the truth."""
        if time.monotonic() < self._fresh_until:
            return
        self._gauges = []
        self._gauges_heard.clear()
        if ask():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._gauges_heard.wait(), _READING_SECONDS)

    def count_restart(self) -> None:
        self._tally.count(_RESTARTS, ())

    def text(
        self, states: Iterable[str], every_state: Iterable[str], stalled: Iterable[Series] = ()
    ) -> bytes:
        """`stalled` has the watchdogs' gauges of the workers that are running now."""
        # Not at the top: it takes as long to import as the rest of the command does.
        from prometheus_client import generate_latest

        counted = Counter(states)
        workers = [Series(_WORKERS, (str(state),), [counted[state]]) for state in every_state]
        longest = dict.fromkeys(sorted(self._ever_stalled), 0.0)
        for _, labels, (seconds,) in stalled:
            longest[labels] = max(seconds, longest.get(labels, 0.0))
        stalls = [Series(STALLED, labels, [seconds]) for labels, seconds in longest.items()]
        return generate_latest(_Collector([*self._tally.counts(), *self._gauges, *stalls, *workers]))


class _Collector:
    def __init__(self, series: Iterable[Series]) -> None:
        self._series = series

    def collect(self) -> Iterable["Family"]:
        from prometheus_client import Metric as Family

        families: dict[str, Family] = {}
        for metric, labels, values in _with_counters(self._series):
            # The names that OpenTelemetry's own Prometheus exporter gives.
            name = metric.name.replace(".", "_") + ("_seconds" if metric.unit == "s" else "")
            if name not in families:
                families[name] = Family(name, metric.description, metric.kind)
            named = {key.replace(".", "_"): it for key, it in zip(metric.labels, labels, strict=True) if it}
            for suffix, more, value in _samples(metric, values):
                families[name].add_sample(name + suffix, named | more, value)
        return families.values()


def _with_counters(all_series: Iterable[Series]) -> Iterator[Series]:
    for series in all_series:
        yield series
        if series.metric.counter is not None:
            yield Series(series.metric.counter, series.labels, [sum(series.values[:-1])])


def _samples(metric: Metric, values: list[float]) -> Iterator[tuple[str, dict[str, str], float]]:
    if metric.kind != "histogram":
        yield "_total" if metric.kind == "counter" else "", {}, values[0]
        return
    for bound, count in zip([*map(str, metric.buckets), "+Inf"], accumulate(values[:-1]), strict=True):
        yield "_bucket", {"le": bound}, count
    yield "_count", {}, sum(values[:-1])
    yield "_sum", {}, values[-1]
