"""Lost connections, restarts, alarms, forks and refusals."""

import asyncio
import gc
import os
import socket
import threading
import time
from datetime import timedelta

import pytest
import trustme

from servicebus.errors import BrokerUnavailableError, ConfigurationError, MessageRefusedError, UsageError
from servicebus.messages.envelope import Envelope
from servicebus.transports.rabbitmq import RabbitMqTransport
from tests.servers.programs import free_port
from tests.servers.rabbitmq import PASSWORD, USER, rabbitmq_or_skip
from tests.servers.rabbitmq_clients import Relay, consuming, plain_channel
from tests.waiting import eventually

HELLO = Envelope(b"{}", {"MessageId": "m-1"})
OTHER = Envelope(b"[]", {"MessageId": "m-2"})


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder


@pytest.fixture(scope="module")
def own(authority):
    """A broker that these tests may disturb. It takes back a delivery that is held for a second."""
    config = {"consumer_timeout": 1000}
    with rabbitmq_or_skip(config, tls=(authority / "cert.pem", authority / "key.pem")) as server:
        server.ctl("eval", "application:set_env(rabbit, channel_tick_interval, 100).")
        server.ctl("eval", "application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, 1000).")
        yield server


@pytest.fixture
def own_url(own):
    with own.vhost() as url:
        yield url


@pytest.fixture
def relay(amqp_url):
    with Relay(amqp_url) as relay:
        yield relay


async def refusal(url, error, **options):
    with pytest.raises(error) as raised:
        async with RabbitMqTransport(url, **options).connect():
            pass
    assert PASSWORD not in str(raised.value)
    return str(raised.value)


async def test_a_wrong_password_or_virtual_host_is_a_configuration_error(rabbitmq):
    wrong = rabbitmq.url.replace(PASSWORD, f"{PASSWORD}-not")
    assert f"refused the login of user '{USER}'" in await refusal(wrong, ConfigurationError)
    assert "virtual host 'limit'" in await refusal(rabbitmq.url_of("limit"), ConfigurationError)


async def test_a_dead_or_mute_port_is_reported_and_leaves_no_thread():
    port = free_port()
    assert f"127.0.0.1:{port}" in await refusal(
        f"amqp://u:{PASSWORD}@127.0.0.1:{port}", BrokerUnavailableError
    )
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"amqp://127.0.0.1:{mute.getsockname()[1]}"
        assert "timed out" in await refusal(url, BrokerUnavailableError, connect_timeout=0.1)
    await eventually(lambda: not any("servicebus-rabbitmq" in t.name for t in threading.enumerate()))


async def test_a_sender_opens_one_connection(relay):
    async with RabbitMqTransport(relay.url).connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO)
    assert relay.connections == 1
    with pytest.raises(UsageError, match="closed"):
        await connection.send("orders", HELLO)


async def test_failover_skips_a_dead_address_and_leaves_one_that_dies(amqp_url):
    with Relay(amqp_url) as last:
        first = Relay(amqp_url).__enter__()
        url = f"amqp://127.0.0.1:{free_port()};{first.url};{last.url}"
        async with RabbitMqTransport(url).connect() as connection:
            await connection.declare("orders")
            async with consuming(connection, "orders") as consumer:
                assert (first.connections, last.connections) == (2, 0)
                first.__exit__()
                await eventually(lambda: last.connections and consumer.active)
                await connection.send("orders", HELLO)
                assert (await consumer.next()).envelope == HELLO


async def test_an_ack_from_before_a_reconnect_removes_nothing(relay):
    async with RabbitMqTransport(relay.url).connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO)
        async with consuming(connection, "orders") as consumer:
            stale = await consumer.next()
            relay.cut()
            fresh = await consumer.next()
            assert (stale.held, fresh.held, fresh.redelivered) == (False, True, True)
            stale.ack()
        await eventually(lambda: connection.depth("orders"))


async def test_heartbeats_go_on_while_the_event_loop_is_stuck(relay):
    async with RabbitMqTransport(relay.url, heartbeat=1, confirm_timeout=2).connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO)
        async with consuming(connection, "orders") as consumer:
            delivery = await consumer.next()
            sending = connection.send("orders", OTHER)
            time.sleep(4)  # a handler that blocks for longer than the broker would wait
            await sending
            assert (await consumer.next()).envelope == OTHER
            assert delivery.held
    assert relay.connections == 2


async def test_a_delay_in_a_brand_new_queue_is_not_confirmed_by_a_broker_that_then_vanishes(relay):
    async with RabbitMqTransport(relay.url).connect() as connection:
        await connection.declare("orders")
        async with consuming(connection, "orders") as consumer:
            sending = connection.send("orders", HELLO, delay=timedelta(milliseconds=10))
            await consumer.next()
            relay.cut()
            assert await fails(sending)


async def test_a_silent_network_fails_the_send_and_is_replaced(relay):
    async with RabbitMqTransport(relay.url, heartbeat=1, confirm_timeout=1).connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO)
        async with consuming(connection, "orders") as consumer:
            await consumer.next()
            relay.silence()
            with pytest.raises(BrokerUnavailableError, match="did not confirm"):
                await connection.send("orders", OTHER)
            assert (await consumer.next()).redelivered


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_a_deleted_queue_comes_back_with_its_bindings(amqp_url, queue_type):
    async with RabbitMqTransport(amqp_url, queue_type=queue_type).connect() as connection:
        await connection.declare("orders", subscriptions=["Shop.Placed"])
        await connection.send("orders", HELLO, delay=timedelta(milliseconds=10))
        async with consuming(connection, "orders") as consumer:
            old = await consumer.next()
            with plain_channel(amqp_url) as other:
                other.queue_delete("orders")
            await eventually(lambda: not old.held and consumer.active)
            await connection.publish("Shop.Placed", OTHER)
            assert (await consumer.next()).envelope == OTHER
            await connection.send("orders", HELLO, delay=timedelta(milliseconds=10))
            assert (await consumer.next()).envelope == HELLO


async def test_a_deleted_poison_queue_comes_back_for_the_next_message(amqp_url):
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders", error_queue="errors")
        with plain_channel(amqp_url) as other:
            other.queue_delete("errors")
        await connection.send("errors", HELLO)
        assert await connection.depth("errors") == 1


async def test_confirms_still_work_after_a_channel_error(amqp_url):
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders", subscriptions=["Shop.Placed"])
        await connection.publish("Shop.Placed", HELLO)
        with plain_channel(amqp_url) as other:
            other.exchange_delete("ShopPlaced")
        with pytest.raises(BrokerUnavailableError, match="no exchange"):
            await connection.publish("Shop.Placed", HELLO)
        await connection.publish("Shop.Placed", HELLO)
        assert await connection.depth("orders") == 2


async def test_a_user_with_few_permissions_can_work_and_a_forbidden_publish_fails_alone(rabbitmq, amqp_url):
    async with RabbitMqTransport(amqp_url).connect() as administrator:
        await administrator.declare("orders", subscriptions=["Allowed", "Forbidden"], error_queue="errors")
    rights = {"configure": "^$", "write": "^(amq.default|orders|Allowed)$", "read": ".*"}
    rabbitmq.api("PUT", f"permissions/{amqp_url.rpartition('/')[2]}/{USER}", rights)
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders", subscriptions=["Allowed"], error_queue="errors")
        sends = [connection.publish(name, HELLO) for name in ["Allowed"] * 5 + ["Forbidden", "Allowed"]]
        verdicts = await asyncio.gather(*sends, return_exceptions=True)
        assert [type(v) for v in verdicts] == [type(None)] * 5 + [MessageRefusedError, type(None)]


async def test_a_virtual_host_that_goes_is_an_outage_and_intake_resumes_when_it_is_back(rabbitmq, amqp_url):
    name = amqp_url.rpartition("/")[2]
    async with RabbitMqTransport(amqp_url).connect() as connection:
        await connection.declare("orders")
        async with consuming(connection, "orders") as consumer:
            rabbitmq.api("DELETE", f"vhosts/{name}")
            try:
                await eventually(lambda: not consumer.active)
                with pytest.raises(BrokerUnavailableError, match=f"refused virtual host '{name}'"):
                    await connection.depth("orders")
            finally:
                rabbitmq.api("PUT", f"vhosts/{name}", {})
                rabbitmq.permit(amqp_url)
            await eventually(lambda: consumer.active)
            await connection.send("orders", HELLO)
            assert (await consumer.next()).envelope == HELLO


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_uses_its_own_connection_and_leaves_the_parents_alone(relay):
    transport = RabbitMqTransport(relay.url)
    entered = transport.connect()
    connection = await entered.__aenter__()
    await connection.declare("orders")
    await connection.send("orders", HELLO)

    async def child(delivery):
        delivery.ack()
        await entered.__aexit__(None, None, None)
        with pytest.raises(UsageError, match="fork"):
            connection.send("orders", HELLO).result()
        async with transport.connect() as its_own:
            await its_own.send("orders", OTHER)

    async with consuming(connection, "orders") as consumer:
        delivery = await consumer.next()
        if (pid := os.fork()) == 0:
            status = 1
            try:
                asyncio.run(child(delivery))
                gc.collect()
                status = 0
            finally:
                os._exit(status)
        assert (await asyncio.to_thread(os.waitpid, pid, 0))[1] == 0
        assert (await consumer.next()).envelope == OTHER
        await connection.send("orders", HELLO)
        assert delivery.held
    assert await connection.depth("orders") == 3
    await entered.__aexit__(None, None, None)
    assert relay.connections == 3


@pytest.mark.slow
async def test_tls_checks_the_authority_and_the_host_name(own, authority):
    ca_file = authority / "ca.pem"
    named, unnamed = (f"amqps://{USER}:{PASSWORD}@{h}:{own.tls_port}" for h in ("localhost", "127.0.0.1"))
    assert "not trusted" in await refusal(named, ConfigurationError)
    assert "mismatch" in await refusal(unnamed, ConfigurationError, ca_file=ca_file)
    assert "cannot be loaded" in await refusal(named, ConfigurationError, ca_file=authority / "absent.pem")
    async with RabbitMqTransport(unnamed, ca_file=ca_file, server_name="localhost").connect():
        pass
    bodies = [b"x" * size for size in (3_000_000, *range(200))]
    async with RabbitMqTransport(f"{named}?ca_file={ca_file}").connect() as connection:
        await connection.declare("secure")
        await asyncio.gather(*[connection.send("secure", Envelope(body, {})) for body in bodies])
        async with consuming(connection, "secure", prefetch=500) as consumer:
            assert [(await consumer.next()).envelope.body for _ in bodies] == bodies


@pytest.mark.slow
async def test_a_delay_outlasts_the_consumer_timeout_and_an_overdue_delivery_comes_again(own_url):
    async with RabbitMqTransport(own_url).connect() as connection:
        await connection.declare("orders")
        async with consuming(connection, "orders") as consumer:
            await connection.send("orders", HELLO, delay=timedelta(seconds=2))
            first = await consumer.next()
            assert not first.redelivered
            second = await consumer.next()
            assert (first.held, second.redelivered) == (False, True)
            second.ack()
        assert await connection.depth("orders") == 0


@pytest.mark.slow
async def test_an_alarm_fails_sends_in_time_and_does_not_stop_acks(own, own_url):
    async with RabbitMqTransport(own_url, confirm_timeout=1).connect() as connection:
        await connection.declare("orders")
        await asyncio.gather(connection.send("orders", HELLO), connection.send("orders", OTHER))
        own.ctl("set_vm_memory_high_watermark", "0")
        try:
            large = Envelope(bytes(60_000), {})
            await eventually(lambda: fails(connection.send("orders", large)))
            with pytest.raises(BrokerUnavailableError, match="alarm"):
                await connection.send("orders", HELLO)
            async with consuming(connection, "orders", prefetch=1) as consumer:
                (await consumer.next()).ack()
                assert (await consumer.next()).envelope == OTHER
        finally:
            own.ctl("set_vm_memory_high_watermark", "0.6")
        await eventually(lambda: succeeds(connection.send("orders", HELLO)))


@pytest.mark.slow
async def test_delayed_messages_wait_for_room_in_a_full_destination(own, own_url):
    own.set_policy(own_url, {"max-length": 40, "overflow": "reject-publish"}, pattern="^full$")
    bodies, arrived = {b"%d" % number for number in range(100)}, set()

    def receive(delivery):
        arrived.add(delivery.envelope.body)
        delivery.ack()

    async with RabbitMqTransport(own_url).connect() as connection:
        await connection.declare("full")
        delay = timedelta(milliseconds=10)
        await asyncio.gather(*[connection.send("full", Envelope(body, {}), delay=delay) for body in bodies])
        await eventually(lambda: connection.depth("full"))
        assert await connection.depth("full") <= 40
        async with connection.consume("full", receive, prefetch=100):
            await eventually(lambda: arrived == bodies)


@pytest.mark.slow
async def test_a_worker_starts_during_an_alarm(own, own_url):
    async with RabbitMqTransport(own_url, confirm_timeout=3).connect() as connection:
        await connection.declare("orders")
        await connection.send("orders", HELLO)
    await asyncio.to_thread(own.ctl, "set_vm_memory_high_watermark", "0")
    try:
        async with RabbitMqTransport(own_url, confirm_timeout=5).connect() as connection:
            await connection.declare("orders")
            await connection._check_for_worker("orders")
            async with consuming(connection, "orders") as consumer:
                assert (await consumer.next()).envelope == HELLO
    finally:
        await asyncio.to_thread(own.ctl, "set_vm_memory_high_watermark", "0.6")


@pytest.mark.slow
async def test_a_publisher_with_a_full_socket_waits_out_an_alarm_on_the_same_connection(own, own_url):
    async with RabbitMqTransport(own_url, confirm_timeout=60).connect() as connection:
        await connection.declare("orders")
        await asyncio.to_thread(own.ctl, "set_vm_memory_high_watermark", "0")
        try:
            sending = asyncio.ensure_future(connection.send("orders", Envelope(bytes(15_000_000), {})))
            # Longer than the driver's own TCP timeout, which would drop the connection.
            done, _ = await asyncio.wait([sending], timeout=3)
        finally:
            await asyncio.to_thread(own.ctl, "set_vm_memory_high_watermark", "0.6")
        await sending
        assert (done, await connection.depth("orders")) == (set(), 1)


@pytest.mark.slow
async def test_a_killed_broker_loses_nothing_confirmed_and_consuming_resumes(own, own_url):
    async with RabbitMqTransport(own_url).connect() as connection:
        await connection.declare("orders", error_queue="errors")
        async with consuming(connection, "orders") as consumer:
            await connection.send("orders", OTHER, delay=timedelta(seconds=4))
            await connection.send("orders", HELLO)
            stale = await consumer.next()
            own.kill()
            try:
                await eventually(lambda: not consumer.active)
                with pytest.raises(BrokerUnavailableError):
                    await connection.send("orders", HELLO)
            finally:
                await asyncio.to_thread(own.start)
            stale.ack()
            ids = set()
            while len(ids) < 2:
                delivery = await consumer.next()
                delivery.ack()
                ids.add(delivery.envelope.message_id)
            assert ids == {"m-1", "m-2"}
            await connection.send("errors", HELLO)


@pytest.fixture(params=["rabbitmq", "rabbitmq_3"])
def each_version(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_a_message_can_be_delayed_and_returned_again_and_again(each_version, queue_type):
    with each_version.vhost() as url:
        async with RabbitMqTransport(url, queue_type=queue_type).connect() as connection:
            await connection.declare("orders")
            envelope = HELLO.with_headers({"Large": 2**40})
            async with consuming(connection, "orders") as consumer:
                for _ in range(4):
                    await connection.send("orders", envelope, delay=timedelta(milliseconds=50))
                    delivery = await consumer.next()
                    assert delivery.envelope == envelope
                    envelope = delivery.envelope
            async with consuming(connection, "orders") as consumer:
                assert [(await consumer.next()).envelope for _ in range(4)] == [envelope] * 4


async def fails(sending):
    try:
        await sending
    except BrokerUnavailableError:
        return True
    return False


async def succeeds(sending):
    return not await fails(sending)
