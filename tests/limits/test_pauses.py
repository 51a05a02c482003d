from dataclasses import dataclass
from datetime import timedelta

import pytest

from servicebus import Bus, ConfigurationError, Limit, RetryPolicy, StoreUnavailableError, UsageError
from servicebus.messages.envelope import Envelope
from servicebus.stores import InMemorySagaStore
from servicebus.testing import Harness
from tests.core.counting import Open, bus_with, counter
from tests.limits.provider import Call, Other, Provider
from tests.waiting import eventually

MONTH = timedelta(days=30)
TARGETS = {"a type": {"message_type": Call}, "a handler": {"handler": "call"}, "the endpoint": {}}
targets = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@dataclass
class UrgentCall(Call): ...


@dataclass
class Due: ...


@pytest.fixture
def provider():
    return Provider()


@targets
async def test_a_pause_holds_its_messages_and_spends_no_attempt(provider, target, caplog):
    bus = provider.on(Bus("billing", retry=RetryPolicy(attempts=1)))
    async with Harness(bus) as harness:
        assert [await bus.pause(**target, actor="on-call", reason="A bad deploy") for _ in "ab"] == [
            True,
            False,
        ]
        for message in (Call(0), UrgentCall(1), Call(2), Other()):
            await harness.deliver(message)
        await harness.advance(MONTH)
        assert (provider.calls, provider.others) == ([], [0] if target else [])
        paused = (await bus.health())["paused"]
        assert paused.status == "degraded"
        assert "paused by on-call at 2030-01-01 00:00:00 UTC: A bad deploy." in paused.description
        assert bus.ready

        assert [await bus.resume(**target, actor="support") for _ in "ab"] == [True, False]
        await harness.settle()

        assert (provider.done, provider.others, harness.poisoned) == ([0, 1, 2], [0], [])
        assert "paused" not in await bus.health()
    logged = [(it.message, it.actor) for it in caplog.records if it.message in ("Paused", "Resumed")]
    assert logged == [("Paused", "on-call"), ("Resumed", "support")]


@targets
async def test_a_pause_outlives_a_restart(provider, target):
    async with Harness(bus := provider.on()) as before:
        await bus.pause(**target, actor="on-call")
    async with Harness(bus := provider.on(), store=before.store) as harness:
        await harness.deliver(Call(0))
        assert provider.calls == []

        await bus.resume(**target, actor="on-call")
        await harness.settle()

        assert provider.done == [0]


async def test_a_paused_endpoint_leaves_messages_in_its_queue_and_holds_its_timeouts():
    async def remind(message, data, context):
        context.request_timeout(Due(), after=timedelta(hours=1))

    process = counter(hook=remind)

    @process.on_timeout
    async def due(message: Due, data, context):
        data.seen.append("Due")

    async with Harness(bus := bus_with(process)) as harness:
        await harness.deliver(Open("a"))
        await bus.pause(actor="on-call")
        await harness.deliver(Open("b"))
        await harness.advance(MONTH)
        assert [it.type_name for it in harness._transport.peek("counting")] == ["Open"]
        assert (await harness.find(process, "a")).seen == ["Open"]

        await bus.resume(actor="on-call")
        await harness.settle()

        assert [(await harness.find(process, key)).seen for key in "ab"] == [["Open", "Due"], ["Open"]]


async def test_the_other_handlers_of_a_message_run_once(provider):
    bus, also = provider.on(), []

    @bus.handler
    async def audit(message: Call, context):
        also.append(message.number)

    async with Harness(bus) as harness:
        await bus.pause(handler="call", actor="on-call")
        await harness.deliver(Call(0))
        assert (provider.done, also) == ([], [0])

        await bus.resume(handler="call", actor="on-call")
        await harness.settle()

        assert (provider.done, also) == ([0], [0])


async def test_what_waits_keeps_its_bytes_and_headers_even_if_it_cannot_be_read(provider):
    odd = Envelope(b"\xff{", {"TypeName": "Call", "MessageId": "m", "Blob": b"\0", "Count": 7, "Text": "é"})
    async with Harness(bus := provider.on(), raise_errors=False) as harness:
        await bus.pause("Call", actor="on-call")
        await harness._workers[0].session.connection.send("billing", odd)
        await harness.settle()
        assert harness.poisoned == []

        await bus.resume("Call", actor="on-call")
        await harness.settle()

        [entry] = harness.poisoned
        assert (entry.envelope.body, dict(entry.envelope.headers).items() >= odd.headers.items()) == (
            odd.body,
            True,
        )


async def test_a_resumed_backlog_keeps_to_its_limit_and_other_pauses(provider):
    async with Harness(bus := provider.on(limit=Limit("provider", rate=1))) as harness:
        for number in range(4):
            await harness.deliver(Call(number))
        for target in TARGETS.values():
            await bus.pause(**target, actor="on-call")
        for target in TARGETS.values():
            await harness.advance(timedelta(minutes=1))
            assert provider.done == [0]
            await bus.resume(**target, actor="on-call")
        start = harness.now
        await harness.advance(timedelta(minutes=1))

        assert (sorted(provider.done), provider.seconds(start)[1:]) == ([0, 1, 2, 3], [0, 1, 2])


async def test_the_pause_of_a_handler_that_was_renamed_can_still_be_ended(provider):
    async with Harness(bus := provider.on(name="old")) as before:
        await bus.pause(handler="old", actor="on-call")
        await before.deliver(Call(0))
    async with Harness(bus := provider.on(name="new"), store=before.store) as harness:
        assert "handler 'old'" in (await bus.health())["paused"].description

        assert await bus.resume(handler="old", actor="on-call")
        await harness.settle()

        assert provider.done == [0]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"handler": "cal"}, UsageError, "no handler 'cal'.*Did you mean 'call'"),
        ({"message_type": Open}, UsageError, "no type 'Open'.*Call, Other"),
        ({"message_type": Call, "handler": "call"}, UsageError, "one of them"),
        ({"message_type": Call(0)}, ConfigurationError, "type's name"),
        ({"handler": ""}, ConfigurationError, "handler's name"),
        ({"actor": " "}, ConfigurationError, "The actor"),
    ],
)
async def test_a_wrong_pause_pauses_nothing(provider, arguments, error, text):
    async with Harness(bus := provider.on()) as harness:
        with pytest.raises(error, match=text):
            await bus.pause(**{"actor": "on-call"} | arguments)

        assert await harness.store.list_sagas() == []


async def test_an_endpoint_with_no_store_cannot_be_paused_and_makes_no_file(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SERVICEBUS_STORE", raising=False)
    async with provider.on(Bus("billing", transport="memory://")).consuming() as bus:
        with pytest.raises(
            ConfigurationError, match=r"needs a store that all its workers share\. Pass store="
        ):
            await bus.pause(actor="on-call")

    assert list(tmp_path.iterdir()) == []


async def test_an_endpoint_that_has_its_store_only_for_pauses_runs_without_it(provider, caplog):
    class Down(InMemorySagaStore):
        async def __aenter__(self):
            raise StoreUnavailableError("It is down.")

    async with provider.on(Bus("billing", transport="memory://", store=Down())).consuming() as bus:
        await bus.send(Call(0))
        await eventually(lambda: provider.done)

        assert bus.ready
        assert caplog.text.count("cannot read its pauses") == 1
