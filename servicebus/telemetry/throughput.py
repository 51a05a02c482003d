"""How many messages a process has handled, retried and parked, from the counts that it keeps anyway."""

from collections import Counter

from servicebus.telemetry import metrics
from servicebus.telemetry.metrics import Metric
from servicebus.telemetry.tally import Tally

_NOT_YET = (metrics.PUT_OFF, metrics.POSTPONED, metrics.HELD)
"""These deliveries end with no error, though no handler has taken their message."""


class Throughput:
    """The workers of one bus in one process share this, as they do the tally, so nothing counts twice."""

    def __init__(self) -> None:
        self._given = [0, 0, 0]

    def news(self, tally: Tally) -> list[int]:
        """Give the three counts since the last call."""
        totals: Counter[Metric] = Counter()
        for metric, labels, values in tally.lifetime_counts():
            if metric.kind == "counter":
                totals[metric] += int(values[0])
            elif metric is metrics.PROCESSING and not labels[-1]:
                totals[metric] += int(sum(values[:-1]))
        handled = totals[metrics.PROCESSING] - sum(totals[it] for it in _NOT_YET)
        before = self._given
        self._given = list(map(max, before, (handled, totals[metrics.RETRIES], totals[metrics.POISONED])))
        return [now - then for now, then in zip(self._given, before, strict=True)]
