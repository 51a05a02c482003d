import os

import msgspec

from servicebus.hosting import channel
from servicebus.hosting.channel import Cause, Fault, Report, Reporter
from servicebus.hosting.metrics import Totals
from servicebus.telemetry.metrics import STALLED
from servicebus.telemetry.tally import Series


def test_a_supervisor_that_does_not_read_holds_up_no_worker_and_misses_nothing(monkeypatch):
    monkeypatch.setattr(channel, "REPORT_SECONDS", 0)
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe, open(writing, "wb"):
        reporter, report = Reporter(writing), Report(fault=Fault(Cause.UNEXPECTED, "x" * 2_000_000))

        reporter.send(report)

        assert not reporter.caught_up()
        line = b""
        while not line.endswith(b"\n"):
            line += pipe.read(65536)
            reporter.caught_up()
    assert msgspec.json.decode(line, type=Report) == report


def test_the_longest_stall_among_the_workers_counts():
    stalls = [Series(STALLED, ("shop", "work", "Order"), [seconds]) for seconds in (40, 90, 0)]
    totals = Totals()
    totals.hear(Report(stalled=stalls))

    assert 'servicebus_stall_name="Order"} 90.0' in totals.text([], [], stalls).decode()
    assert 'servicebus_stall_name="Order"} 0.0' in totals.text([], [], []).decode()
