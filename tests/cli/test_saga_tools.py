"""`sagas history`, `signal`, `cancel`, `replay` and searches; `diagram`; `doctor`."""

import asyncio
import json
import re

import pytest

from tests.cli import shop
from tests.hosting.project import assert_one_line
from tests.servers.programs import free_port
from tests.waiting import eventually

NAME = "tests.cli.shop:bus"
BUS = ("--bus", NAME)


@pytest.fixture(autouse=True)
def sagas(cli, monkeypatch):
    monkeypatch.setattr(shop, "bus", shop.new_bus(), raising=False)

    async def start():
        async with shop.new_bus().consuming() as bus:
            for key in ("A-1", "A-2", "both"):
                await bus.send(shop.Placed(key, 30))
            for key in ("R-1", "both"):
                await bus.send(shop.Asked(key))

            async def all_started():
                return len(await bus.store.list_sagas(status="running", limit=9)) == 5

            await eventually(all_started)

    asyncio.run(start())


def test_a_signal_is_applied_once_and_shows_in_the_history_and_the_result(cli):
    once = ("sagas", "signal", "R-1", "approve", "--idempotency-key", "t", *BUS)
    assert [cli.json(*once)["applied"] for _ in range(2)] == [True, False]
    assert "Delayed messages" in cli("sagas", "show", "R-1").stdout
    assert_one_line(cli("sagas", "signal", "R-1", "aprove", *BUS), 2, "approve")
    assert_one_line(cli("sagas", "signal", "R-1", "approve", '{"cents": []}', *BUS), 2, "cents")
    assert_one_line(cli("sagas", "signal", "R-9", "approve", *BUS), 5, "'R-9'")

    assert cli("sagas", "signal", "R-1", "approve", '{"cents": 7}', *BUS).returncode == 0

    history = cli("sagas", "history", "R-1").stdout
    assert re.findall(r"^(\d)\. .*: (\w+)$", history, re.M) == [
        ("1", "running"),
        ("2", "running"),
        ("3", "completed"),
    ]
    assert "cents: 0 -> 7" in history
    assert "to pay;ments due" in history
    marker = cli.json("sagas", "history", "R-1", "--limit", "2")["next"]
    assert [it["version"] for it in cli.json("sagas", "history", "R-1", "--before", marker)["entries"]] == [1]
    assert '"paid": 7' in cli("sagas", "show", "R-1").stdout


def test_cancel_keeps_its_reason_as_text(cli):
    cancel = ("sagas", "cancel", "both", "--reason", "Twice\x1b[2J", *BUS)
    assert_one_line(cli(*cancel), 2, "orders.Order, orders.Refund")

    for saga in ("Order", "Refund"):
        assert [cli.json(*cancel, "--type", saga)["applied"] for _ in range(2)] == [True, False]

    shown = cli("sagas", "show", "both").stdout + cli("sagas", "history", "both", "--type", "Refund").stdout
    assert len(re.findall(r"Reason +Twice", shown)) == 2
    assert "\x1b" not in shown


def test_replay_finds_changed_code_and_asks_before_it_runs_a_process(cli, monkeypatch):
    assert cli("sagas", "replay", "R-1", *BUS).returncode == 0
    assert "Nothing was replayed" in cli("sagas", "replay", "A-1", *BUS).stderr
    assert cli("sagas", "replay", "A-1", *BUS, stdin="y\n").returncode == 0
    monkeypatch.setattr(shop, "FEE", 1)

    result = cli("sagas", "replay", "A-1", "--yes", "--json", *BUS)

    assert (result.returncode, json.loads(result.stdout)["difference"]["what"]) == (1, "state")
    assert cli.json("sagas", "show", "A-1")[0]["state"] == {"total": 30}


def test_a_search_by_key_or_age(cli):
    def keys(*options):
        return sorted(it["key"] for it in cli.json("sagas", "list", *BUS, *options)["sagas"])

    assert keys("--key", "A-") == ["A-1", "A-2"]
    assert keys("--newer-than", "1h 30m", "--type", "Refund") == ["R-1", "both"]
    assert keys("--older-than", "1h") == keys("--older-than", "9" * 30 + "w") == []
    assert len(keys("--older-than", "0s", "--status", "open")) == 5
    assert cli("sagas", "list", "--older-than", "5", *BUS).returncode == 2
    assert_one_line(cli("sagas", "list", "--key", "A-"), 2, "--bus")


def test_a_definition_is_drawn_as_it_is_declared(cli):
    assert_one_line(cli("diagram", NAME), 2, "Order, Refund, checkout")
    assert cli("diagram", NAME, "Order").stdout.splitlines() == [
        "flowchart LR",
        '    saga(["Order"])',
        '    in0["Order#34;#93;#59; #60;Placed#62;"] ==>|"starts: Order.placed"| saga',
        '    in1["Overdue"] -.->|"timeout: Order.overdue"| saga',
    ]
    refund, checkout = (cli("diagram", NAME, name).stdout for name in ("Refund", "checkout"))
    assert "can be undone" in refund
    assert '[/"approve"/]' in refund
    assert 'step1 -.->|"rejected"| undo0' in checkout
    assert "undo1" not in checkout


def test_a_history_is_drawn_in_order(cli):
    cli("sagas", "cancel", "R-1", "--reason", "No", *BUS)

    lines = [line.strip() for line in cli("diagram", NAME, "--key", "R-1").stdout.splitlines()]

    arrows = [line.partition(",")[0] for line in lines if "->>" in line or "--)" in line]
    assert arrows == ["bus->>saga: 1. Asked", "saga--)queue0: Amount", "bus->>saga: 2. ServiceBus.Cancel"]
    assert "participant queue0 as pay#59;ments" in lines


def test_doctors_exit_code_tells_the_worst_finding(cli, start_redis, postgres_url):
    server = start_redis()
    assert (
        cli(
            "send", "Asked", '{"key": "k"}', *BUS, "--transport", server.url, "--store", postgres_url
        ).returncode
        == 0
    )
    assert cli("sagas", "list", "--store", postgres_url).returncode == 0
    well = ("doctor", "--transport", server.url, "--store", postgres_url)
    assert "Nothing reads the queue" in cli(*well).stdout
    assert cli("endpoints", "retire", shop.bus.name, "--yes", *well[1:]).returncode == 0

    assert (cli(*well).returncode, cli.json(*well)["warnings"]) == (0, 0)
    server.client.config_set("appendfsync", "no")
    assert (cli(*well).returncode, cli.json(*well)["warnings"]) == (1, 1)
    assert "Set appendfsync always." in cli(*well).stdout
    server.client.set("servicebus:format", "2")
    assert cli(*well).returncode == 3
    assert (
        cli(
            "doctor", NAME, "--store", postgres_url, "--transport", f"redis://127.0.0.1:{free_port()}"
        ).returncode
        == 4
    )
