import asyncio
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta

import pytest
from opentelemetry.trace import SpanKind, StatusCode

from servicebus import Bus, TerminalError
from servicebus.testing import Harness
from servicebus.transports import InMemoryTransport
from tests.core.counting import Add, Counted, FailingStore, Open, bus_with, counter
from tests.processes.albums import Upload, albums, images
from tests.waiting import eventually

SEND, PROCESS, SAGA = "send counting", "process counting", "saga.handle"
THEIRS = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@dataclass
class Late:
    pass


def listener(seen, **options):
    bus = Bus("listening", **options)

    @bus.handler
    async def counted(message: Counted, context):
        seen.append(dict(context.headers))

    return bus


async def test_a_saved_effect_continues_the_trace_by_the_conventions(spans):
    async with Harness(bus_with(counter()), listener([])) as harness:
        await harness.deliver(Open("a"))
        with spans.start("request"):
            await harness.deliver(Add("a"), message_id="add-1")

    [last], [publish] = spans.named("process listening"), spans.named("publish")
    assert spans.path_to(last) == ["request", SEND, PROCESS, SAGA, "publish Counted", "process listening"]
    assert (publish.kind, last.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert publish.attributes["messaging.operation.type"] == "send"
    assert dict(spans.named(PROCESS)[1].attributes) == {
        "messaging.system": "memory",
        "messaging.operation.type": "process",
        "messaging.operation.name": "process",
        "messaging.destination.name": "counting",
        "messaging.message.id": "add-1",
        "messaging.message.body.size": len('{"key":"a","amount":1}'),
        "servicebus.message.type": "Add",
        "servicebus.attempt": 1,
    }
    assert spans.named(SAGA)[1].attributes["servicebus.saga.key"] == "a"


async def test_an_effect_that_another_workers_sweeper_sends_stays_in_its_trace(spans):
    store = FailingStore()
    async with Harness(bus_with(counter()), store=store, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        store.fail(RuntimeError("after the write"), 1, after_writing=True)
        with spans.start("request"):
            await harness.deliver(Add("a"))
    assert spans.named("publish") == []

    async with Harness(bus_with(counter()), store=store) as harness:
        await harness.advance(timedelta(seconds=30))

    [publish] = spans.named("publish")
    assert spans.path_to(publish) == ["request", SEND, PROCESS, SAGA, "publish Counted"]


async def test_a_timeout_is_a_child_of_the_handler_that_asked_for_it(spans):
    async def ask(message, data, context):
        context.request_timeout(Late(), after=timedelta(days=1))

    tally = counter(hook=ask)

    @tally.on_timeout
    async def late(message: Late, data, context):
        context.publish(Counted("a", 0))

    async with Harness(bus_with(tally)) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(days=1))

    [publish] = spans.named("publish")
    assert spans.path_to(publish) == [SEND, PROCESS, SAGA, PROCESS, SAGA, "publish Counted"]


@pytest.mark.parametrize("traced", [True, False])
async def test_all_attempts_are_in_one_trace_and_show_no_password(spans, traced):
    async def fail(message, data, context):
        if context.attempt < 3:
            raise OSError("no answer from amqp://shop:hunter2@localhost")

    async with Harness(bus_with(counter(hook=fail)), raise_errors=False) as harness:
        if not traced:
            sender = harness._workers[0].session.sender
            sender.post = lambda envelope: sender.keep("counting", envelope)
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(minutes=1))

    attempts = spans.named(PROCESS)
    assert len(spans.named(SEND)) == traced
    assert len(spans.traces()) == 1
    assert [(it.attributes["servicebus.attempt"], it.attributes.get("error.type")) for it in attempts] == [
        (1, "OSError"),
        (2, "OSError"),
        (3, None),
    ]
    assert attempts[0].status.status_code is StatusCode.ERROR
    assert "no answer" in attempts[0].to_json()
    assert not any("hunter2" in span.to_json() for span in spans.named())


async def test_messages_that_share_a_save_keep_their_own_traces(spans):
    async def note(message, data, context):
        with spans.start(f"mine {context.message_id}"):
            await asyncio.sleep(0)

    bus = bus_with(counter(hook=note))

    async def request(n):
        with spans.start(f"request {n}"):
            await bus.send(Add("a"), message_id=str(n))

    async with Harness(bus, store=(store := FailingStore())) as harness:
        await harness.deliver(Open("a"), message_id="opening")
        await asyncio.gather(*map(request, range(8)))
        await harness.settle()

    assert store.saves < 9
    for n in range(8):
        [mine] = spans.named(f"mine {n}")
        assert spans.path_to(mine) == [f"request {n}", SEND, PROCESS, SAGA, f"mine {n}"]
    assert len({span.context.trace_id for span in spans.named("publish")}) == 8


async def test_threads_stay_in_the_trace(spans):
    bus = Bus("threads", transport=InMemoryTransport())

    @bus.handler
    def opened(message: Open, context):
        with spans.start("mine"):
            pass

    def view():
        with spans.start("view"):
            bus.blocking().send(Open("a"))
        bus.blocking().close()

    async with bus.consuming():
        await asyncio.to_thread(view)
        await eventually(lambda: spans.named("process"))

    assert spans.path_to(spans.named("mine")[0]) == ["view", "send threads", "process threads", "mine"]


async def test_a_trace_from_another_service_is_continued(spans):
    seen = []
    async with Harness(listener(seen)) as harness:
        await harness.deliver(Counted("a", 1), headers={"traceparent": THEIRS, "tracestate": "shop=1"})

    assert spans.traces() == {int(THEIRS.split("-")[1], 16)}
    assert seen[0]["tracestate"] == "shop=1"


@pytest.mark.parametrize("header", ["", "nonsense", "00-" + "0" * 32 + "-" + "0" * 16 + "-01", THEIRS * 20])
async def test_a_malformed_trace_header_starts_a_new_trace(spans, header):
    seen = []
    async with Harness(listener(seen)) as harness:
        envelope = harness._router.compose(
            Counted("a", 1), id="1", to="listening", headers={}, now=0
        ).envelope()
        sender = harness._workers[0].session.sender
        await sender.keep("listening", envelope.with_headers({"traceparent": header}))
        await harness.settle()

    [span] = spans.named()
    assert (len(seen), span.parent) == (1, None)


async def test_a_poisoned_message_names_its_trace(spans):
    async def refuse(message, data, context):
        raise TerminalError("no")

    async with Harness(bus_with(counter(hook=refuse)), raise_errors=False) as harness:
        await harness.deliver(Open("a"))

        [trace_id] = spans.traces()
        assert f"{trace_id:032x}" in harness.poisoned[0].envelope.headers["traceparent"]


async def test_without_a_provider_no_header_is_added():
    seen = []
    async with Harness(bus_with(counter()), listener(seen)) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a"))

    assert "traceparent" not in seen[0]


def test_opentelemetry_is_not_imported_unless_the_application_does():
    code = """
import asyncio, sys
from servicebus.testing import Harness
from tests.core.counting import *

async def main():
    async with Harness(bus_with(counter())) as harness:
        await harness.deliver(Open("a"))
        await harness.deliver(Add("a"))
        print(len(harness.sent), [name for name in sys.modules if name.startswith(("opentel", "prometheus"))])

asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)

    assert result.stdout == "1 []\n", result.stderr


@pytest.mark.parametrize("photos", [2, 201])
async def test_a_scatter_its_failures_and_its_gather_stay_in_one_trace(spans, photos):
    async with Harness(bus_with(albums()), images(fails={0}), raise_errors=False) as harness:
        with spans.start("request"):
            await harness.deliver(Upload("a", photos))

    by_type = {span.attributes["servicebus.message.type"]: span for span in spans.named(PROCESS)}
    asked = ["request", SEND, PROCESS, SAGA]
    assert spans.path_to(by_type["ServiceBus.Failed"]) == [
        *asked,
        "send images",
        "process images",
        SEND,
        PROCESS,
    ]
    assert spans.path_to(by_type["ServiceBus.Gathered[resize]"]) == [*asked, PROCESS]
    assert spans.named(SAGA)[-1].attributes["servicebus.handler"] == "Album.resized"
    assert len(spans.traces()) == 1
