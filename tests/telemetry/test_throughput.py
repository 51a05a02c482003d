from servicebus.telemetry import metrics
from servicebus.telemetry.tally import Tally
from servicebus.telemetry.throughput import Throughput


def test_each_message_counts_once_though_a_supervisor_takes_the_counts():
    tally, throughput = Tally(), Throughput()

    def deliver(error=""):
        tally.observe(metrics.PROCESSING, ("shop", "process", "Add", error), 0.5)

    deliver()
    deliver("ValueError")
    tally.count(metrics.RETRIES, ("shop", "ValueError"))
    assert len(tally.take_counts()) == 3
    deliver()
    assert (throughput.news(tally), throughput.news(tally)) == ([2, 1, 0], [0, 0, 0])

    tally.count(metrics.POSTPONED, ("shop",))  # Its delivery has not ended yet.
    assert throughput.news(tally) == [0, 0, 0]
    deliver()
    tally.take_counts()
    deliver()
    tally.count(metrics.POISONED, ("shop",))
    assert throughput.news(tally) == [1, 0, 1]
