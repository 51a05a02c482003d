"""`servicebus demo`, as a user runs it."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import pymongo
import pytest

from servicebus import Bus, Process, ProcessContext, ProcessData
from tests.servers.programs import free_port
from tests.waiting import eventually

pytestmark = pytest.mark.slow

# A sender that forgets its message ids, so that every repeat is a second order.
FORGETFUL = """
from servicebus import Bus
from servicebus.cli import main

send = Bus.send
Bus.send = lambda bus, message, message_id: send(bus, message)
main()
"""


@pytest.fixture
def start(tmp_path):
    """Starts the demo, and afterwards checks that it left no file in its directory or the temporary one."""
    folder = tmp_path / "a 100% odd name?"
    folder.mkdir()

    @contextmanager
    def start(*arguments, program=("-m", "servicebus")):
        with subprocess.Popen(
            [sys.executable, *program, "demo", *arguments],
            cwd=folder,
            env={**os.environ, "TMPDIR": str(folder), "SERVICEBUS_STORE": "sqlite:///not-for-the-demo.db"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()
        assert list(folder.iterdir()) == []

    return start


@pytest.fixture
def demo(start):
    def demo(*arguments, **options):
        with start(*arguments, **options) as process:
            # Workers share these pipes, so this also waits for the last of them.
            out, err = process.communicate(timeout=170)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    return demo


def rows_in(path):
    with closing(sqlite3.connect(path)) as db:
        tables = ("sagas", "marks", "timeouts", "routes", "messages", "consumers")
        return {
            table: db.execute(f"SELECT count(*) FROM servicebus_{table}").fetchone()[0] for table in tables
        }


def test_with_no_set_up_every_order_comes_out_right(demo):
    done = demo()

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Orders confirmed +230 +230 +ok", done.stdout)
    assert re.search(r"paid late and refunded +20 +20 +ok", done.stdout)
    assert "with 86 sent twice and 1 worker killed. Every order is right." in done.stdout
    assert "150 of 300 orders settled" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr


def test_an_order_applied_twice_fails_the_demo(demo):
    done = demo("--orders=10", program=("-c", FORGETFUL))

    assert done.returncode == 1, done.stdout + done.stderr
    assert re.search(r"Items gone from stock .* WRONG", done.stdout)
    assert done.stdout.endswith("The books are WRONG.\n")


@dataclass
class Refund:
    """The demo has a class of this name too."""

    order_id: str


async def test_on_rabbitmq_and_mongodb_it_passes_and_leaves_only_the_users_data(
    demo, rabbitmq, amqp_url, mongo_url
):
    order = Process("Order", ProcessData, correlate_by="order_id")

    @order.starts_with
    async def refund(message: Refund, data: ProcessData, context: ProcessContext):
        pass

    def contents():
        vhost = urlsplit(amqp_url).path[1:]
        names = [
            sorted(row["name"] for row in rabbitmq.api("GET", f"{kind}/{vhost}"))
            for kind in ("queues", "exchanges")
        ]
        with pymongo.MongoClient(mongo_url) as client:
            db = client.get_default_database()
            return names, [row for name in sorted(db.list_collection_names()) for row in db[name].find()]

    bus = Bus("orders", transport=amqp_url, store=mongo_url)
    bus.include(order)
    async with bus.consuming():
        await bus.send(Refund("order-1"))
        await eventually(lambda: bus.find(order, "order-1"))
    before = contents()

    done = demo("--transport", amqp_url, "--store", mongo_url, "--json")

    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["ok"], report["orders"], report["workers_killed"], report["faults"]) == (True, 300, 1, [])
    assert {"name": "Cancelled: card declined", "expected": 30, "found": 30} in report["checks"]
    assert contents() == before
    async with bus.transport.connect() as connection:
        assert await connection.depth("orders") == 0


async def test_on_redis_it_passes_and_leaves_only_the_users_data(demo, redis_server):
    def contents():
        client = redis_server.client
        return {key: client.dump(key) for key in client.scan_iter() if key != b"servicebus:last-id"}

    async with Bus("orders", transport=redis_server.url) as bus:
        await bus.send(Refund("order-1"), to="orders")
    before = contents()

    done = demo("--transport", redis_server.url, "--json")

    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["ok"], report["orders"], report["workers_killed"], report["faults"]) == (True, 300, 1, [])
    assert contents() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_mid_run_leaves_no_process_file_or_row(start, tmp_path, number):
    url = "sqlite:///../mine.db"
    with start("--transport", url, "--store", url) as process:
        assert any("kill -9" in line for line in process.stderr)
        assert rows_in(tmp_path / "mine.db")["sagas"] > 0

        process.send_signal(number)

        _, err = process.communicate(timeout=60)
    assert process.returncode == 128 + number, err
    assert "Traceback" not in err
    assert set(rows_in(tmp_path / "mine.db").values()) == {0}


def test_a_run_that_was_killed_leaves_no_worker_and_does_not_confuse_the_next(demo, tmp_path):
    url = f"sqlite:///{tmp_path}/mine.db"
    where = ("--transport", url, "--store", url)
    command = [sys.executable, "-m", "servicebus", "demo", *where]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as first:
        reached = any("kill -9" in line for line in first.stderr)
        first.kill()
        first.communicate(timeout=30)
    assert reached
    left = rows_in(tmp_path / "mine.db")["sagas"]

    done = demo(*where, "--orders=10")

    assert done.returncode == 0, done.stdout + done.stderr
    assert rows_in(tmp_path / "mine.db")["sagas"] == left > 0


@pytest.mark.parametrize(
    ("option", "url", "code", "reason"),
    [
        ("--store", "memory://", 3, "one process"),
        ("--transport", "kafka://me:secret@127.0.0.1", 3, "scheme"),
        ("--transport", "amqp://me:secret@127.0.0.1:{port}", 4, "127.0.0.1"),
    ],
)
def test_a_wrong_url_gets_one_line(demo, option, url, code, reason):
    done = demo(option, url.format(port=free_port()))

    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (code, "")
    assert reason in line
    assert "secret" not in line
