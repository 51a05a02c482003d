import os
import signal
import sys

import pytest

from tests.hosting.project import alive
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def test_sigterm_finishes_the_work_in_hand_and_leaves_the_rest_in_the_queue(project):
    project.env["APP_CONCURRENCY"] = "1"
    project.send("Job", name="running", action="wait")
    project.send("Job", name="waiting")
    service = project.start()
    project.wait_for("started-running")
    (worker,) = service.pids()

    service.process.terminate()
    os.kill(worker, signal.SIGTERM)  # As systemd does.
    wait_until(lambda: service.status("/ready") == 503)
    assert service.status("/live") == 200
    project.touch("release")

    assert service.exit_code() == 0
    assert project.done() == ["running one"]
    project.start()
    wait_until(lambda: len(project.done()) > 1)
    assert project.done() == ["running one", "waiting one"]


def test_handlers_that_outlast_the_grace_period_give_their_messages_back(project):
    project.env["APP_GRACE"] = "0.2"
    project.send("Job", name="slow", action="wait")
    project.send("ThreadJob", name="thread")
    service = project.start()
    project.wait_for("started-slow")
    project.wait_for("started-thread")

    assert service.stop() == 1

    [cut] = service.logged("Cutting handlers' threads short")
    assert cut["count"] == 1
    assert "work_in_thread" in cut["places"][0]
    assert project.done() == []
    (project.path / "started-thread").unlink()
    project.touch("release")
    project.start()
    wait_until(lambda: project.done() == ["slow one"])
    project.wait_for("started-thread")
    assert project.json("errors", "list")["total"] == 0


@pytest.mark.parametrize(("action", "code"), [("wait", 0), ("wait in a thread", 1)])
def test_an_async_handler_that_is_cancelled_fails_the_stop_only_if_it_leaves_a_thread(project, action, code):
    project.env["APP_GRACE"] = "0.1"
    project.send("Job", name="a", action=action)
    service = project.start()
    project.wait_for("started-a")

    assert service.stop() == code


def test_a_blocked_worker_fails_the_probes_and_is_killed_when_it_overruns_a_stop(project):
    project.env["APP_GRACE"] = "0.1"
    service = project.start("--stuck-after", "2")
    (worker,) = service.pids()
    project.send("Job", name="a", action="block")

    wait_until(lambda: service.status("/live") == 503)
    assert service.status("/ready") == 503
    assert service.workers()[0]["state"] == "stuck"

    assert service.stop() == 1
    assert not alive(worker)
    assert service.logged("did not stop in time")[0]["pid"] == worker


def test_a_second_interrupt_stops_at_once(project):
    project.env["APP_GRACE"] = "600"
    project.send("Job", name="a", action="wait")
    service = project.start()
    (worker,) = service.pids()
    project.wait_for("started-a")

    service.process.send_signal(signal.SIGINT)
    wait_until(lambda: service.logged("signal again"))
    service.process.send_signal(signal.SIGINT)

    assert service.exit_code() == 1
    assert not alive(worker)


@pytest.mark.parametrize("action", ["block", *(["hold the interpreter"] if sys.platform == "linux" else [])])
def test_nothing_outlives_a_killed_supervisor(project, action):
    service = project.start("--workers", "2")
    project.send("Job", name="a", action="spawn")
    project.wait_for("started-a")
    project.send("Job", name="b", action=action)
    project.wait_for("started-b")
    pids = [*service.pids(), int((project.path / "grandchild").read_text())]
    assert all(map(alive, pids))

    service.process.kill()

    wait_until(lambda: not any(map(alive, pids)), within=10)
