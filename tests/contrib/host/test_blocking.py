"""`bus.blocking()` in gunicorn's workers and in scripts."""

import http.client
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import pytest

from servicebus import Bus
from tests.outbox.conftest import replicas  # noqa: F401
from tests.servers.mongodb import fresh_name
from tests.servers.programs import free_port
from tests.waiting import eventually, wait_until

pytestmark = pytest.mark.slow

PATCH = "from gevent import monkey; monkey.patch_all()"
# As with --preload, the bus is imported before the patch. That would warn about the ssl module.
PATCH_LATE = f"import warnings; warnings.simplefilter('ignore'); send('early'); go_on_in_a_child(); {PATCH}"
IN_GREENLETS = "import gevent; gevent.joinall([gevent.spawn(send, it) for it in 'abc'], raise_error=True)"
SCRIPT = """
import os, sys, threading
from dataclasses import dataclass
from servicebus import Bus

@dataclass
class Order:
    name: str

buses = [Bus(sys.argv[1], transport=sys.argv[2]) for _ in range(2)]

def send(name):
    for number, bus in enumerate(buses):
        bus.blocking().send(Order(f"{name}{number}"), to=bus.name)

def go_on_in_a_child():
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

def send_last():
    threading.main_thread().join()
    send("late")
"""


@dataclass
class Order:
    name: str


async def assert_received(endpoint, transport, names, **options):
    bus, received = Bus(endpoint, transport=transport, store="memory://", **options), []

    @bus.handler
    async def take(message: Order, context):
        received.append(message.name)

    async with bus.consuming():
        await eventually(lambda: len(received) >= len(names))
    assert sorted(received) == sorted(names)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("options", ["-k sync --preload", "-k gevent", "-k gevent --preload -c patch.py"])
async def test_a_gunicorn_worker_sends_goes_on_querying_and_leaves_quietly(project, transport_url, options):
    shutil.copy(Path(__file__).with_name("web.py"), project.path)
    # Django cannot keep greenlets' connections apart if it is loaded before the patch.
    (project.path / "patch.py").write_text(PATCH)
    database = transport_url if transport_url.startswith("postgres") else f"sqlite:///{project.path}/app.db"
    endpoint, port = f"web-{uuid4().hex}", free_port()
    project.env |= {"ENDPOINT": endpoint, "TRANSPORT": transport_url, "DATABASE": database}
    project.env["HOME"] = project.env["XDG_RUNTIME_DIR"] = str(project.path)
    command = f"-m gunicorn web:application --bind 127.0.0.1:{port} --log-level warning {options}"
    service = project.launch([sys.executable, *command.split()])

    def get(number):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", f"/{'atomic' if number % 2 else 'now'}/{number}")
            return connection.getresponse().read()

    try:
        wait_until(lambda: listens(port))
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(get, range(40))) == [b"sent"] * 40
    finally:
        code = service.stop()

    assert (code, service.log.read_text()) == (0, "")
    await assert_received(endpoint, transport_url, list(map(str, range(40))), outbox=database)


@pytest.mark.parametrize(
    ("before", "after", "names"),
    [
        ("", "send('now')", ["now"]),
        (PATCH, IN_GREENLETS, "abc"),
        ("", f"{PATCH_LATE}\n{IN_GREENLETS}", ["early", *"abc"]),
        ("", "threading.Thread(target=send_last).start()", ["late"]),
    ],
    ids=["plain", "gevent", "gevent after a fork", "after the main thread"],
)
async def test_a_script_that_has_sent_ends_in_silence(transport_url, before, after, names):
    endpoint = f"script-{uuid4().hex}"
    command = [sys.executable, "-c", f"{before}\n{SCRIPT}\n{after}", endpoint, transport_url]

    result = subprocess.run(command, capture_output=True, text=True, timeout=30)

    assert (result.returncode, result.stdout + result.stderr) == (0, ""), result.stderr
    await assert_received(endpoint, transport_url, [f"{name}{number}" for name in names for number in (0, 1)])


IN_TRANSACTION = """
import gevent, psycopg, pymongo
bus = Bus(sys.argv[1], transport=sys.argv[2], outbox=sys.argv[3])

def in_postgres(name):
    with psycopg.connect(sys.argv[3]) as connection, connection.transaction():
        bus.blocking().send(Order(name), to=bus.name, transaction=connection)

def in_mongo(name):
    with pymongo.MongoClient(sys.argv[3]) as client, client.start_session() as session:
        session.with_transaction(lambda it: bus.blocking().send(Order(name), to=bus.name, transaction=it))

write = in_mongo if sys.argv[3].startswith("mongo") else in_postgres
gevent.joinall([gevent.spawn(write, name) for name in "abc"], raise_error=True)
"""


@pytest.mark.parametrize("server", ["postgres", "mongo"])
async def test_greenlets_send_in_transactions_and_the_script_ends_in_silence(request, server, tmp_path):
    if server == "postgres":
        transport = database = request.getfixturevalue("postgres_url")
    else:
        transport = f"sqlite:///{tmp_path}/queues.db"
        database = request.getfixturevalue("replicas").url(fresh_name())
    command = [sys.executable, "-c", f"{PATCH}\n{SCRIPT}\n{IN_TRANSACTION}", "script", transport, database]

    result = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert (result.returncode, result.stdout + result.stderr) == (0, ""), result.stderr
    await assert_received("script", transport, "abc", outbox=database)
