"""Counts kept in this process. A worker hands them to its supervisor, whose own tally adds them up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import Final, NamedTuple, TypeAlias

from servicebus.telemetry.metrics import Metric

Labels: TypeAlias = tuple[str, ...]

OTHER: Final = "other"
MOST_VALUES: Final = 200
"""Of one label of one metric."""
MOST_SERIES: Final = 2000
"""Of one metric."""
_LONGEST_VALUE = 200


class Series(NamedTuple):
    metric: Metric
    labels: Labels
    values: list[float]
    """A histogram's count in each bucket and beyond the last, then its sum. Otherwise one number."""


class Tally:
    def __init__(self) -> None:
        self._series: dict[tuple[Metric, Labels], list[float]] = {}
        self._admitted: defaultdict[Metric, set[Labels]] = defaultdict(set)
        self._values: defaultdict[tuple[Metric, int], set[str]] = defaultdict(set)
        self._taken: Tally | None = None

    def count(self, metric: Metric, labels: Labels, amount: float = 1) -> None:
        (self._series.get((metric, labels)) or self._open(metric, labels))[0] += amount

    def observe(self, metric: Metric, labels: Labels, value: float) -> None:
        values = self._series.get((metric, labels)) or self._open(metric, labels)
        values[bisect_left(metric.buckets, value)] += 1
        values[-1] += value

    def add(self, counts: Iterable[Series]) -> None:
        for metric, labels, more in counts:
            values = self._open(metric, labels)
            values[:] = map(sum, zip(values, more, strict=True))

    def counts(self) -> list[Series]:
        # Copied in one step, since a blocking sender counts on another thread.
        return [Series(*key, values) for key, values in self._series.copy().items()]

    def take_counts(self) -> list[Series]:
        """What has been counted since the last call."""
        taken, self._series = self._series, {}
        counts = [Series(*key, values) for key, values in taken.copy().items()]
        self._taken = self._taken or Tally()
        self._taken.add(counts)
        return counts

    def lifetime_counts(self) -> list[Series]:
        """Also what has been taken, so a series may come twice."""
        return self.counts() + (self._taken.counts() if self._taken else [])

    def bounded(self, metric: Metric, labels: Labels) -> Labels:
        """Labels can come from messages, so neither their length nor their number may grow for ever."""
        admitted = self._admitted[metric]
        if labels in admitted:
            return labels
        labels = tuple(self._bounded_value(metric, *item) for item in enumerate(labels))
        if labels not in admitted and len(admitted) >= MOST_SERIES:
            return (OTHER,) * len(labels)
        admitted.add(labels)
        return labels

    def _bounded_value(self, metric: Metric, position: int, value: str) -> str:
        value, seen = plain(value), self._values[metric, position]
        # The empty value means "none", as in "no error", and must stay apart from the rest.
        if value and value not in seen:
            if len(seen) >= MOST_VALUES:
                return OTHER
            seen.add(value)
        return value

    def _open(self, metric: Metric, labels: Labels) -> list[float]:
        size = len(metric.buckets) + 2 if metric.kind == "histogram" else 1
        return self._series.setdefault((metric, self.bounded(metric, labels)), [0] * size)


def plain(text: str, limit: int = _LONGEST_VALUE) -> str:
    """Short, and fit for any exporter, whoever wrote it."""
    text = text[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)
