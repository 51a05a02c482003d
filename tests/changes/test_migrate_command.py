"""`servicebus migrate`, and the recipes for moving and restoring a database."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from servicebus import RetryPolicy
from tests.changes import moving_shop as shop
from tests.changes.journey import travel
from tests.cli.conftest import cli, project  # noqa: F401
from tests.field.site import ClockAhead, open_site, saga
from tests.servers.mongodb import ReplicaSet
from tests.servers.postgres import postgres_programs

BUS = "shop_to_move:bus"


@pytest.fixture
def command(cli, tmp_path, monkeypatch):  # noqa: F811
    """The command, on a bus whose default SQLite file has one saga and one queued message."""
    (tmp_path / "shop_to_move.py").write_text(f"from {shop.__name__} import make_shop\nbus = make_shop()")
    monkeypatch.syspath_prepend(tmp_path)
    asyncio.run(use(f"sqlite:///{tmp_path}/servicebus.db"))

    def run(*arguments, **options):
        try:
            return cli("migrate", BUS, *arguments, **options)
        finally:
            sys.modules.pop("shop_to_move", None)

    return run


async def use(url):
    async with shop.make_shop(transport=url, store=url) as bus:
        async with bus.consuming():
            await bus.send(shop.Placed("A-10"))
            await saga(bus, shop.order, "A-10", bool)
        await bus.send(shop.ItemAdded("A-10"))


def run_recipe(project, title, block=0):  # noqa: F811
    pages = (Path(__file__).parents[2] / "docs").glob("changing*.md")
    section = "".join(it.read_text() for it in pages).split(f"## {title}\n")[1].split("\n## ")[0]
    script = re.findall(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[block]
    shutil.copy(shop.__file__, project.path / "orders.py")
    path = f"{Path(sys.executable).parent}:{postgres_programs()}:{project.env['PATH']}"
    env = project.env | {"PATH": path}
    result = subprocess.run(["sh", "-ec", script], cwd=project.path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_shows_what_it_will_do_and_asks(command):
    declined = command("--to-store", "sqlite:///new.db", stdin="n\n")
    assert declined.returncode == 1
    assert "1  records of shop.Order" in declined.stderr
    assert "Nothing was copied." in declined.stderr

    agreed = command("--to-store", "sqlite:///new.db", "--json", "--yes")
    report = json.loads(agreed.stdout)
    assert (report["endpoint"], report["transport"]) == ("shop", None)
    assert report["store"]["counts"]["timeouts"] == report["store"]["counts"]["links"] == 1


def test_it_refuses_what_would_lose_the_sagas(command, postgres_url):
    for arguments, words in {
        (): "nowhere to migrate to",
        ("--to-store", "memory://"): "lives inside one process",
        ("--to-store", "sqlite:///servicebus.db"): "is the store that the bus has now",
        ("--store", "sqlite:///typo.db", "--to-store", "sqlite:///new.db"): "There is no database",
        ("--to-transport", postgres_url): "Add --to-store",
        ("--transport", postgres_url, "--to-transport", "sqlite:///new.db"): "Add --to-store",
    }.items():
        result = command(*arguments, "--yes")
        assert result.returncode in (2, 3)
        assert words in result.stderr


def test_no_password_is_shown_or_stored(command, postgres_url):
    url = re.sub(r"//([^:@]*)(:[^@]*)?@", r"//\1:hunter2@", postgres_url)
    assert "hunter2" in url
    there = command("--to-store", url, "--to-transport", url, "--yes")
    onward = command("--transport", url, "--to-store", "sqlite:///new.db", "--yes")

    assert (there.returncode, onward.returncode) == (0, 0)
    assert "1  records of shop.Order" in onward.stderr
    assert "hunter2" not in there.stdout + there.stderr + onward.stdout + onward.stderr


@pytest.mark.slow
async def test_the_recipe_moves_the_store_and_the_queues(project, postgres_url):  # noqa: F811
    await use(f"sqlite:///{project.path}/servicebus.db")
    project.env["NEW"] = postgres_url

    assert "A-10" in run_recipe(project, "Move databases")

    async with shop.make_shop(transport=postgres_url).consuming() as bus:
        await saga(bus, shop.order, "A-10", lambda data: data.items == 1)


@pytest.mark.slow
async def test_what_the_recipe_says_of_a_restore_is_so(project, postgres_url, sqlite_url):  # noqa: F811
    project.env |= {"SERVICEBUS_STORE": postgres_url, "SERVICEBUS_TRANSPORT": sqlite_url}
    brief = RetryPolicy(wait_for_saga=timedelta(milliseconds=50))

    def worker(hours=0):
        clock = ClockAhead(hours * shop.HOUR)
        return shop.make_shop(transport=sqlite_url, store=postgres_url, clock=clock, retry=brief).consuming()

    async def add(bus, key, id, items):
        await bus.send(shop.ItemAdded(key), message_id=id)
        await saga(bus, shop.order, key, lambda data: data.items == items)

    async with open_site(sqlite_url, postgres_url) as site:
        await site.connection.declare("notes")
        async with worker() as bus:
            await bus.send(shop.Placed("old"))
            await saga(bus, shop.order, "old", bool)
            await add(bus, "old", "before", 1)
        dump = [Path(postgres_programs(), "pg_dump"), "--format", "custom", "--file", "orders.dump"]
        subprocess.run([*dump, postgres_url], cwd=project.path, check=True)
        async with worker() as bus:
            await add(bus, "old", "since", 2)
        async with worker(hours=2) as bus:
            await site.holds("notes", 1)
            await bus.send(shop.Placed("young"))
            await saga(bus, shop.order, "young", bool)

        listed = run_recipe(project, "Restore a backup")

        assert ("old" in listed.split(), "young" in listed) == (True, False)
        async with worker() as bus:
            assert (await bus.find(shop.order, "old")).items == 1
            await bus.send(shop.ItemAdded("old"), message_id="before")
            await add(bus, "old", "since", 2)
            await bus.send(shop.ItemAdded("young"), message_id="orphan")
            await site.holds("errors", 1)
        async with worker(hours=2):
            await site.holds("notes", 2)
        first, again = await site.messages("notes")
    assert (again.message_id, again.body) == (first.message_id, first.body)
    assert "orphan" in run_recipe(project, "Restore a backup", 1)


@pytest.mark.slow
async def test_sagas_that_move_twice_and_are_killed_halfway_end_as_those_that_stay(
    tmp_path, postgres_url, mongodb
):
    with ReplicaSet() as servers:
        await travel(1000, tmp_path, postgres_url, servers.url("shop"))
