"""The architecture page describes the code as it runs."""

import re
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import servicebus
from servicebus import Process, ProcessData
from servicebus.ports import Envelope
from servicebus.ports.store import TimeoutRecord
from servicebus.testing import Harness
from servicebus.timers.pump import Pump
from servicebus.transports import InMemoryTransport
from tests.core.counting import Counted, Open, bus_with
from tests.test_docs import ROOT, run_examples
from tests.timers import PAYLOAD, work_off
from tests.waiting import eventually

PAGE = ROOT / "docs/architecture.md"
SOURCE = Path(servicebus.__file__).parent
CORE = ("pipeline", "engine", "endpoint", "processes", "dsl", "workflows", "patterns")


@dataclass
class Late: ...


async def calls_for_one_message():
    process, calls = Process("Order", ProcessData, correlate_by="key"), []

    @process.starts_with
    async def opened(message: Open, data, context):
        context.send(Counted(message.key, 1), to="elsewhere")
        context.request_timeout(Late(), after=timedelta(hours=1))

    @process.on_timeout
    async def late(message: Late, data, context): ...

    def note(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(SOURCE) and path.relative_to(SOURCE).parts[0] in CORE:
            calls.append((path.relative_to(SOURCE).as_posix(), frame.f_code.co_qualname))

    bus = bus_with(process, transport=(transport := InMemoryTransport()), store="memory://")
    async with bus._working(jobs=False) as worker, transport.connect() as wire:

        async def deliver(number):
            await wire.send("counting", Envelope(b'{"Key": "%d"}' % number, {"TypeName": "Open"}))
            await eventually(lambda: len(transport.peek("elsewhere")) == number and not worker.receiver.busy)

        await wire.declare("elsewhere")
        await deliver(1)  # A class is checked the first time that it is sent.
        sys.setprofile(note)
        try:
            await deliver(2)
        finally:
            sys.setprofile(None)
    return calls


async def test_the_path_of_one_message_is_the_one_that_a_profiler_shows():
    described = re.findall(r"^\| `([\w/]+\.py)` \| `([\w.]+)` \|", PAGE.read_text(), re.MULTILINE)

    calls = list(dict.fromkeys(await calls_for_one_message()))

    assert [call for call in calls if call in described] == described
    files = {file for file, _ in calls}
    assert files == {file for file, _ in described}
    assert len(files) <= 18


async def test_the_example_of_a_kind_of_timer_works(monkeypatch):
    heartbeats = (await run_examples(PAGE, monkeypatch)).Heartbeats
    async with Harness(bus_with(name="here")) as harness:
        runtime, store, start = harness._workers[0].runtime, harness.store.timeouts, harness.now
        pump = Pump(kind := heartbeats(store, runtime), runtime.sender, runtime.clock)
        await store.schedule(TimeoutRecord("beat", kind.queue, start, PAYLOAD))

        await work_off(pump)

        assert [envelope.type_name for envelope in harness.sent] == ["Note"]
        assert await store.next_due(kind.queue) == start + timedelta(hours=1)
