"""Failing messages, all the way to the poison queue."""

import asyncio
import gzip
import logging
import pickle
import sys
from dataclasses import dataclass
from datetime import timedelta

import pytest

from servicebus import Bus, ConcurrencyError, RetryLater, RetryPolicy, TerminalError
from servicebus.errors import LimitExceededError
from servicebus.messages import limits
from servicebus.messages.envelope import Envelope
from servicebus.messages.readable import check_readable
from servicebus.testing import Harness
from tests.core.counting import Add, Counted, Open, bus_with, counter
from tests.field.site import consuming, open_site, quickly, saga
from tests.servers.rabbitmq_clients import plain_channel
from tests.waiting import eventually


def always_failing(bus, runs, text="no"):
    @bus.handler
    async def fail(message: Open, context):
        runs.append(context.attempt)
        context.publish(Counted("a", 1))
        raise ValueError(text)

    return bus


async def test_three_workers_share_the_attempts_of_a_message_without_an_id(site):
    runs = []
    async with consuming(*(always_failing(site.bus(retry=quickly(3)), runs) for _ in range(3))):
        await site.send_raw("Open", b'{"Key": "a"}')
        await site.holds("errors", 1)

    [parked] = await site.poisoned()
    assert (runs, parked.attempts, await site.events()) == ([1, 2, 3], 3, {})


async def test_only_the_run_that_is_saved_sends_anything_after_failures_and_lost_saves(monkeypatch):
    runs = []

    async def fail_twice(message, data, context):
        if isinstance(message, Add):
            runs.append(context.attempt)
            # Each run has one more message than the last, so that no id hides another run's.
            for _ in runs:
                context.publish(Counted("run", len(runs)))
            if context.attempt < 3:
                raise ValueError("not yet")

    async with Harness(bus_with(counter(hook=fail_twice)), raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        update = harness.store.update

        async def lose_six(*arguments):
            if len(runs) < 9:
                raise ConcurrencyError("lost")
            return await update(*arguments)

        monkeypatch.setattr(harness.store, "update", lose_six)
        await harness.deliver(Add("a"))
        await harness.advance(timedelta(minutes=1))

        assert runs == [1, 2, *[3] * 7]
        assert harness.sent == [Counted("a", 1), *[Counted("run", 9)] * 9]


async def test_equal_delays_run_every_attempt_on_both_kinds_of_queue(rabbitmq):
    async def fail_through(url, queue_type):
        runs = []
        async with open_site(f"{url}?queue_type={queue_type}&delivery_limit=lifted", "memory://") as site:
            async with always_failing(site.bus(retry=quickly(5)), runs).consuming() as bus:
                await bus.send(Open("a"))
                await site.holds("errors", 1)
            assert (runs, await site.events()) == ([1, 2, 3, 4, 5], {})
        with plain_channel(url) as channel:
            headers = channel.basic_get("errors").headers
        assert [name for name in headers if "death" in name] == []

    with rabbitmq.vhost() as classic, rabbitmq.vhost() as quorum:
        await asyncio.gather(fail_through(classic, "classic"), fail_through(quorum, "quorum"))


async def test_a_huge_error_on_a_message_with_the_most_headers_is_retried_and_parked_whole(servers):
    runs, body = [], b'{ "Key" : "a" }'
    padding = "x" * (limits.HEADER_BYTES - limits.header_size({"TypeName": "Open", "Padding": ""}))
    bus = always_failing(servers.bus(retry=quickly(2)), runs, "ошибка 💥" * 60_000)
    async with bus.consuming():
        with plain_channel(servers.transport) as channel:
            headers = {"TypeName": "Open", "Padding": padding}
            channel.basic_publish(channel.prepare_message(body, headers=headers), routing_key="counting")
        [parked] = await servers.poisoned(1)
        await bus.send(Open("b"))
        await eventually(lambda: len(runs) == 4)

    assert (parked.envelope.body, parked.envelope.headers["Padding"], parked.attempts) == (body, padding, 2)
    assert parked.reason.startswith("ошибка 💥")
    assert limits.header_size(parked.envelope.headers) < limits.HEADER_BYTES + 16 * 1024


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


async def test_unreadable_bodies_are_parked_as_they_came_and_never_unpickled_inflated_or_imported(
    site, tmp_path, monkeypatch, caplog
):
    (tmp_path / "lure.py").write_text("class Open: ...")
    monkeypatch.syspath_prepend(tmp_path)
    pickled, good = pickle.dumps(Trap(tmp_path / "sprung")), b'{"Key": "bad"}'
    cases = {
        "cut short": (b'{"Key": "a', {}, {}, "JSON"),
        "latin-1": (b'{"Key": "caf\xe9"}', {}, {}, "UTF-8"),
        "xml": (b"<Open/>", {}, {"content_type": "application/xml"}, "application/xml"),
        "pickle": (pickled, {}, {"content_type": "application/x-python-serialize"}, "x-python-serialize"),
        "pickle as json": (pickled, {}, {}, "Cannot read Open"),
        "gzip": (gzip.compress(good), {}, {"content_encoding": "gzip"}, "uncompressed"),
        "kombu's gzip": (gzip.compress(good), {"compression": "application/x-gzip"}, {}, "Cannot read Open"),
        "a query": (b'{"Key": {"$ne": null}}', {}, {}, "Open.key"),
        "a module's type": (good, {"FullTypeName": "lure.Open, lure"}, {}, "no handler for 'lure.Open'"),
    }
    tally = counter()
    async with site.bus(tally, retry=quickly(2)).consuming() as bus:
        for id, (body, headers, properties, _) in cases.items():
            await site.send_raw("Open", body, {"MessageId": id, **headers}, **properties)
        await site.send_raw("Open", b'{"$type": "lure.Open, lure", "__type__": "lure.Open", "Key": "a"}')

        assert (await saga(bus, tally, "a")).seen == ["Open"]
        parked = {entry.message_id: entry for entry in await site.poisoned(len(cases))}
        assert await bus.find(tally, "bad") is None

    for id, (body, _, _, reason) in cases.items():
        assert parked[id].envelope.body == body
        assert reason in parked[id].reason
        assert parked[id].attempts == 1
    assert "lure" not in sys.modules
    assert not (tmp_path / "sprung").exists()
    logged = [record for record in caplog.records if hasattr(record, "error")]
    assert len(logged) > len(cases)
    assert [record.error for record in logged if record.exc_info] == []


@dataclass
class Checked:
    count: int

    def __post_init__(self):
        if self.count < 0:
            raise TerminalError("below zero")


async def test_a_refusal_from_the_users_own_code_is_logged_with_its_traceback(caplog):
    bus = Bus("counting")

    @bus.handler
    async def refuse(message: Add, context):
        context.publish(Checked(-1))

    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Add("a"))

    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "in refuse" in logging.Formatter().format(record)


@pytest.mark.parametrize(
    ("errors", "minutes", "error_type", "reason"),
    [
        ([TerminalError("declined")], [0], "TerminalError", "declined"),
        ([ExceptionGroup("inner", [TerminalError("declined")])], [0], "TerminalError", "declined"),
        ([TerminalError("declined"), TerminalError("stolen")], [0], "TerminalError", "declined"),
        ([RetryLater(timedelta(minutes=m)) for m in (5, 7)], [0, 7], "RetryLater", "0:07:00"),
        ([ValueError("odd")], [0, 1], "ValueError", "odd"),
        ([TerminalError("declined"), ValueError("odd")], [0, 1], "ExceptionGroup", "declined; odd"),
    ],
)
async def test_errors_in_a_task_group_mean_what_they_agree_on(errors, minutes, error_type, reason):
    bus, times = Bus("counting", retry=RetryPolicy(attempts=2, first_delay=timedelta(minutes=1))), []

    async def fail(error):
        raise error

    @bus.handler
    async def fan_out(message: Open, context):
        times.append(context.now.minute)
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    async with Harness(bus, raise_errors=False) as harness:
        await harness.deliver(Open("a"))
        await harness.advance(timedelta(minutes=10))

        [parked] = harness.poisoned
        assert (times, parked.error_type) == (minutes, error_type)
        assert reason in parked.reason


@pytest.mark.parametrize("added", ["DeliveryNoted", "ParkedAs"])
def test_a_message_with_the_most_headers_is_not_refused_for_what_the_bus_added(added):
    headers = {"TypeName": "Open", "MessageId": "1", "Padding": ""}
    headers["Padding"] = "x" * (limits.HEADER_BYTES - limits.header_size(headers))

    assert check_readable(Envelope(b"{}", headers | {added: "x" * 40})) == "Open"
    with pytest.raises(LimitExceededError):
        check_readable(Envelope(b"{}", headers | {"Other": "x" * 40}))
