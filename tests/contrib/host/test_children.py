"""Handlers may start processes, and end them."""

import shutil
from pathlib import Path

import pytest

from tests.hosting.project import alive
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def parent(project):
    shutil.copy(Path(__file__).with_name("parent.py"), project.path / "app.py")


@pytest.mark.parametrize(
    ("kind", "method"),
    [("Children", "fork"), ("ChildrenOfTheLoop", "fork"), ("Children", "forkserver"), ("Children", "spawn")],
)
def test_children_end_when_told_to_and_the_worker_goes_on(project, kind, method):
    project.send(kind, method=method)
    service = project.start()

    assert wait_until(project.done) == [method]

    assert [worker["restarts"] for worker in service.workers()] == [0]
    assert service.stop() == 0
    assert {line["level"] for line in service.logged("")} == {"info"}


def test_a_child_that_outlives_the_drain_ends_with_its_worker(project):
    project.send("Linger", method="fork")
    service = project.start()
    [child] = wait_until(project.done)

    assert service.stop() == 0

    wait_until(lambda: not alive(int(child)))
