import os
import signal
import socket
import subprocess
import sys

import pytest

from servicebus.hosting.channel import Cause
from servicebus.hosting.restarts import HEALTHY_SECONDS, is_hopeless, next_delay
from tests.hosting.project import assert_one_line
from tests.servers.programs import free_port
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

RESOURCE = """
from contextlib import asynccontextmanager

@asynccontextmanager
async def pool():
    raise OSError("no route to postgresql://shop:hunter2@localhost/shop")
    yield

bus.resource(pool)
"""


def append(project, text):
    with (project.path / "app.py").open("a") as module:
        module.write(text)


def test_a_killed_worker_is_replaced_and_the_others_carry_on(project):
    service = project.start("--workers", "2")
    victim, survivor = service.pids()
    assert {line["pid"] for line in service.logged("Worker ready")} == {victim, survivor}

    os.kill(victim, signal.SIGKILL)

    assert "signal 9" in wait_until(lambda: service.logged("restarting"))[0]["reason"]
    service.wait_ready()
    assert [worker["restarts"] for worker in service.workers()] == [1, 0]
    assert service.pids()[1] == survivor
    assert service.status("/other") == 404
    assert service.stop() == 0


def test_a_message_that_kills_its_worker_is_parked_and_its_neighbours_are_handled(project):
    killer = project.send("Job", name="killer", action="die")
    project.send("Job", name="good")
    service = project.start(ready=False)

    wait_until(lambda: service.logged("poison queue"), within=90)

    parked = project.json("errors", "list")["entries"]
    assert [entry["message_id"] for entry in parked] == [killer]
    wait_until(lambda: "good one" in project.done())
    service.wait_ready()


@pytest.mark.parametrize(
    ("arguments", "extra", "words"),
    [
        (["nowhere:bus", "--reload"], "", ["no module 'nowhere'"]),
        (["app:buss", "--workers", "3"], "", ["'buss'", "Did you mean app:bus?"]),
        (["app:bus", "--transport", "amq://shop:hunter2@localhost"], "", ["amq://"]),
        (["app:bus", "--store", "memory://", "--workers", "2"], "", ["memory store"]),
        (["app:bus"], "Process('Typo', Total, correlate_by='kye').starts_with(add)\n1/0", ["app.py, line"]),
        (["app:bus"], "bus.include(Process('Empty', Total))", ["Empty"]),
        (["app:bus"], "os._exit(7)", ["exit code 7", "importing app:bus"]),
    ],
)
def test_a_mistake_gives_one_line_and_no_restarts(project, arguments, extra, words):
    append(project, extra)

    assert_one_line(project.cli("run", *arguments), 3, *words)


def test_a_resource_that_cannot_open_ends_the_run_with_its_traceback(project):
    append(project, RESOURCE)

    result = project.cli("run", "app:bus")

    assert result.returncode == 1
    assert "Traceback" in result.stderr
    assert "OSError: no route" in result.stderr.splitlines()[-1]
    assert "hunter2" not in result.stderr


def test_a_broker_that_has_never_answered_ends_the_run_unless_told_to_wait(project):
    where = ["--transport", f"amqp://shop:hunter2@127.0.0.1:{free_port()}", "--store", "sqlite:///sagas.db"]

    assert_one_line(project.cli("run", "app:bus", *where), 4, "127.0.0.1")

    service = project.start(*where, "--wait", "120", ready=False)
    wait_until(lambda: len(service.logged("restarting")) >= 2)
    assert (service.status("/live"), service.status("/ready")) == (200, 503)
    assert service.stop() == 0
    assert "hunter2" not in service.log.read_text()


def test_a_health_port_in_use_gives_one_line(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = project.cli("run", "app:bus", "--health-port", str(taken.getsockname()[1]))

    assert_one_line(result, 3, "in use", "--health-port")


def test_reload_outlives_a_syntax_error_and_runs_the_mended_code(project):
    module = project.path / "app.py"
    source = module.read_text()
    service = project.start("--reload")

    module.write_text(source + "def broken(:\n")
    assert "SyntaxError" in wait_until(lambda: service.logged("waiting for a file"))[0]["reason"]
    module.write_text(source.replace('"one"', '"two"'))
    service.wait_ready()
    project.send("Job", name="a")

    assert wait_until(project.done) == ["a two"]
    assert service.stop() == 0


def test_a_worker_does_not_import_the_command_line_or_unused_drivers():
    code = "import sys, servicebus.hosting.worker; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert "uvloop" in modules
    assert not {"typer", "watchfiles", "pymongo", "kombu"} & set(modules)


def test_restart_delays_grow_to_a_low_ceiling_and_reset_after_a_healthy_while():
    delays = [0.0]
    for _ in range(8):
        delays.append(next_delay(delays[-1], ready_for=1))

    assert delays[1:] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert next_delay(5, ready_for=HEALTHY_SECONDS) == 0.1


@pytest.mark.parametrize(
    ("cause", "others_ready", "expected"),
    [
        (Cause.UNAVAILABLE, False, False),
        (Cause.UNEXPECTED, False, False),
        (Cause.CONFIGURATION, True, False),
        (Cause.CONFIGURATION, False, True),
        (Cause.IMPORT, False, True),
    ],
)
def test_a_service_that_has_run_gives_up_only_on_a_mistake_that_leaves_no_worker(
    cause, others_ready, expected
):
    assert is_hopeless(cause, ever_ready=True, others_ready=others_ready, may_wait=False) is expected
