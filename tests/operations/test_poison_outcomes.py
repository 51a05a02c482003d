"""Two dashboards and a worker on each real broker and store: a retry runs once, and both see its outcome."""

import asyncio
import re
import sys

import pytest

from servicebus import TerminalError
from servicebus.errors import BrokerUnavailableError
from servicebus.operations.connections import Connections
from servicebus.operations.parked import PoisonQueues
from servicebus.operations.poison_entries import Selection
from servicebus.operations.poison_queue import PoisonQueue
from servicebus.transports import transport_from_url, turns
from tests.dashboard.api_client import client_of
from tests.operations.parking import failed, park, waiting_in
from tests.operations.repairs import Payments
from tests.waiting import eventually

pytestmark = pytest.mark.slow

STACKS = ["sqlite", "postgres", "redis", "classic", "quorum"]
ORDERS = [str(number) for number in range(300)]


@pytest.fixture(params=STACKS)
def urls(request, tmp_path):
    sqlite, url = f"sqlite:///{tmp_path}/bus.db", request.getfixturevalue
    if request.param == "sqlite":
        return sqlite, sqlite
    if request.param == "postgres":
        return url("postgres_url"), url("postgres_url")
    if request.param == "redis":
        return url("redis_url"), sqlite
    store = url("mongo_url" if request.param == "classic" else "postgres_url")
    return f"{url('amqp_url')}?queue_type={request.param}&delivery_limit=lifted", store


@pytest.fixture
async def payments(urls):
    async with Payments(*urls).running() as payments:
        yield payments


async def ended(api, job):
    return await api.until(f"/jobs/{job['id']}", lambda it: it["state"] != "running")


def followed(api, entry, state, **wanted):
    place = {name: entry[name] for name in ("message_id", "queue", "handler")}
    path = f"/poison/{entry['entry']}/outcome"
    return api.until(path, lambda it: (wanted | {"state": state}).items() <= it.items(), **place)


async def test_another_dashboard_sees_what_came_of_a_retry_an_edit_and_a_discard(payments):
    await payments.park("a", "b", "c")
    async with client_of(payments.bus()) as actor, client_of(payments.bus()) as viewer:
        a, b, c = sorted((await viewer.get("/poison"))["entries"], key=lambda it: it["message_id"])
        payments.errors = {"a": TerminalError("card expired"), "b": ConnectionError("bank down"), "c": None}

        await actor.post(f"/poison/{a['entry']}/retry", {})

        # The queue is as deep as it was, and must not pass for unchanged.
        await viewer.until("/poison/groups", lambda it: it["groups"][0]["parked_again"] == 1)
        again = await followed(
            viewer, a, "parked", summary="It was sent back, and is parked again. TerminalError: card expired"
        )
        assert await viewer.get(f"/poison/{a['entry']}") == again["parked"]
        await actor.until("/poison", lambda it: it["total"] == 1, error="expired")
        assert "parked again" in (await actor.post(f"/poison/{a['entry']}/retry", {}, 404))["message"]

        await ended(actor, await actor.post("/poison/retry", {"error": "no funds"}, 202))

        retrying = await followed(viewer, b, "retrying")
        assert retrying["summary"].endswith("ConnectionError: bank down")
        assert retrying["next_try"] > retrying["at"]
        await followed(viewer, c, "handled")
        wanted = [{"retrying": 1, "handled": 1}, {"parked": 1}]
        await viewer.until("/retries", lambda it: [retry["states"] for retry in it["retries"]] == wanted)
        assert await viewer.get("/retries", error_type="KeyError") == {"retries": []}

        payments.errors["a"] = TerminalError("too little")
        await actor.post(f"/poison/{again['entry']}/retry", {"body": '{"order_id": "a", "amount": 2}'})
        last = await actor.until("/poison", lambda it: it["total"] == 1, error="too little")
        assert last["entries"][0]["former_names"] == [a["entry"], again["entry"]]
        await ended(actor, await actor.post("/poison/discard", {"all": True}, 202))

        await followed(viewer, a, "discarded")
        assert payments.runs == {"a": 3, "b": 2, "c": 2}


async def test_two_dashboards_that_retry_one_group_at_once_run_each_message_once(payments):
    await payments.park(*ORDERS)
    payments.errors = dict.fromkeys(ORDERS[100:])  # The others are parked again while the second one waits.
    async with client_of(payments.bus()) as one, client_of(payments.bus()) as other:
        await asyncio.gather(one.get("/poison"), other.get("/poison"))

        async def retry(api):
            return await ended(api, await api.post("/poison/retry", {"handler": "charge"}, 202))

        jobs = await asyncio.gather(retry(one), retry(other))

        assert sorted((it["state"], it["done"]) for it in jobs) == [("done", 0), ("done", 300)]
        wanted = [{"parked": 100, "handled": 200}]
        await one.until("/retries", lambda it: [retry["states"] for retry in it["retries"]] == wanted)
        assert payments.runs == dict.fromkeys(ORDERS, 2)


async def test_a_dashboard_that_is_stopped_counts_all_that_it_sent_and_leaves_none_twice(urls, caplog):
    connections = Connections([Payments(*urls).bus()])
    queues = PoisonQueues(connections)
    async with transport_from_url(urls[0]).connect() as connection:
        await park(connection, *(failed(str(number)) for number in range(1100)))
        job = queues.start("retry", Selection(), "ops")
        while job.read < 250:
            await asyncio.sleep(0)
        await queues.close()
        await connections.aclose()

        sent, left = [len(await waiting_in(connection, it)) for it in ("orders", "errors")]

    assert 0 < sent < 1100
    assert (job.done, left) == (sent, 1100 - sent)
    assert f"The retry for 'ops' took {sent:,} from the poison queue: stopped" in caplog.text


@pytest.mark.parametrize("urls", ["redis", "quorum"], indirect=True)
async def test_a_retry_that_a_broker_restart_cuts_short_says_so_and_loses_nothing(urls, request, monkeypatch):
    monkeypatch.setattr(turns, "LEASE_SECONDS", 2)
    server = request.getfixturevalue("redis_server" if urls[0].startswith("redis") else "rabbitmq")
    ids = {str(number) for number in range(1100)}
    async with transport_from_url(urls[0]).connect() as connection:
        await park(connection, *map(failed, ids))
    connections = Connections([Payments(*urls).bus()])
    queues = PoisonQueues(connections)

    job = queues.start("retry", Selection(), "ops")
    while job.read < 750:
        await asyncio.sleep(0)
    server.kill()
    try:
        await eventually(lambda: job.state != "running", within=90)
    finally:
        await asyncio.to_thread(server.start)

    assert (job.state, job.done >= 512) == ("failed", True)

    async def depth(queue):
        async with transport_from_url(urls[0]).connect() as connection:
            return await connection.depth(queue)

    async def retried_the_rest():
        again = queues.start("retry", Selection(), "ops")
        await eventually(lambda: again.state != "running")
        # A quorum queue answers while it still replays its log, and may seem empty for that moment.
        return again.state == "done" and await depth("orders") >= len(ids)

    await eventually(retried_the_rest)
    assert (await queues.groups(Selection())).total == 0
    await connections.aclose()
    async with transport_from_url(urls[0]).connect() as connection:
        assert {it.message_id for it in await waiting_in(connection, "orders")} == ids


@pytest.mark.parametrize("urls", ["sqlite", "postgres", "redis"], indirect=True)
async def test_a_program_that_was_frozen_learns_that_it_lost_its_turn(urls, monkeypatch):
    transport = transport_from_url(urls[0])
    async with transport.connect() as frozen, transport.connect() as other:
        await park(other, failed("a"))
        monkeypatch.setattr(turns, "LEASE_SECONDS", 0.1)
        async with frozen._turn_to_take("errors") as check:
            [renewing] = [it for it in asyncio.all_tasks() if it.get_name() == "turn at errors"]
            renewing.cancel()
            monkeypatch.undo()

            assert len((await PoisonQueue(other, "errors").retry(Selection())).done) == 1
            with pytest.raises(BrokerUnavailableError, match="lost its turn"):
                await check()


@pytest.mark.parametrize("urls", ["sqlite"], indirect=True)
async def test_the_command_line_tells_what_came_of_a_retry(urls, payments, tmp_path):
    module = f"from tests.operations.repairs import Payments\nbus = Payments(*{urls!r}).bus()\n"
    (tmp_path / "paying.py").write_text(module)

    async def errors(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", f"{tmp_path}:.")
            command = [sys.executable, "-m", "servicebus", "errors", *arguments, "--bus", "paying:bus"]
            process = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=-2)
        return (await process.communicate())[0].decode()

    await payments.park("a", "b")
    payments.errors = {"a": None, "b": TerminalError("card expired")}
    async with client_of(payments.bus()) as viewer:
        assert "(did you mean note?)" in await errors("edit", "b", '{"order_id": "b", "ntoe": "x"}')
        await viewer.until("/poison", lambda it: it["total"] == 1, error="expired")
        await errors("retry", "--all")
        await viewer.until("/retries", lambda it: it["retries"][0]["states"] == {"parked": 1, "handled": 1})

    said = await errors("retries")
    assert re.search(
        r"2 messages sent back.*\. 1 parked again, 1 handled\.\n  Charge b: .*card expired", said
    )
    assert "no longer parked. It was handled by payments." in await errors("show", "a")
