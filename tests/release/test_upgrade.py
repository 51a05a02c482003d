"""The chaos run's bank goes from the first release to today's code, one worker at a time and under load."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from random import Random

import pytest

from tests.chaos import bank
from tests.chaos.books import check
from tests.chaos.customers import EVENTS, Customers
from tests.chaos.run import read_books, settle
from tests.chaos.services import stop_cleanly
from tests.hosting.project import COMMAND, project_in
from tests.release.first import ROOT, archive_of
from tests.servers.mongodb import ReplicaSet
from tests.servers.programs import free_port
from tests.servers.rabbitmq import cluster
from tests.waiting import eventually

pytestmark = pytest.mark.slow

STACKS = [
    "sqlite",
    "rabbitmq+mongodb",
    "rabbitmq+postgresql",
    "redis+mongodb",
    "redis+postgresql",
    "rabbitmq-cluster+mongodb-replica-set",
]
URLS = {"rabbitmq": "amqp_url", "redis": "redis_url", "mongodb": "mongo_url", "postgresql": "postgres_url"}
WORKERS = {"first": "bank:bus", "reviewer": "bank:reviews", "second": "bank:bus"}
PATIENCE = 90


@pytest.fixture(params=STACKS)
def stack(request, tmp_path):
    """The URLs of the transport and of the store."""
    if request.param == "sqlite":
        yield [f"sqlite:///{tmp_path}/bank.db"] * 2
    elif "cluster" in request.param:
        for server in ("rabbitmq", "mongodb"):
            request.getfixturevalue(server)  # This skips the test where the server cannot be had.
        with cluster(3, management=False) as nodes, ReplicaSet(3) as replicas:
            transport = ";".join(f"{node.url}?queue_type=quorum&delivery_limit=lifted" for node in nodes)
            yield transport, replicas.url("bank")
    else:
        yield [request.getfixturevalue(URLS[part]) for part in request.param.split("+")]


@pytest.fixture
def start(stack, first_release, tmp_path):
    """Starts a worker of the "old" or the "new" code, which signs its stamps with that word and its name."""
    transport, store = stack
    shutil.copy(bank.__file__, tmp_path)

    async def start(code, name):
        project.env |= {
            "PYTHONPATH": str(first_release if code == "old" else ROOT),
            "BANK_WORKER": f"{code} {name} ",
        }
        port = free_port()
        worker = project.launch([*COMMAND, "run", WORKERS[name], "--health-port", str(port)], port)
        await asyncio.to_thread(worker.wait_ready)
        return worker

    with project_in(tmp_path) as project:
        project.env |= {"SERVICEBUS_TRANSPORT": transport, "SERVICEBUS_STORE": store}
        yield start


async def see_a_saga_pass(books, *, saved_by, to):
    """Wait until one worker changes an account that another saved last."""

    def passed():
        postings = (event for _, event in books.events if isinstance(event, bank.Posted))
        return any(it.previous.startswith(saved_by) and it.stamp.startswith(to) for it in postings)

    await eventually(passed, within=PATIENCE)


@pytest.mark.timeout(400)
async def test_nothing_is_lost_doubled_or_parked_in_an_upgrade(stack, start):
    # The release goes first, so the tables and queues are of its making.
    workers = dict(zip(WORKERS, await asyncio.gather(*(start("old", it) for it in WORKERS)), strict=True))

    async def upgrade(name):
        await asyncio.to_thread(stop_cleanly, workers[name])
        workers[name] = await start("new", name)

    async with AsyncExitStack() as exits:
        bus = await exits.enter_async_context(bank.make_bus(transport=stack[0], store=stack[1]))
        connection = await exits.enter_async_context(bus.transport.connect())
        await connection.declare("events", subscriptions=list(EVENTS))
        await exits.enter_async_context(bus.store)
        # A slow machine gets a slower load, and no backlog.
        customers = Customers(bus, Random(1), per_second=20, most_open=30)

        async with connection.consume("events", customers.hear, prefetch=1000):
            async with asyncio.TaskGroup() as load:
                load.create_task(customers.transfer(at_least=60))
                await see_a_saga_pass(customers.books, saved_by="old first", to="old second")
                await upgrade("first")
                await customers.burst("contended", size=60)
                await see_a_saga_pass(customers.books, saved_by="old second", to="new first")
                await see_a_saga_pass(customers.books, saved_by="new first", to="old second")
                await upgrade("reviewer")
                await upgrade("second")
                await see_a_saga_pass(customers.books, saved_by="new first", to="new second")
                customers.may_stop = True
            await settle(bus, connection, customers)
            await asyncio.gather(*(asyncio.to_thread(stop_cleanly, it) for it in workers.values()))
        books = await read_books(bus, connection, customers)

    assert check(books) == {}
    assert {"paid", "refunded"} <= {transfer.outcome for transfer in books.transfers.values()}


def test_a_missing_release_fails_in_ci(monkeypatch):
    monkeypatch.setenv("CI", "1")

    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="CI may not skip"):
        archive_of("0" * 40)
