"""The Redis transport, with servers, networks and workers that fail."""

import asyncio
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest

from servicebus import BrokerUnavailableError, Bus, ConsumeContext, MessageRefusedError, RetryPolicy
from servicebus.messages.envelope import Envelope
from servicebus.testing.transport_contract.support import (
    consuming,
    depth_becomes,
    drain,
    fill,
    numbered,
    numbers,
)
from servicebus.transports import RedisTransport
from servicebus.transports.redis.queues import Queues, pack
from tests.servers.rabbitmq_clients import Relay
from tests.waiting import eventually

# Prints each body and holds the message. After a line of input it acknowledges them all, and leaves.
WORKER = """
import asyncio, sys
from servicebus.transports import RedisTransport

deliveries = []

def receive(delivery):
    print(delivery.envelope.body.decode(), flush=True)
    deliveries.append(delivery)

async def main():
    transport = RedisTransport(sys.argv[1], lease=1)
    async with transport.connect() as connection, connection.consume("q", receive, prefetch=3):
        await asyncio.to_thread(sys.stdin.readline)
        for delivery in deliveries:
            delivery.ack()

asyncio.run(main())
"""


@pytest.fixture
def transport(redis_url):
    return RedisTransport(redis_url, lease=1)


@pytest.fixture
async def connection(transport):
    async with transport.connect() as connection:
        await connection.declare("q", subscriptions=["Event"])
        yield connection


@pytest.fixture
async def holder_of_three(connection, redis_url):
    await fill(connection, "q", 3)
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, redis_url, **pipes)
    try:
        assert [int(await worker.stdout.readline()) for _ in range(3)] == [0, 1, 2]
        yield worker
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.communicate()


async def pass_a_lease_and_its_last_chance(connection):
    await connection.declare("clock")
    await connection.send("clock", numbered(0), delay=timedelta(seconds=2))
    await depth_becomes(connection, "clock", 1)


def leftovers(server):
    """Keys that say something of a message."""
    lasting = {b"format", b"queues", b"last-id", b"subscribers", b"subscriptions"}
    return [key for key in server.client.keys() if key.split(b":")[1] not in lasting]  # noqa: SIM118


async def test_all_that_was_confirmed_survives_kill_9_of_the_server(connection, redis_server):
    confirmed = []

    async def keep_sending(first):
        with suppress(BrokerUnavailableError):
            for number in range(first, 100_000, 20):
                await connection.send("q", numbered(number))
                confirmed.append(number)

    sent_at = time.monotonic()
    await connection.send("q", numbered(-2), delay=timedelta(seconds=1))
    senders = asyncio.gather(*map(keep_sending, range(20)))
    await eventually(lambda: len(confirmed) > 300)
    redis_server.kill()
    await senders
    redis_server.start()

    await connection.publish("Event", numbered(-3))
    expected = {*confirmed, -2, -3}
    async with consuming(connection, "q", prefetch=100) as inbox:
        while expected:
            [number] = numbers(await inbox.take(1, ack=True))
            assert number != -2 or time.monotonic() - sent_at >= 1
            expected.discard(number)


async def test_another_consumer_takes_over_from_a_killed_one(connection, holder_of_three, redis_server):
    async with consuming(connection, "q") as inbox:
        holder_of_three.kill()
        taken = await inbox.take(3, ack=True)
    assert [(int(it.envelope.body), it.redelivered) for it in taken] == [(0, True), (1, True), (2, True)]
    assert leftovers(redis_server) == []


async def test_a_killed_consumers_messages_are_counted_with_no_other_about(connection, holder_of_three):
    holder_of_three.kill()
    await depth_becomes(connection, "q", 3)


async def test_a_frozen_workers_late_acks_remove_nothing(connection, holder_of_three):
    async with consuming(connection, "q") as inbox:
        os.kill(holder_of_three.pid, signal.SIGSTOP)
        await inbox.take(3)
        holder_of_three.stdin.write(b"\n")
        os.kill(holder_of_three.pid, signal.SIGCONT)
        assert await holder_of_three.wait() == 0
    assert numbers(await drain(connection, "q")) == [0, 1, 2]


async def test_a_handler_that_blocks_the_event_loop_keeps_its_message(connection, transport):
    async def compete():
        async with transport.connect() as other, consuming(other, "q") as inbox:
            await pass_a_lease_and_its_last_chance(other)
            return inbox.unread.qsize()

    await fill(connection, "q", 1)
    async with consuming(connection, "q", prefetch=1) as inbox:
        [delivery] = await inbox.take(1)
        with ThreadPoolExecutor() as threads:
            assert threads.submit(asyncio.run, compete()).result() == 0
        assert delivery.held


async def test_workers_keep_their_messages_through_a_long_outage(connection, redis_server):
    await fill(connection, "q", 2)
    async with (
        RedisTransport(redis_server.url, lease=3).connect() as workers,
        consuming(workers, "q", prefetch=1) as first,
        consuming(workers, "q", prefetch=1) as second,
    ):
        deliveries = await first.take(1) + await second.take(1)
        redis_server.kill()
        killed_at = time.monotonic()
        await eventually(lambda: time.monotonic() - killed_at > 3)
        assert not first.consumer.active
        with pytest.raises(BrokerUnavailableError, match="cannot be reached"):
            await connection.send("q", numbered(9))
        await asyncio.to_thread(redis_server.start)
        await eventually(lambda: first.consumer.active and second.consumer.active)
        assert [delivery.held for delivery in deliveries] == [True, True]
        for delivery in deliveries:
            delivery.ack()
    assert leftovers(redis_server) == []


@pytest.mark.parametrize("lost", ["request", "answer"])
async def test_losing_every_other_turn_loses_and_repeats_nothing(connection, redis_server, monkeypatch, lost):
    take_turn, failing = Queues.take_turn, set()

    def unreliably(queues, turn):
        # The first time that these are acknowledged, which is also when their successors are claimed.
        if tuple(turn.acks) in failing:
            return take_turn(queues, turn)
        failing.add(tuple(turn.acks))
        if lost == "answer":
            take_turn(queues, turn)
        raise ConnectionResetError

    await fill(connection, "q", 6)
    monkeypatch.setattr(Queues, "take_turn", unreliably)
    async with consuming(connection, "q", prefetch=3) as inbox:
        taken = await inbox.take(6, ack=True)
        await eventually(lambda: not leftovers(redis_server))
    assert [(int(it.envelope.body), it.redelivered) for it in taken] == [(n, False) for n in range(6)]
    assert inbox.unread.empty()


async def test_sends_on_a_silent_network_fail_together_and_then_recover(redis_url):
    with Relay(redis_url) as relay:
        async with RedisTransport(relay.url, confirm_timeout=0.5).connect() as connection:
            await connection.declare("q")
            relay.silence()
            # More than one batch. Had the second been sent, it would have overtaken the first.
            sends = [connection.send("q", numbered(number)) for number in range(1500)]
            failures = await asyncio.gather(*sends, return_exceptions=True)
            assert set(map(type, failures)) == {BrokerUnavailableError}
            assert await drain(connection, "q") == []


async def test_a_worker_restores_what_a_server_forgot_and_an_old_ack_hits_nothing(connection, redis_server):
    await fill(connection, "q", 1)
    async with consuming(connection, "q") as inbox:
        [old] = await inbox.take(1)
        redis_server.client.flushall()
        redis_server.client.script_flush()
        await eventually(lambda: redis_server.client.exists("servicebus:subscribers:Event"))
        await connection.publish("Event", numbered(1))
        await inbox.take(1)
        assert not old.held
        old.ack()
    assert numbers(await drain(connection, "q")) == [1]


async def test_a_full_server_refuses_sends_and_can_still_be_emptied(connection, redis_server):
    await fill(connection, "q", 3)
    redis_server.client.config_set("maxmemory", 1)
    with pytest.raises(BrokerUnavailableError, match="maxmemory"):
        await connection.send("q", numbered(9))
    async with consuming(connection, "q") as inbox:
        assert numbers(await inbox.take(3, ack=True)) == [0, 1, 2]
    assert leftovers(redis_server) == []


async def test_an_idle_consumer_writes_nothing_and_is_woken_without_polling(redis_server, monkeypatch):
    monkeypatch.setattr("servicebus.transports.redis.consumer._LONGEST_PAUSE", 3600)
    async with RedisTransport(redis_server.url, lease=3600).connect() as connection:
        await connection.declare("q")
        written = redis_server.client.info()["aof_current_size"]
        async with consuming(connection, "q") as inbox:
            await eventually(redis_server.client.pubsub_channels)
            assert redis_server.client.info()["aof_current_size"] == written
            for number, delay in enumerate([None, timedelta(milliseconds=50), None]):
                await connection.send("q", numbered(number), delay=delay)
                assert numbers(await inbox.take(1, ack=True)) == [number]


async def test_a_temporary_queue_outlasts_its_life_while_it_is_consumed(connection, monkeypatch):
    monkeypatch.setattr("servicebus.transports.redis.queues.LIFE_MILLISECONDS", 1500)
    async with connection.temporary_queue("replies"), consuming(connection, "replies") as inbox:
        await pass_a_lease_and_its_last_chance(connection)
        await connection.send("replies", numbered(1))
        assert numbers(await inbox.take(1)) == [1]


async def test_bad_sends_fail_alone_and_large_ones_arrive(connection):
    large = [Envelope(bytes([number]) * 4 * 2**20, {}) for number in range(5)]
    verdicts = await asyncio.gather(
        *(connection.send("q", envelope) for envelope in large),
        connection.send("q", Envelope(b"", {"Bad": object()})),
        connection.send("\ud800", numbered(1)),
        return_exceptions=True,
    )
    assert [isinstance(verdict, MessageRefusedError) for verdict in verdicts] == [False] * 5 + [True] * 2
    async with consuming(connection, "q") as inbox:
        assert [delivery.envelope for delivery in await inbox.take(5)] == large


@dataclass
class Charge:
    amount: int


async def test_failing_and_damaged_messages_end_in_the_poison_queue(redis_server):
    retry = RetryPolicy(attempts=3, first_delay=timedelta(milliseconds=10))
    bus, attempts = Bus("payments", transport=redis_server.url, retry=retry), []

    @bus.handler
    async def charge(message: Charge, context: ConsumeContext):
        attempts.append((message.amount, context.attempt))
        raise ValueError("declined")

    async with bus, bus.transport.connect() as connection:
        await bus.send(Charge(1))
        [damaged] = redis_server.client.hkeys("servicebus:messages:payments")
        redis_server.client.hset("servicebus:messages:payments", damaged, b"\xc1 damaged")
        await bus.send(Charge(2))
        async with bus.consuming():
            await depth_becomes(connection, "errors", 2)
        async with connection.browse("errors") as waiting:
            first, second = [delivery.envelope async for delivery in waiting]
        assert await connection.depth("payments") == 0
    assert attempts == [(2, 1), (2, 2), (2, 3)]
    assert first.body == b"\xc1 damaged"
    assert "its entry in Redis is damaged" in str(first.headers)
    assert (second.body, second.text("ExceptionType")) == (b'{"Amount":2}', "ValueError")


@pytest.mark.parametrize(
    ("trouble", "mending", "cause"),
    [
        (["ACL SETUSER shop resetpass >new", "CLIENT KILL USER shop"], "ACL SETUSER shop >old", "the login"),
        (["ACL SETUSER shop -evalsha"], "ACL SETUSER shop +@all", "refused a command"),
        (["ACL SETUSER shop -@write"], "ACL SETUSER shop +@all", "refused a command"),
        (["REPLICAOF 127.0.0.1 {primary}"], "REPLICAOF NO ONE", "is a replica"),
        (["CONFIG SET min-replicas-to-write 1"], "CONFIG SET min-replicas-to-write 0", "good replicas"),
    ],
)
async def test_a_refusal_in_mid_run_is_an_outage(redis_server, start_redis, caplog, trouble, mending, cause):
    # It wants a password, so a replica of it never gets to replace its own data.
    primary = start_redis({"requirepass": "unknown"})
    redis_server.client.execute_command("ACL SETUSER shop on >old ~* &* +@all")
    url = redis_server.url.replace("//", "//shop:old@")
    bus = Bus("payments", transport=url, retry=RetryPolicy(attempts=1))
    seen, troubled = [], asyncio.Event()

    @bus.handler
    async def charge(message: Charge, context: ConsumeContext):
        seen.append((message.amount, context.attempt))
        if message.amount == 1:
            await troubled.wait()
            context.send(Charge(2))

    async with bus.consuming():
        await bus.send(Charge(1))
        await eventually(lambda: seen and bus.ready)
        for command in trouble:
            redis_server.client.execute_command(command.format(primary=primary.port))
        troubled.set()
        with pytest.raises(BrokerUnavailableError, match=f"127.0.0.1:{redis_server.port}.*{cause}"):
            await bus.send(Charge(3))
        await eventually(lambda: {"Waiting for Redis", "Waiting for a server"} <= set(caplog.messages))
        assert not bus.ready
        redis_server.client.execute_command(mending)
        await eventually(lambda: len(seen) == 2 and bus.ready)
    assert seen == [(1, 1), (2, 1)]
    assert leftovers(redis_server) == []


async def test_a_consumer_that_loses_its_channel_says_so_once_and_goes_on(connection, redis_server, caplog):
    async with consuming(connection, "q") as inbox:
        await eventually(redis_server.client.pubsub_channels)
        redis_server.client.execute_command("ACL SETUSER default resetchannels")
        await eventually(lambda: any("refused" in getattr(it, "error", "") for it in caplog.records))
        caplog.clear()
        for number in range(3):
            await connection.send("q", numbered(number))
            assert numbers(await inbox.take(1, ack=True)) == [number]
        assert (inbox.consumer.active, caplog.messages) == (False, [])
        redis_server.client.execute_command("ACL SETUSER default allchannels")
        await eventually(lambda: inbox.consumer.active)


async def test_a_message_over_the_servers_limit_is_refused_alone(connection, redis_server):
    limit = 1024 * 1024
    redis_server.client.config_set("proto-max-bulk-len", limit)
    redis_server.client.execute_command("ACL SETUSER default -@dangerous")
    overhead = len(pack(Envelope(bytes(limit), {}), published=False)) - limit
    fits, too_large = (Envelope(bytes(size - overhead), {}) for size in (limit, limit + 1))

    sends = [connection.send("q", it) for it in (numbered(0), too_large, fits)]
    before, refused, after = await asyncio.gather(*sends, return_exceptions=True)

    assert (before, type(refused), after) == (None, MessageRefusedError, None)
    assert "proto-max-bulk-len" in str(refused)
    assert await connection.depth("q") == 2


@pytest.mark.parametrize("key", ["messages:bad", "ready:bad", "subscribers:Other"])
async def test_a_message_for_a_key_of_the_wrong_type_is_refused_alone(connection, redis_server, key):
    for queue in ("q", "bad"):
        await connection.declare(queue, subscriptions=["Other"])
    redis_server.client.set(f"servicebus:{key}", "another program's")

    before, refused, after = await asyncio.gather(
        connection.send("q", numbered(0)),
        connection.publish("Other", numbered(1)),
        connection.send("q", numbered(2)),
        return_exceptions=True,
    )

    assert (before, type(refused), after) == (None, MessageRefusedError, None)
    assert f"servicebus:{key}" in str(refused)
    assert await connection.depth("q") == 2


async def test_a_user_with_only_its_queues_bells_works_through_a_lost_connection(redis_server):
    channels = "&servicebus:bell:payments &servicebus:bell:payments.Suspects"
    redis_server.client.execute_command(f"ACL SETUSER shop on >old ~* {channels} +@all")
    bus, seen = Bus("payments", transport=redis_server.url.replace("//", "//shop:old@")), []

    @bus.handler
    async def charge(message: Charge, context: ConsumeContext):
        seen.append(message.amount)

    async with bus.consuming():
        await eventually(redis_server.client.pubsub_channels)
        redis_server.client.execute_command("CLIENT KILL TYPE pubsub")
        await bus.send(Charge(1))
        await eventually(lambda: seen == [1] and redis_server.client.pubsub_channels() and bus.ready)


async def test_every_consumer_comes_back_after_each_kill(start_redis):
    """If two threads reconnected one subscription, they would wait out this long timeout."""
    server, queues, heard = start_redis(), [f"q{number}" for number in range(8)], set()

    def hear(delivery):
        heard.add(delivery.envelope.body)
        delivery.ack()

    async def keep_sending(connection, queue):
        while True:
            with suppress(BrokerUnavailableError):
                await connection.send(queue, Envelope(f"{queue} {kills}".encode(), {}))

    async with AsyncExitStack() as stack:
        relay, kills = stack.enter_context(Relay(server.url)), 0
        for queue in queues:
            transport = RedisTransport(relay.url, confirm_timeout=100)
            connection = await stack.enter_async_context(transport.connect())
            await connection.declare(queue)
            await stack.enter_async_context(connection.consume(queue, hear, prefetch=100))
            stack.callback(asyncio.create_task(keep_sending(connection, queue)).cancel)
        while kills < 15:
            await asyncio.to_thread(server.kill)
            await asyncio.to_thread(server.start)
            kills += 1
            await eventually(lambda now=kills: all(f"{queue} {now}".encode() in heard for queue in queues))
