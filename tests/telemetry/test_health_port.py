"""Real workers behind `servicebus run --health-port`."""

import http.client
import os
import signal
import socket
from contextlib import ExitStack, closing

from prometheus_client.parser import text_string_to_metric_families

from tests.waiting import wait_until

CONSUMED = "messaging_client_consumed_messages_total"

WATCHED = """
from servicebus import Health
from servicebus.ports.store import Backlog
from servicebus.stores import SqliteSagaStore


async def backlog(self, data_type=None):
    with Path("queries").open("a") as queries:
        queries.write("?")
    if Path("away").exists():
        raise OSError("the store is away")
    return Backlog(7, None)


SqliteSagaStore.backlog = backlog


@bus.health_check
async def till() -> Health:
    if Path("jammed").exists():
        return Health("unhealthy", "It is jammed.", {"since": Path("noon")})
    return Health("degraded", data={"log": "x" * 10_000})
"""


def start(project, *options):
    with (project.path / "app.py").open("a") as app:
        app.write(WATCHED)
    return project.start(*options)


def scraped(service, name, **labels):
    """The sum of the matching samples, or None if there are none."""
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        response = connection.getresponse()
        assert (response.status, response.headers.get_content_type()) == (200, "text/plain")
        families = text_string_to_metric_families(response.read().decode())
    samples = [it for family in families for it in family.samples if it.name == name]
    values = [it.value for it in samples if labels.items() <= it.labels.items()]
    return sum(values) if values else None


def test_counts_outlive_their_workers_and_gauges_are_read_once_for_a_scrape(project):
    service = start(project, "--workers", "2")
    project.send("Add", key="a")
    project.send("Job", name="first")
    wait_until(project.done)
    assert not (project.path / "queries").exists()

    assert scraped(service, "servicebus_effects_unsent") == 7
    assert (project.path / "queries").read_text() == "?"
    assert scraped(service, "servicebus_timeouts_overdue_seconds") == 0
    assert scraped(service, "servicebus_poisoned_total") == 0
    assert scraped(service, "servicebus_workers", state="ready") == 2
    wait_until(lambda: scraped(service, CONSUMED) == 2)

    for pid in service.pids():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: scraped(service, "servicebus_worker_restarts_total") == 2)
    assert scraped(service, CONSUMED) == 2
    service.wait_ready()
    project.send("Job", name="second")
    wait_until(lambda: scraped(service, CONSUMED, servicebus_message_type="Job") == 2)
    assert scraped(service, "messaging_process_duration_seconds_bucket", le="+Inf") == 3

    project.touch("away")
    wait_until(lambda: scraped(service, "servicebus_effects_unsent") is None)
    assert scraped(service, "servicebus_timeouts_overdue_seconds") == 0
    assert service.stop() == 0


def test_an_unhealthy_check_fails_ready_and_stops_nothing(project):
    service = start(project)
    [worker] = service.workers()
    assert worker["checks"]["till"]["status"] == "degraded"
    assert "left out" in worker["checks"]["till"]["data"]["error"]

    project.touch("jammed")
    wait_until(lambda: service.status("/ready") == 503)
    [worker] = service.workers()
    assert (service.status("/live"), worker["state"]) == (200, "unhealthy")
    assert worker["checks"]["till"] == {
        "status": "unhealthy",
        "description": "It is jammed.",
        "data": {"since": "noon"},
    }
    project.send("Job", name="anyway")
    wait_until(project.done)

    (project.path / "jammed").unlink()
    service.wait_ready()


IMPATIENT = """
from servicebus.endpoint import assembly, watchdog
from servicebus.telemetry import health

assembly.ROUND_SECONDS, watchdog.STALLED_AFTER, health.CHECK_SECONDS = 0.1, 1, 0.2


def ask_the_bank():
    with Path("asked").open("a") as asked:
        asked.write(f"{os.getpid()} ")
    while Path("silent").exists():
        time.sleep(0.01)


@bus.health_check
async def bank():
    await asyncio.to_thread(ask_the_bank)
    return health.Health("healthy")
"""


def test_the_stall_of_any_worker_shows_until_it_ends_or_its_worker_does(project):
    with (project.path / "app.py").open("a") as app:
        app.write(IMPATIENT)
    service = project.start("--workers", "2")

    def stalled():
        return scraped(service, "servicebus_stalled_seconds", servicebus_stall_name="Job")

    def holders():
        return [worker for worker in service.workers() if "Job" in str(worker["checks"].get("stalled"))]

    assert scraped(service, "servicebus_stalled_seconds") == 0
    project.send("Job", name="a", action="wait")
    [holder] = wait_until(holders)
    assert holder["checks"]["stalled"]["status"] == "degraded"
    assert all(stalled() >= 1 for _ in range(5))
    assert (service.status("/live"), service.status("/ready")) == (200, 200)
    assert holder["pid"] in [line["pid"] for line in service.logged("Stalled") if line["stalled"] == "Job"]

    os.kill(holder["pid"], signal.SIGKILL)
    project.touch("release")
    wait_until(lambda: stalled() == 0)


def test_a_check_whose_thread_hangs_takes_no_second_one_and_does_not_fail_the_stop(project):
    with (project.path / "app.py").open("a") as app:
        app.write(IMPATIENT)
    project.touch("silent")
    service = project.start(ready=False)

    wait_until(lambda: service.status("/live") and "has not ended" in str(service.workers()))

    assert len((project.path / "asked").read_text().split()) == 1
    assert service.stop() == 0


def test_gauges_are_still_read_while_the_broker_is_down(project, redis_server):
    project.env.update(SERVICEBUS_TRANSPORT=redis_server.url, SERVICEBUS_STORE="sqlite:///sagas.db")
    service = start(project)

    redis_server.kill()
    wait_until(lambda: service.workers()[0]["state"] == "waiting")

    assert scraped(service, "servicebus_effects_unsent") == 7


def test_probes_are_answered_beside_slow_and_wrong_clients(project):
    service = start(project)

    def connect(request):
        client = stack.enter_context(socket.create_connection(("127.0.0.1", service.port), timeout=30))
        client.sendall(request)
        return stack.enter_context(client.makefile("rb"))

    with ExitStack() as stack:
        slow = [connect(b"GET /live HTTP/1.1\r\nHo") for _ in range(20)]

        assert connect(b"GET /ready/?from=probe HTTP/1.1\r\n\r\n").read().startswith(b"HTTP/1.1 200 OK\r\n")
        assert connect(b"OPTIONS /live HTTP/1.0\r\n\r\n").read().startswith(b"HTTP/1.1 200 OK\r\n")
        assert connect(b"HEAD /live HTTP/1.1\r\n\r\n").read().endswith(b"Connection: close\r\n\r\n")
        assert connect(b"GET /live now HTTP/1.1\r\n\r\n").read().startswith(b"HTTP/1.1 400 ")
        assert service.status("/other") == 404
        assert [client.read() for client in slow] == [b""] * 20

    assert service.logged("Worker ready")  # This also finds every line of the log to be JSON.
