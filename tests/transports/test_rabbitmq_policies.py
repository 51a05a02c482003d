"""Delays under policies, and workers under narrow permissions and limits."""

import asyncio
import re
import shlex
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import amqp
import msgspec
import pytest

from servicebus import Bus, Process, ProcessData
from servicebus.errors import (
    BrokerUnavailableError,
    ConfigurationError,
    MessageRefusedError,
    QueueNotFoundError,
    RetryLater,
    TerminalError,
)
from servicebus.messages.envelope import Envelope
from servicebus.operations.doctor import examine_transport
from servicebus.transports.rabbitmq import RabbitMqTransport, canary, delays
from tests.servers.rabbitmq import PASSWORD, USER
from tests.servers.rabbitmq_clients import Relay, consuming, plain_channel
from tests.waiting import eventually

HELLO = Envelope(b"{}", {"MessageId": "m-1"})
SOON = timedelta(milliseconds=50)
NOT_THE_DELAYS = r"^(?!servicebus\.delay\.)"


@dataclass
class Charge:
    number: int


@dataclass
class Charged:
    number: int


def payments(url, handled, **options):
    bus = Bus("payments", transport=url, store="memory://", **options)

    @bus.handler
    async def charge(message: Charge, context) -> None:
        handled.append(message.number)

    return bus


@asynccontextmanager
async def worker(url):
    """A connection that has done what a worker's does, and its consumer."""
    async with RabbitMqTransport(url).connect() as connection:
        await connection.declare("orders", error_queue="errors")
        await connection._check_for_worker("orders")
        async with consuming(connection, "orders", prefetch=50) as consumer:
            yield connection, consumer


async def assert_on_time(connection, consumer, seconds):
    due = {}
    for number, delay in enumerate(seconds):
        envelope = Envelope(b"%d" % number, {"MessageId": str(number)})
        due[envelope.body] = time.monotonic() + delay, envelope
        sending = connection.send("orders", envelope, delay=timedelta(seconds=delay))
        due[envelope.body] += (sending,)
    while due:
        delivery = await consumer.next()
        at, envelope, sending = due.pop(delivery.envelope.body)
        assert (delivery.envelope, delivery.redelivered) == (envelope, False)
        assert time.monotonic() >= at
        await sending
        delivery.ack()


def logged(caplog):
    return " ".join(str(value) for record in caplog.records for value in vars(record).values())


async def faults(url):
    findings = await examine_transport(RabbitMqTransport(url), "errors")
    return [f"{it.text} {it.advice}" for it in findings if it.level in ("warning", "error")]


@pytest.mark.parametrize(
    ("definition", "operator"),
    [
        ({"message-ttl": 1200, "delivery-limit": 0}, True),
        ({"dead-letter-exchange": "amq.fanout", "dead-letter-routing-key": "dead"}, False),
        ({"max-length": 3, "overflow": "drop-head"}, False),
    ],
    ids=["message-ttl", "dead-letter", "drop-head"],
)
async def test_no_delay_is_lost_or_early_under_a_policy(rabbitmq, amqp_url, definition, operator):
    rabbitmq.set_policy(amqp_url, definition, operator=operator)
    async with worker(amqp_url) as (connection, consumer):
        await assert_on_time(connection, consumer, [0.25, 4, 4, 4.1, 4.3])
        assert await connection.depth(delays.UNDELIVERABLE) == 0


async def test_delays_survive_policies_on_rabbitmq_3(rabbitmq_3):
    with rabbitmq_3.vhost() as url:
        rabbitmq_3.set_policy(url, {"message-ttl": 2500, "dead-letter-routing-key": "dead"})
        async with worker(url) as (connection, consumer):
            await assert_on_time(connection, consumer, [0.25, 4])
        with plain_channel(url) as other:  # As ServiceConnect declares it.
            other.queue_declare("errors", durable=True, auto_delete=False)


async def test_workers_keep_delayed_and_parked_messages_from_expiring_and_say_so(rabbitmq, caplog):
    async def run(queue_type):
        with rabbitmq.vhost() as plain:
            url = f"{plain}?queue_type={queue_type}&delivery_limit=lifted"
            rabbitmq.set_policy(url, {"expires": 9000})
            async with worker(url) as (connection, consumer):
                if queue_type == "classic":
                    await connection.send("errors", HELLO)
                # The broker looks for unused quorum queues every 5 s.
                on_time = asyncio.create_task(assert_on_time(connection, consumer, [1, 8, 16, 24]))
                await eventually(lambda: is_gone(connection, canary.NAME))
                if queue_type == "quorum":
                    await connection.send("errors", HELLO)
                await on_time
                assert any("`expires`" in it and "set_policy" in it for it in await faults(url))
                assert await eventually(lambda: connection.depth("errors"), within=5) == 1

    await asyncio.gather(run("classic"), run("quorum"))
    assert "`expires`" in caplog.text
    assert "Queues were deleted" not in logged(caplog)


@pytest.mark.parametrize("server", ["rabbitmq", "rabbitmq_3"])
async def test_keeping_a_delay_queue_alive_strands_no_message_that_expires_just_then(server, request):
    async def use_without_pause(keeper):
        while True:
            await keeper._io.call(lambda broker: keeper._use(broker, delays.name_of(20)))
            await asyncio.sleep(0)

    with request.getfixturevalue(server).vhost() as url:
        async with worker(url) as (connection, consumer), asyncio.TaskGroup() as tasks:
            using = tasks.create_task(use_without_pause(connection._keeper))
            for _ in range(100):
                await assert_on_time(connection, consumer, [0.02])
            using.cancel()


async def test_keeping_the_poison_queue_alive_spends_none_of_its_delivery_limit(amqp_url, caplog):
    with plain_channel(amqp_url) as other:
        limited = {"x-queue-type": "quorum", "x-delivery-limit": 0}
        other.queue_declare("errors", durable=True, auto_delete=False, arguments=limited)
        other.exchange_declare(canary.NAME, "fanout", durable=True, auto_delete=False)  # As if it expired.
    async with worker(amqp_url) as (connection, consumer):
        await connection.send("errors", HELLO)
        await assert_on_time(connection, consumer, [4])
        assert await connection.depth("errors") == 1
    assert "cannot be kept from expiring" in caplog.text


async def is_gone(connection, queue):
    try:
        await connection.depth(queue)
    except QueueNotFoundError:
        return True
    return False


async def test_a_policy_that_drops_parked_messages_is_reported_and_its_remedy_works(
    rabbitmq, amqp_url, caplog
):
    rabbitmq.set_policy(amqp_url, {"message-ttl": 300})
    async with worker(amqp_url):
        await eventually(lambda: "`message-ttl`" in caplog.text)
        [fault] = await faults(amqp_url)
    pattern, definition = shlex.split(re.search(r"'\^.*}'", fault)[0].replace("<endpoints>", "orders"))
    rabbitmq.set_policy(amqp_url, msgspec.json.decode(definition), pattern=pattern, name="ours", priority=9)
    async with worker(amqp_url) as (connection, consumer):
        await connection.send("errors", HELLO)
        await assert_on_time(connection, consumer, [0.64])
        [fault] = await faults(amqp_url)
        assert "'errors' has 1 waiting" in fault


async def test_keeping_a_rung_alive_does_not_reorder_it_and_one_worker_does_it(amqp_url):
    async with worker(amqp_url) as (connection, consumer), AsyncExitStack() as stack:
        other = await stack.enter_async_context(RabbitMqTransport(amqp_url).connect())
        await other.declare("others", error_queue="errors")
        await other._check_for_worker("others")
        for body in (b"1", b"2", b"3"):
            await connection.send("orders", Envelope(body, {}), delay=timedelta(seconds=4))
        assert [(await consumer.next()).envelope.body for _ in range(3)] == [b"1", b"2", b"3"]
        with plain_channel(amqp_url) as channel:
            assert channel.queue_declare("servicebus.delay.keeper", passive=True).consumer_count == 1


async def test_a_full_destination_holds_up_no_other(amqp_url):
    with plain_channel(amqp_url) as other:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        other.queue_declare("full", durable=True, auto_delete=False, arguments=full)
    async with worker(amqp_url) as (connection, consumer):
        await asyncio.gather(
            *[connection.send("full", HELLO, delay=timedelta(seconds=1)) for _ in range(500)]
        )
        await assert_on_time(connection, consumer, [1] * 10)


async def test_a_full_rung_is_an_outage(rabbitmq, amqp_url):
    async with worker(amqp_url) as (connection, _):
        rabbitmq.set_policy(amqp_url, {"max-length": 1}, pattern=r"\.v2\.\d+s$")

        async def refusal():
            sending = connection.send("orders", HELLO, delay=timedelta(hours=1))
            return (await asyncio.gather(sending, return_exceptions=True))[0]

        error = await eventually(refusal)
        assert isinstance(error, BrokerUnavailableError)
        assert "is full" in str(error)


async def test_doctor_finds_delays_that_do_not_come(amqp_url):
    with plain_channel(amqp_url) as other:
        other.queue_declare("errors", durable=True, auto_delete=False)
        assert await faults(amqp_url) == []
        other.queue_delete(delays.name_of(10))
        other.queue_declare(delays.name_of(10), durable=True, auto_delete=False)
    [fault] = await faults(f"{amqp_url}?confirm_timeout=1&connect_timeout=1")
    assert "had not come after 1 s" in fault


async def test_doctor_keeps_its_other_findings_when_a_rung_refuses_the_probe(amqp_url):
    with plain_channel(amqp_url) as other:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        other.queue_declare(delays.name_of(160), durable=True, auto_delete=False, arguments=full)
    found = " ".join(await faults(amqp_url))
    assert "is full" in found
    assert "'errors' does not exist" in found


async def test_a_worker_reports_undeliverable_messages_and_remakes_a_deleted_rung(amqp_url, caplog):
    async with worker(amqp_url) as (connection, _):
        await connection.declare("retired")
        await connection.send("retired", HELLO, delay=timedelta(hours=1))
        with plain_channel(amqp_url) as other:
            other.queue_delete("retired")
            other.queue_delete(delays.name_of(64_000))
        await connection.send("retired", HELLO, delay=SOON)
        await eventually(lambda: "Delayed messages found no queue" in caplog.text)
        assert delays.name_of(64_000) in logged(caplog)
        assert await connection.depth(delays.name_of(64_000)) == 0


async def test_a_message_in_the_first_ladder_still_arrives(amqp_url):
    name = "servicebus.delay.10ms"
    arguments = {
        "x-queue-type": "quorum",
        "x-message-ttl": 10,
        "x-dead-letter-exchange": "servicebus.delay.due",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
    async with worker(amqp_url) as (_, consumer):
        with plain_channel(amqp_url) as old:
            passing_on = {"alternate-exchange": "servicebus.delay.due"}
            old.exchange_declare(name, "headers", durable=True, auto_delete=False, arguments=passing_on)
            old.queue_declare(name, durable=True, auto_delete=False, arguments=arguments)
            old.queue_bind(name, name, arguments={"x-match": "all", name: "1"})
            old.basic_publish(amqp.Message(b"old", application_headers={name: "1"}), name, "orders")
        assert (await consumer.next()).envelope == Envelope(b"old", {}, None, None)


@pytest.mark.parametrize(
    ("made_before", "rights", "remedy"),
    [
        (False, {"configure": NOT_THE_DELAYS}, r"Add \^servicebus"),
        (True, {"read": NOT_THE_DELAYS}, r"Add \^servicebus"),
        (True, {"write": NOT_THE_DELAYS}, r"Add \^servicebus"),
        (True, {"write": r"^(?!amq\.default)"}, r"Add \^amq"),
        (True, {"read": r"^(?!payments\.Suspects)"}, "Suspects.*permissions"),
    ],
)
async def test_a_worker_without_a_permission_is_refused(rabbitmq, amqp_url, made_before, rights, remedy):
    if made_before:
        async with payments(amqp_url, []).consuming():
            pass
    rabbitmq.permit(amqp_url, **rights)
    with pytest.raises(ConfigurationError, match=remedy):
        async with payments(amqp_url, []).consuming():
            pass


async def test_a_worker_that_may_make_nothing_runs_on_what_was_made_for_it(rabbitmq, amqp_url):
    async with worker(amqp_url):
        rabbitmq.permit(amqp_url, configure="^$")
    async with worker(amqp_url) as (connection, consumer):
        await assert_on_time(connection, consumer, [0.05])
        assert await faults(amqp_url) == []


async def test_a_worker_needs_no_write_on_an_audit_queue_that_is_named_after_it(rabbitmq, amqp_url):
    rabbitmq.permit(amqp_url, write=r"^(?!payments\.audit$)")
    handled = []
    bus = payments(amqp_url, handled, audit_queue="payments.audit")
    async with bus.consuming(), bus.transport.connect() as other:
        await bus.send(Charge(1))
        await eventually(lambda: other.depth("payments.audit"))
    assert handled == [1]


@pytest.mark.parametrize("length", [200, 255])
async def test_a_queue_with_a_long_name_gets_its_delayed_messages(amqp_url, length):
    queue = "q" * length
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare(queue)
        await connection.send(queue, HELLO, delay=SOON)
        async with consuming(connection, queue) as consumer:
            assert (await consumer.next()).envelope == HELLO


async def test_a_worker_without_room_for_the_delays_is_refused(rabbitmq, amqp_url):
    rabbitmq.limit_queues(amqp_url, 8)
    with pytest.raises(ConfigurationError, match="Raise its max-queues"):
        async with payments(amqp_url, []).consuming():
            pass
    assert any("Raise its max-queues" in it for it in await faults(amqp_url))


@pytest.mark.parametrize("forbidden_by", ["permissions", "max-queues"])
async def test_delays_that_become_forbidden_are_an_outage(rabbitmq, amqp_url, forbidden_by):
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders")
        if forbidden_by == "permissions":
            rabbitmq.permit(amqp_url, configure=NOT_THE_DELAYS, write=NOT_THE_DELAYS)
        else:
            rabbitmq.limit_queues(amqp_url, 1)
        with pytest.raises(BrokerUnavailableError, match=forbidden_by):
            await connection.send("orders", HELLO, delay=SOON)
        await connection.send("orders", HELLO)


async def test_forbidden_delays_are_reported_and_park_no_retry(rabbitmq, amqp_url, caplog):
    bus, runs = Bus("payments", transport=amqp_url, store="memory://"), []

    @bus.handler
    async def charge(message: Charge, context) -> None:
        runs.append(message.number)
        if len(runs) == 1:
            raise RetryLater(SOON)

    async with bus.consuming(), RabbitMqTransport(amqp_url).connect() as other:
        rabbitmq.permit(amqp_url, write=NOT_THE_DELAYS)
        await bus.send(Charge(1), to="payments")
        await eventually(lambda: "cannot use RabbitMQ's delay queues" in logged(caplog))
        rabbitmq.permit(amqp_url)
        await eventually(lambda: runs == [1, 1])
        assert await other.depth("errors") == 0


async def test_forbidden_sends_are_reported_and_park_no_redelivered_message(rabbitmq, amqp_url, caplog):
    handled = []
    with Relay(amqp_url) as relay:
        bus = payments(relay.url, handled)
        async with bus.consuming(), RabbitMqTransport(amqp_url).connect() as other:
            relay.silence()
            async with payments(amqp_url, []) as sender:
                await asyncio.gather(*(sender.send(Charge(n), to="payments") for n in range(50)))
            rabbitmq.permit(amqp_url, write=r"^(?!amq\.default$)")
            relay.cut()
            await eventually(lambda: "does not allow sending to queues" in logged(caplog))
            rabbitmq.permit(amqp_url)
            await eventually(lambda: len(handled) >= 50)
            assert (sorted(handled), await other.depth("errors")) == (list(range(50)), 0)


async def test_a_login_that_is_refused_later_is_an_outage(rabbitmq, amqp_url):
    def set_password(password):
        rabbitmq.api("PUT", "users/rotated", {"password": password, "tags": ""})

    url = amqp_url.replace(USER, "rotated", 1)
    set_password(PASSWORD)
    rabbitmq.permit(url)
    with Relay(url) as relay:
        async with worker(relay.url) as (connection, consumer):
            set_password("another")
            relay.cut()
            await eventually(lambda: not consumer.active)
            with pytest.raises(BrokerUnavailableError, match="refused the login of user 'rotated'"):
                await connection.depth("orders")
            set_password(PASSWORD)
            await eventually(lambda: consumer.active)
            await connection.send("orders", HELLO)
            assert (await consumer.next()).envelope == HELLO


async def test_classic_means_classic_whatever_the_virtual_hosts_default(rabbitmq, amqp_url):
    rabbitmq.api("PUT", f"vhosts/{amqp_url.rpartition('/')[2]}", {"default_queue_type": "quorum"})
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders", error_queue="errors")
        await connection.send("errors", HELLO)
        async with connection.browse("errors") as waiting:
            assert [it.envelope async for it in waiting] == [HELLO]


async def test_a_publish_that_one_subscriber_refuses_is_not_worth_retrying(amqp_url):
    with plain_channel(amqp_url) as other:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        other.queue_declare("full", durable=True, auto_delete=False, arguments=full)
    async with RabbitMqTransport(amqp_url).connect() as connection:
        for queue in ("full", "healthy"):
            await connection.declare(queue, subscriptions=["Placed"])
        with pytest.raises(MessageRefusedError, match="a retry reaches them all again") as raised:
            await connection.publish("Placed", HELLO)
        assert isinstance(raised.value, TerminalError)
        assert await connection.depth("healthy") == 1


@pytest.mark.parametrize("published_by", ["handler", "saga"])
async def test_a_full_subscriber_costs_a_healthy_one_no_duplicate(amqp_url, published_by):
    heard = []
    publisher = Bus("payments", transport=amqp_url, store="memory://")
    healthy = Bus("healthy", transport=amqp_url, store="memory://")

    @healthy.handler
    async def hear(message: Charged, context) -> None:
        heard.append(message.number)

    if published_by == "saga":
        payment = Process("Payment", ProcessData, correlate_by="number")

        @payment.starts_with
        async def start(message: Charge, data: ProcessData, context) -> None:
            context.publish(Charged(message.number))

        publisher.include(payment)
    else:

        @publisher.handler
        async def charge(message: Charge, context) -> None:
            context.publish(Charged(message.number))

    with plain_channel(amqp_url) as other:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        other.queue_declare("full", durable=True, auto_delete=False, arguments=full)
    async with publisher.consuming(), healthy.consuming(), publisher.transport.connect() as connection:
        await connection.declare("full", subscriptions=healthy._registry.subscriptions())
        await publisher.send(Charge(1))
        await eventually(lambda: connection.depth("errors"))
        await healthy.send(Charged(2))  # It is behind any copy of the event.
        await eventually(lambda: 2 in heard)
        assert (heard, await connection.depth("errors")) == ([1, 2], 1)
