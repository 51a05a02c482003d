import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest

from servicebus import (
    Bus,
    ConfigurationError,
    LimitExceededError,
    QueueNotFoundError,
    RequestFailedError,
    RequestTimeoutError,
    UsageError,
)
from servicebus.patterns import requests
from servicebus.testing import Harness
from tests.waiting import eventually

LONG = timedelta(seconds=30)


@dataclass
class Ask:
    number: int


@dataclass
class Answer:
    number: int


def multiplier(bus, factor):
    @bus.handler
    async def answer(message: Ask, context):
        if factor is None:
            raise ZeroDivisionError("no factor")
        context.reply(Answer(message.number * factor))

    return bus


async def asked_by_hand(network, call):
    """The call under way, and a function that answers it with any bytes."""
    await network.wire.declare("hand")
    task = asyncio.create_task(call)
    [request] = await network.waiting("hand")

    async def answer(body, **headers):
        headers = {"ResponseMessageId": request.text("RequestMessageId"), "TypeName": "Answer", **headers}
        await network.send_raw(request.text("SourceAddress"), body, **headers)

    return task, request, answer


async def test_each_reply_reaches_its_caller_though_they_share_an_endpoint_and_do_not_consume(network):
    await network.start(multiplier(network.bus("double"), 2), network.bus("web"))
    callers = [await network.connect("web") for _ in range(2)]

    calls = [callers[n % 2].request(Ask(n), to="double", timeout=LONG) for n in range(40)]

    assert await asyncio.gather(*calls) == [Answer(2 * n) for n in range(40)]


async def test_a_responders_final_failure_is_raised_in_the_caller(network):
    await network.start(multiplier(network.bus("broken"), None))
    client = await network.connect()

    with pytest.raises(RequestFailedError, match="'broken' failed on Ask with ZeroDivisionError: no factor"):
        await client.request(Ask(1), reply=Answer, to="broken", timeout=LONG)

    assert [it.attempts for it in await network.poisoned()] == [2]


async def test_a_request_to_a_missing_queue_fails_at_once(network):
    with pytest.raises(QueueNotFoundError):
        await (await network.connect()).request(Ask(1), to="typo", timeout=timedelta(hours=1))


async def test_the_reply_queue_goes_with_its_caller_and_a_late_reply_poisons_nothing(network):
    slow = multiplier(network.bus("slow", audit_queue="audit"), 2)
    async with slow, network.bus("client") as client:
        with pytest.raises(RequestTimeoutError, match="'slow' did not answer Ask"):
            await client.request(Ask(1), to="slow", timeout=timedelta(milliseconds=300))
        [request] = await network.waiting("slow")
    with pytest.raises(QueueNotFoundError):
        await network.wire.depth(request.text("SourceAddress"))

    async with slow.consuming():
        await network.waiting("audit")

    assert (await network.wire.depth("errors"), await network.wire.depth("slow")) == (0, 0)


async def test_a_reply_that_echoes_the_requests_headers_is_read_as_the_expected_class(network):
    client = await network.connect()
    task, request, answer = await asked_by_hand(network, client.request(Ask(1), reply=Answer, to="hand"))

    await answer(b'{"Number":5}', **request.headers)

    assert await task == Answer(5)


@pytest.mark.parametrize(
    ("body", "headers", "reason"),
    [(b"{", {}, "JSON"), (b'{"Number":"x"}', {}, "number"), (b"{}", {"TypeName": "Other"}, "not Answer")],
)
async def test_a_bad_reply_is_parked_and_raised(network, body, headers, reason):
    client = await network.connect()
    task, _, answer = await asked_by_hand(network, client.request(Ask(1), reply=Answer, to="hand"))

    await answer(body, **headers)

    with pytest.raises(RequestFailedError, match=f"(?i){reason}"):
        await task
    [parked] = await network.poisoned()
    assert parked.envelope.body == body
    assert reason.lower() in parked.reason.lower()


async def test_a_reply_whose_class_exits_fails_its_request_only(network):
    @dataclass
    class Answer:
        number: int

        def __post_init__(self):
            raise SystemExit

    client = await network.connect()
    task, _, answer = await asked_by_hand(network, client.request(Ask(1), reply=Answer, to="hand"))

    await answer(b'{"Number":1}')

    with pytest.raises(RequestFailedError, match="SystemExit"):
        await task


async def test_gathering_counts_a_repeated_reply_once(network):
    client = await network.connect()
    await network.wire.declare("hand", subscriptions=["Ask"])
    task, _, answer = await asked_by_hand(network, client.gather(Ask(1), reply=Answer, count=2))

    for id in "112":
        await answer(b'{"Number":%s}' % id.encode(), MessageId=id)

    assert await task == [Answer(1), Answer(2)]


async def test_gathering_from_a_list_ends_when_each_has_answered_or_failed(network):
    await network.start(*(multiplier(network.bus(f"x{n}"), n) for n in (2, 3, 4, None)))
    client = await network.connect()

    replies = await client.gather(Ask(1), to=["x2", "x3", "xNone"], timeout=timedelta(hours=1))

    assert sorted(it.number for it in replies) == [2, 3]
    assert ["xNone" in str(it) for it in replies.failures] == [True]


async def test_gathering_keeps_what_came_before_the_deadline():
    client = Bus("client")
    async with Harness(client, multiplier(Bus("x2"), 2), multiplier(Bus("x3"), 3)) as harness:
        began = harness.now

        replies = await harness.wait_for(client.gather(Ask(1), count=3, timeout=timedelta(hours=1)))

        assert (replies, harness.now - began) == ([Answer(2), Answer(3)], timedelta(hours=1))


async def test_a_test_can_play_the_responder_and_pending_requests_are_bounded(monkeypatch):
    monkeypatch.setattr(requests, "PENDING", 1)
    client = Bus("client")
    async with Harness(client) as harness:
        call = asyncio.create_task(client.request(Ask(1), to="elsewhere"))
        await eventually(lambda: harness.sent)
        with pytest.raises(LimitExceededError, match="requests pending"):
            await client.request(Ask(2), to="elsewhere")

        await harness.reply(Answer(7), to=Ask)

        assert await call == Answer(7)
        with pytest.raises(RequestTimeoutError):
            await harness.wait_for(client.request(Ask(3), to="elsewhere"))


async def test_a_handler_must_say_that_its_request_is_immediate():
    bus, got = Bus("front"), []

    @bus.handler
    async def ask(message: Answer, context):
        got.append(await bus.request(Ask(1), to="x2", immediate=bool(message.number)))

    async with Harness(bus, multiplier(Bus("x2"), 2)) as harness:
        await harness.deliver(Answer(1))
        with pytest.raises(UsageError, match="immediate=True"):
            await harness.deliver(Answer(0))

    assert got == [Answer(2)]


async def test_a_count_above_the_number_of_queues_is_waited_for():
    client, pages = Bus("client"), Bus("pages")

    @pages.handler
    async def answer(message: Ask, context):
        for number in range(3):
            context.reply(Answer(number))

    async with Harness(client, pages):
        assert await client.gather(Ask(1), to=["pages"], count=3) == [Answer(0), Answer(1), Answer(2)]


async def test_a_disconnect_is_not_called_a_timeout(network):
    async with network.bus("client") as client:
        task, _, _ = await asked_by_hand(network, client.request(Ask(1), to="hand", timeout=LONG))

    with pytest.raises(RequestFailedError, match="disconnected while it waited for a reply to Ask"):
        await task


async def test_a_queue_that_answers_twice_does_not_stand_in_for_another():
    client, chatty, slow = Bus("client"), Bus("chatty"), Bus("slow")

    @chatty.handler
    async def twice(message: Ask, context):
        context.reply(Answer(1))
        context.reply(Answer(2))

    @slow.handler
    async def late(message: Ask, context):
        if context.attempt == 1:
            raise ConnectionError
        context.reply(Answer(3))

    async with Harness(client, chatty, slow, raise_errors=False) as harness:
        began = harness.now
        replies = await harness.wait_for(client.gather(Ask(1), to=["chatty", "slow"], timeout=LONG))

        assert replies == [Answer(1), Answer(2), Answer(3)]
        assert harness.now < began + LONG


async def test_a_reply_may_be_a_union_but_not_a_list():
    client = Bus("client")
    async with Harness(client, multiplier(Bus("double"), 2)):
        assert await client.request(Ask(1), reply=Ask | Answer, to="double") == Answer(2)
        with pytest.raises(ConfigurationError, match="list"):
            await client.request(Ask(1), reply=list[Answer], to="double")


async def test_a_harness_answers_or_times_out_a_request_that_runs_in_a_task():
    client = Bus("client")
    async with Harness(client) as harness:
        answered = asyncio.create_task(client.request(Ask(1), to="absent", timeout=LONG))
        await harness.reply(Answer(2), to=Ask)
        assert await answered == Answer(2)

        ignored = asyncio.create_task(client.request(Ask(3), to="absent", timeout=timedelta(hours=1)))
        await harness.advance(timedelta(hours=1))
        with pytest.raises(RequestTimeoutError):
            await asyncio.wait_for(ignored, LONG.total_seconds())
