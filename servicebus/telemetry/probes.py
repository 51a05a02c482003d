"""The gauges that are read from stores."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial

from servicebus.ports.clock import IClock
from servicebus.ports.store import Backlog, ISagaListing, ITimeoutForecast
from servicebus.telemetry import metrics
from servicebus.telemetry.metrics import Metric
from servicebus.telemetry.recorder import Telemetry
from servicebus.telemetry.tally import Labels


def watch_effects(telemetry: Telemetry, store: object, data_type: str, clock: IClock) -> None:
    if isinstance(store, ISagaListing):
        watch_backlog(telemetry, data_type, partial(store.backlog, data_type), clock)


def watch_open(telemetry: Telemetry, store: object, data_type: str, statuses: Sequence[str]) -> None:
    async def probe(listing: ISagaListing) -> Sequence[tuple[Metric, Labels, float]]:
        counts = await listing.count_by_status(data_type, statuses)
        return [(metrics.OPEN, (data_type,), sum(counts.values()))]

    if isinstance(store, ISagaListing):
        telemetry.watch(partial(probe, store))


def watch_backlog(
    telemetry: Telemetry, label: str, read: Callable[[], Awaitable[Backlog | None]], clock: IClock
) -> None:
    async def probe() -> Sequence[tuple[Metric, Labels, float]]:
        if (backlog := await read()) is None:
            return []
        return [
            (metrics.UNSENT, (label,), backlog.effects),
            (metrics.UNSENT_AGE, (label,), _seconds_since(backlog.oldest, clock)),
        ]

    telemetry.watch(probe)


def watch_timeouts(telemetry: Telemetry, forecasts: Sequence[ITimeoutForecast], clock: IClock) -> None:
    async def probe() -> Sequence[tuple[Metric, Labels, float]]:
        waits = [_seconds_since(await store.next_due(telemetry.endpoint), clock) for store in forecasts]
        return [(metrics.OVERDUE, (telemetry.endpoint,), max(waits))]

    if forecasts:
        telemetry.watch(probe)


def watch_timer_queue(
    telemetry: Telemetry, queue: str, waiting_since: Callable[[], Awaitable[datetime | None]], clock: IClock
) -> None:
    async def probe() -> Sequence[tuple[Metric, Labels, float]]:
        return [(metrics.UNSENT_AGE, (queue,), _seconds_since(await waiting_since(), clock))]

    telemetry.watch(probe)


def _seconds_since(moment: datetime | None, clock: IClock) -> float:
    return 0.0 if moment is None else max((clock.now() - moment).total_seconds(), 0.0)
