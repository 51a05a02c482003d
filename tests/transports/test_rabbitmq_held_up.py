"""A starting broker can move delayed messages before their next queue is up, and then waits 3 minutes."""

import asyncio
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import amqp
import pytest

from servicebus.errors import QueueNotFoundError
from servicebus.messages.envelope import Envelope
from servicebus.ports.transport import BriefDelay
from servicebus.transports.rabbitmq import RabbitMqTransport, consuming, delays, keeping, probing
from tests.servers import rabbitmq_clients as clients
from tests.transports.test_rabbitmq_policies import Charge, payments
from tests.waiting import eventually

MANUAL = Path(__file__).parents[2] / "docs" / "rabbitmq.md"
HELLO = Envelope(b"{}", {"MessageId": "m-1"})
PAUSE = BriefDelay(milliseconds=250)
HELD_UP = "RabbitMQ holds up retries and delayed messages"


def pid_of(url, queue):
    name = f'rabbit_misc:r(<<"{urlsplit(url).path[1:]}">>, queue, <<"{queue}">>)'
    return f"amqqueue:get_pid(element(2, rabbit_amqqueue:lookup({name})))"


@contextmanager
def not_up_yet(server, url, queue):
    server.ctl("eval", f"ok = ra:stop_server(quorum_queues, {pid_of(url, queue)}).")
    try:
        yield
    finally:
        server.ctl("eval", f"ok = ra:restart_server(quorum_queues, {pid_of(url, queue)}).")


async def hold_up_a_rung(server, url):
    """Have the rung of 160 ms move more messages than it can keep in hand, while the next rung is down."""
    async with RabbitMqTransport(url).connect() as connection:
        await connection.declare("other")
        await connection.send("other", HELLO, delay=timedelta(milliseconds=80))
        await eventually(lambda: connection.depth("other"))
        with not_up_yet(server, url, delays.name_of(80)):
            delay = timedelta(milliseconds=240)
            await asyncio.gather(*(connection.send("other", HELLO, delay=delay) for _ in range(40)))
            await eventually(lambda: is_empty(connection, delays.name_of(160)))


async def is_empty(connection, queue):
    return not await connection.depth(queue)


def restart_rung(server, url):
    with not_up_yet(server, url, delays.name_of(160)):
        pass


@pytest.mark.slow
async def test_a_held_up_rung_stops_no_redelivered_message_and_is_reported(
    rabbitmq, amqp_url, caplog, monkeypatch
):
    monkeypatch.setattr(probing, "_PATIENCE", 1)
    monkeypatch.setattr(probing, "_SHORT_RUNGS", timedelta(milliseconds=310))
    monkeypatch.setattr(consuming, "_NOTABLY_LATE", 1)
    caplog.set_level("INFO")
    await hold_up_a_rung(rabbitmq, amqp_url)
    handled = []
    async with RabbitMqTransport(amqp_url).connect() as other:
        await other.declare("payments")
        async with payments(amqp_url, []) as sender:
            await asyncio.gather(*(sender.send(Charge(n), to="payments") for n in range(50)))
        async with clients.consuming(other, "payments", prefetch=50) as crashing:
            for _ in range(50):
                await crashing.next()

        async with payments(amqp_url, handled).consuming():
            await eventually(lambda: sorted(handled) == list(range(50)))
            await eventually(lambda: HELD_UP in caplog.text)
            assert await other.depth("other") == 1

            await asyncio.to_thread(restart_rung, rabbitmq, amqp_url)
            await eventually(lambda: "move again" in caplog.text)
        async with clients.consuming(other, "other", prefetch=50) as consumer:
            for _ in range(41):
                await consumer.next()
        assert "left the delay queues late" in caplog.text
        assert await other.depth(delays.UNDELIVERABLE) == 0


@pytest.mark.slow
async def test_the_advised_setting_ends_the_wait(rabbitmq, amqp_url):
    setting = "dead_letter_worker_publisher_confirm_timeout"
    assert f"{setting} to 10000" in delays.HELD_UP_ADVICE
    config = MANUAL.read_text().split("```erlang\n")[1].split(".\n```")[0]
    usual = rabbitmq.ctl("eval", f"element(2, application:get_env(rabbit, {setting})).").strip()
    rabbitmq.ctl("eval", f"application:set_env({config.replace('10000', '1000')}).")
    try:
        await hold_up_a_rung(rabbitmq, amqp_url)
    finally:
        rabbitmq.ctl("eval", f"application:set_env(rabbit, {setting}, {usual}).")
    async with (
        RabbitMqTransport(amqp_url).connect() as connection,
        clients.consuming(connection, "other", prefetch=50) as consumer,
    ):
        assert [(await consumer.next()).envelope for _ in range(41)] == [HELLO] * 41


async def test_a_probe_that_comes_through_is_not_reported_and_leaves_nothing(amqp_url, caplog, monkeypatch):
    monkeypatch.setattr(probing, "_PATIENCE", 0)
    monkeypatch.setattr(probing, "_SHORT_RUNGS", timedelta(milliseconds=310))
    async with RabbitMqTransport(amqp_url).connect() as connection:
        watch, send = connection._keeper._watch, connection._publisher.send

        def send_and_be_patient(queue, envelope, delay):
            if queue == delays.TURN:
                monkeypatch.setattr(probing, "_PATIENCE", 60)
            return send(queue, envelope, delay)

        monkeypatch.setattr(connection._publisher, "send", send_and_be_patient)
        await connection.declare("orders")
        await connection._check_for_worker("orders")
        await eventually(lambda: watch._task is not None and watch._task.done())
        assert watch._arrived.is_set()
    assert HELD_UP not in caplog.text
    async with RabbitMqTransport(amqp_url).connect() as connection:
        assert await connection.depth(delays.TURN) == 0


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_a_brief_delay_is_kept_by_the_consumer(amqp_url, queue_type):
    async with RabbitMqTransport(amqp_url, queue_type=queue_type).connect() as connection:
        await connection.declare("orders")
        async with clients.consuming(connection, "orders") as consumer:
            sent_at = time.monotonic()
            await connection.send("orders", HELLO, delay=PAUSE)
            delivery = await consumer.next()
            assert time.monotonic() - sent_at >= PAUSE.total_seconds()
            assert (delivery.envelope, delivery.redelivered, delivery.published) == (HELLO, False, False)
        with clients.plain_channel(amqp_url) as channel, pytest.raises(Exception, match="NOT_FOUND"):
            channel.queue_declare(delays.exit_of("orders"), passive=True)


async def test_a_brief_delay_to_a_full_queue_takes_the_ladder(amqp_url):
    with clients.plain_channel(amqp_url) as other:
        full = {"x-max-length": 1, "x-overflow": "reject-publish"}
        other.queue_declare("full", durable=True, auto_delete=False, arguments=full)
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.send("full", HELLO)
        await connection.send("full", HELLO, delay=BriefDelay(seconds=64))
        assert await connection.depth(delays.name_of(64_000)) == 1


@pytest.mark.parametrize(("left_after", "late"), [([], 0), ([4], 0), ([16], 0), ([196, 16], 180)])
def test_only_time_on_the_ladder_counts_as_late(monkeypatch, left_after, late):
    start = 1_800_000_000
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: start)
        headers = delays.headers_for("orders", (16_000,))
    times = [datetime.fromtimestamp(start + it, UTC).replace(tzinfo=None) for it in left_after]
    headers["x-death"] = [{"time": it} for it in times]
    assert delays.how_late(headers | {"x-first-death-queue": delays.name_of(16_000)}) == late
    assert delays.how_late(headers | {"x-first-death-queue": "servicebus.delay.16s"}) == 0


@pytest.mark.parametrize(("age", "left"), [(-86_400, 0.25), (0, 0.25), (3, 0.25), (60, None)])
def test_a_brief_delay_runs_from_its_arrival_unless_it_has_waited_long(monkeypatch, age, left):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1_800_000_000)
        headers = delays.due_after(delays.rungs_for(PAUSE))
        patch.setattr(time, "time", lambda: 1_800_000_000 + age)
        early = delays.how_early(headers)
    assert (early and early.left) == left


async def test_a_stop_during_a_brief_delay_is_no_interruption(amqp_url):
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO, delay=BriefDelay(milliseconds=900))
        received = []
        async with connection.consume("orders", received.append, prefetch=1) as stopping:
            await eventually(lambda: stopping._early)
            await stopping.stop()
        async with clients.consuming(connection, "orders") as consumer:
            delivery = await consumer.next()
        assert (received, delivery.envelope, delivery.redelivered) == ([], HELLO, False)


async def test_a_brief_delay_to_a_deleted_queue_says_so(amqp_url):
    with clients.plain_channel(amqp_url) as other:
        other.queue_declare("gone", durable=True, auto_delete=False)
        async with RabbitMqTransport(amqp_url).connect() as connection:
            await connection.send("gone", HELLO, delay=timedelta(hours=1))
            other.queue_delete("gone")
            with pytest.raises(QueueNotFoundError):
                await connection.send("gone", HELLO, delay=PAUSE)


async def test_a_turn_that_ends_is_taken_again_without_the_long_pause(amqp_url, monkeypatch):
    monkeypatch.setattr(keeping, "_PAUSES_IN_A_LIFETIME", 0.001)
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders")
        await connection._check_for_worker("orders")
        keeper = connection._keeper
        first = await eventually(lambda: keeper._watch._probe)
        with clients.plain_channel(amqp_url) as other:
            other.queue_delete(delays.TURN)
            await eventually(lambda: keeper._watch._probe != first)
            assert other.queue_declare(delays.TURN, passive=True).consumer_count == 1


async def test_a_stored_copy_with_a_brief_delay_opens_whole(amqp_url):
    headers = {"MessageId": "m-1", "InterruptionCount": 1}
    stored = amqp.Message(
        b"{}", application_headers=headers | {"servicebus.delay.times": "1790000000000+250"}
    )
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders")
        with clients.plain_channel(amqp_url) as other:
            other.basic_publish(stored, routing_key="orders")
        async with clients.consuming(connection, "orders") as consumer:
            envelope = (await consumer.next()).envelope
    assert (envelope.body, envelope.headers) == (b"{}", headers)
