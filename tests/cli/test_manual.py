"""The manual's shell examples, run as they are written."""

import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

from servicebus.cli.app import app
from tests.servers.programs import free_port
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def set_up(project):
    (project.path / "orders.py").write_text(blocks("cli.md", "python")[0])
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"


def parked_in(project):
    """None while the worker still has messages to handle."""
    with closing(sqlite3.connect(project.path / "servicebus.db")) as db:
        queues = [queue for (queue,) in db.execute("SELECT queue FROM servicebus_messages")]
    return None if "orders" in queues else len(queues)


def test_the_command_line_page_works_from_top_to_bottom(project):
    set_up(project)
    run, *lines = "".join(blocks("cli.md", "sh")).splitlines()
    service = project.launch(shlex.split(run))
    wait_until(lambda: service.logged("Worker ready"))
    outputs = {}

    for line in lines:
        if line.startswith("servicebus errors"):
            parked = 1 if "errors edit" in outputs else 2
            wait_until(lambda n=parked: parked_in(project) == n)
        result = subprocess.run(line, shell=True, cwd=project.path, env=project.env, capture_output=True)
        # Some machines keep the tests' files in memory, and doctor rightly warns of that.
        on_tmpfs = result.stdout.count(b"  warning ") == result.stdout.count(b"on tmpfs") > 0
        assert result.returncode == (1 if on_tmpfs else 0), (line, result)
        outputs[" ".join(line.split()[1:3])] = result.stdout.decode()

    assert "An order needs a positive total." in outputs["errors show"]
    assert outputs["errors retry"] == "Retried 2 messages.\n"
    assert outputs["errors purge"] == "Purged 1 message.\n"
    assert outputs["errors edit"] == "Retried 1 message.\n"
    assert project.json("sagas", "show", "A-18")[0]["state"] == {"total": 12}
    assert "total = 30" in outputs["sagas history"]
    assert outputs["sagas cancel"] == "Cancelled orders.Refund 'R-3'.\n"
    assert "bus->>saga: 1. OrderPlaced" in outputs["diagram orders:bus"]
    assert "0 errors" in outputs["doctor orders:bus"]
    assert '"total": 30' in outputs["sagas show"]
    assert "PaymentOverdue" in outputs["sagas show"]
    assert service.stop() == 0


def test_the_deployment_command_becomes_ready_on_a_new_database(project):
    set_up(project)
    port = free_port()
    (line,) = blocks("deployment.md", "sh")

    service = project.launch(shlex.split(line.replace("8080", str(port))), port)

    service.wait_ready()
    assert [worker["restarts"] for worker in service.workers()] == [0, 0, 0, 0]
    assert service.stop() == 0


def test_the_manual_names_every_option():
    group = typer.main.get_command(app)
    commands = [group.commands[name] for name in ("run", "send", "diagram", "doctor")]
    commands += [*group.commands["errors"].commands.values(), *group.commands["sagas"].commands.values()]
    commands += group.commands["workflows"].commands.values()

    options = {name for command in commands for each in command.params for name in each.opts if "--" in name}

    assert options - set(re.findall(r"--[a-z-]+", (DOCS / "cli.md").read_text())) == set()


def test_version_is_the_packages(cli):
    assert cli("--version").stdout == f"servicebus {version('servicebus')}\n"
