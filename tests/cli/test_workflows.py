import asyncio
import re
import shlex
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from servicebus.hosting.loading import load_bus
from tests.hosting.project import assert_one_line

SHOP = """
from servicebus import Bus
from servicebus.workflows import *

receipt = PayloadContract(schema_id="receipt")
charge = StepDefinition("charge", "shop", cancel_mode=CancelMode.RESOLVE_ONLY, output_contract=receipt)
checkout = WorkflowDefinition(
    "checkout", 1, [StepDefinition("reserve", "shop"), charge], authorize=lambda actor, _: actor != "guest"
)


def mended(context):
    return context.identity.attempt > 1


class Reserve(StepHandler):
    async def execute(self, context):
        return Succeeded(context.payload)

    async def compensate(self, context):
        return Succeeded() if mended(context) else Halted("stuck")


class Charge(Reserve):
    async def execute(self, context):
        return Unknown()

    async def resolve(self, context):
        return Succeeded() if mended(context) else Halted("bank_down")


bus = Bus("shop")
bus.include(checkout, Participant(checkout, "reserve", Reserve()), Participant(checkout, "charge", Charge()))
several, none = Bus("front"), Bus("none")
several.include(checkout, WorkflowDefinition("refund", 1, [charge]))
"""
ODD = "[red] it's"


def work(*keys, start=False):
    """Runs a worker until these have ended or wait for a person."""

    async def working():
        async with load_bus("shop:bus").consuming() as bus:
            flow = bus.workflow(sys.modules["shop"].checkout)
            for key in keys if start else ():
                await flow.start(key, {"card": "hunter2"})
            return [await flow.wait(key) for key in keys]

    return asyncio.run(working())


@pytest.fixture
def cli(cli, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(SHOP)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LOGNAME", "on-call")
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    work("A-17", ODD, "z", start=True)
    yield cli
    del sys.modules["shop"]


def test_list_narrows_and_leads_to_the_next_page(cli):
    cli("workflows", "close", "--bus", "shop:bus", "A-17", "--reason", "test")
    cli("workflows", "pause", "--bus", "shop:bus", ODD, "--reason", "test")
    query = ("workflows", "list", "--bus", "shop:bus", "--status", "manual_intervention")

    first = cli(*query, "--limit", "1").stdout
    second = cli.json(*query, *shlex.split(first.partition("next page, add")[2]))

    assert f"{ODD} 1 manual_intervention (paused) charge resolution_halted" in " ".join(first.split())
    assert ([it["key"] for it in second["instances"]], second["next"]) == (["z"], None)
    assert [it["key"] for it in cli.json(*query, "--paused")["instances"]] == [ODD]
    assert (
        cli("workflows", "list", "--bus", "shop:bus", "--status", "running").stdout == "No instances found.\n"
    )


def test_show_gives_the_journal_and_the_key_to_look_for_and_no_payload(cli):
    text = " ".join(cli("workflows", "show", "--bus", "shop:bus", "A-17").stdout.split())
    shown = cli.json("workflows", "show", "--bus", "shop:bus", "A-17")

    assert "Failure resolution_halted Payload application/json, 18 bytes" in text
    assert "charge unknown none none halted bank_down" in text
    _, executed, asked = shown["attempts"]
    assert executed["target_effect_id"] == asked["target_effect_id"]
    assert f"bank_down {asked['target_effect_id']}" in text
    assert not re.search("hunter2|eyJjYXJk", f"{text} {shown}")


def test_reading_needs_no_broker_and_an_action_refuses_one_that_no_worker_reads(cli, tmp_path):
    elsewhere = ("--bus", "shop:bus", "A-17", "--transport", "sqlite:///elsewhere.db")

    assert cli("workflows", "show", *elsewhere).returncode == 0
    assert_one_line(cli("workflows", "retry-resolution", *elsewhere, "--reason", "x"), 3, "no database")
    assert not (tmp_path / "elsewhere.db").exists()


def test_actions_reach_the_workers_and_the_audit_trail(cli):
    signed = ("--reason", "The bank is back", "--actor", "night shift", "--operation-id", "T-1")
    for _ in range(2):
        asked = cli("workflows", "retry-resolution", "--bus", "shop:bus", "z", *signed)
    assert asked.stdout == "checkout 'z' is waiting_resolution, at step charge.\n"
    cli("workflows", "settle", "--bus", "shop:bus", "A-17", "rejected", "--reason", "No such charge")
    assert [it.status for it in work("z", "A-17")] == ["completed", "manual_intervention"]

    retried = cli.json("workflows", "retry-compensation", "--bus", "shop:bus", "A-17", "--reason", "Mended")

    assert (retried["status"], retried["plan"]) == ("compensating", ["reserve"])
    assert [(it["action"], it["actor"]) for it in retried["actions"]] == [
        ("settle", "on-call"),
        ("retry_compensation", "on-call"),
    ]
    completed, compensated = work("z", "A-17")
    assert compensated.status == "compensated"
    assert [(it.actor, it.operation_id) for it in completed.actions] == [("night shift", "T-1")]
    assert "night shift The bank is back" in " ".join(
        cli("workflows", "show", "--bus", "shop:bus", "z").stdout.split()
    )


def test_the_manuals_examples_work(cli):
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()

    results = [cli(*shlex.split(it)) for it in re.findall(r"^servicebus (workflows .*)", page, re.MULTILINE)]

    assert [it.returncode for it in results] == [0] * 5
    [instance] = work("A-17")
    assert (instance.status, instance.outputs["charge"].json()) == ("completed", {"charge_id": "ch_1"})


def test_a_mistake_is_one_line_and_changes_nothing(cli):
    before = work("A-17")

    for line, code, words in [
        ("show --bus shop:bus A-18", 5, "'A-18'"),
        ("close --bus shop:bus A-18 --reason x", 5, "'A-18'"),
        ("list --bus shop:none", 5, "orchestrates no workflow"),
        ("list --bus shop:several", 2, "checkout, refund"),
        ("list --bus shop:several --type other", 5, "checkout, refund"),
        ("resume --bus shop:bus A-17 --reason x", 1, "instance_not_paused"),
        ("close --bus shop:bus A-17 --reason x --actor guest", 1, "action_forbidden"),
        ("close --bus shop:bus A-17 --reason ''", 2, "The reason is empty"),
        ("close --bus shop:bus A-17 --reason x --operation-id ''", 2, "operation_id is empty"),
        ("settle --bus shop:bus A-17 succeeded --reason x --output hunter2", 2, "not valid JSON"),
        ("settle --bus shop:bus A-17 rejected --reason x --output 1", 2, "has no output"),
    ]:
        assert_one_line(cli("workflows", *shlex.split(line)), code, words)

    assert work("A-17") == before
    assert cli.json("workflows", "list", "--bus", "shop:several", "--type", "refund")["instances"] == []
    assert cli.json("workflows", "list", "--bus", "shop:bus", "--type", "shop.checkout")["instances"]


def test_an_action_is_for_the_step_and_revision_that_were_shown(cli):
    shown = cli.json("workflows", "show", "--bus", "shop:bus", "A-17")
    settle = ("workflows", "settle", "--bus", "shop:bus", "A-17", "succeeded", "--reason", "x")

    assert_one_line(cli(*settle, "--step", "reserve"), 1, "this action is for 'reserve'")
    assert_one_line(cli(*settle, "--revision", str(shown["revision"] - 1)), 1, "instance_changed")
    done = cli(*settle, "--step", "charge", "--revision", str(shown["revision"]), "--output", "19.90")

    assert done.stderr == "The settle was for step charge.\n"
    assert work("A-17")[0].outputs["charge"].data == b"19.90"


@pytest.mark.parametrize("terminal", [True, False])
def test_with_no_step_named_only_an_instance_that_another_has_moved_on_is_queried(cli, monkeypatch, terminal):
    asked = []
    monkeypatch.setattr("servicebus.cli.workflows.sys", Mock(**{"stdin.isatty.return_value": terminal}))
    monkeypatch.setattr("servicebus.cli.printing.agreed", asked.append)
    about = ("--bus", "shop:bus", "A-17", "--reason", "x")
    assert (cli("workflows", "settle", *about, "rejected", "--actor", "night").returncode, asked) == (0, [])
    work("A-17")

    closed = cli("workflows", "close", *about)

    moved = "checkout 'A-17' is now at step reserve, after a settle of step charge by 'night'."
    if terminal:
        assert (closed.returncode, asked, len(work("A-17")[0].actions)) == (1, [moved], 1)
    else:
        assert (closed.returncode, asked) == (0, [])
        assert f"Warning: {moved} Pass --step" in " ".join(closed.stderr.split())
