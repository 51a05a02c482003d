"""A Django project, under its own test runner, pytest-django and real workers."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import make_dataclass
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from servicebus import Bus
from servicebus.pipeline.poison import PoisonedMessage
from tests.servers.postgres import Postgres
from tests.test_docs import DJANGO, tokens_of
from tests.waiting import eventually

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGE = "tests.contrib.django_project"
Note, AsyncNote, ThreadNote, Slow, Open, Speak = (
    make_dataclass(name, [("name", str)])
    for name in ("Note", "AsyncNote", "ThreadNote", "Slow", "Open", "Speak")
)
Post = make_dataclass("Post", [("name", str), ("then", str, "")])


class Project(ExitStack):
    def __init__(self, url, folder):
        super().__init__()
        self.url, self.folder, self.sender = url, folder, Bus("sender", transport=url)
        self.database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.removeprefix("sqlite:///")}
        if url.startswith("postgres"):
            parts = conninfo_to_dict(url)
            self.database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.pop("dbname")}
            self.database |= {name.upper(): value for name, value in parts.items()}

    def options(self, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith("SERVICEBUS_")}
        env |= {"DATABASE": json.dumps(self.database), "PYTHONPATH": str(ROOT), **variables}
        return {"cwd": self.folder, "env": env, "text": True}

    def run(self, *arguments, module=f"{PACKAGE}.manage", **variables):
        command = [sys.executable, "-m", module, *arguments]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **self.options(**variables)
        )

    def start_workers(self, *arguments, **variables):
        command = [sys.executable, "-m", f"{PACKAGE}.manage", "servicebus", "run", f"{PACKAGE}.ledger"]
        process = self.enter_context(subprocess.Popen([*command, *arguments], **self.options(**variables)))
        self.callback(process.terminate)
        return process

    async def start(self, *arguments, **variables):
        assert (done := self.run("migrate", "--run-syncdb")).returncode == 0, done.stdout
        async with Bus("ledger", transport=self.url):
            return self.start_workers(*arguments, **variables)

    def query(self, sql):
        if self.url.startswith("sqlite"):
            with closing(sqlite3.connect(self.database["NAME"], timeout=30)) as db:
                return [value for (value,) in db.execute(sql)]
        with psycopg.connect(self.url) as db:
            return [value for (value,) in db.execute(sql)]

    def names(self):
        return sorted(self.query("SELECT name FROM entries"))

    async def send(self, *messages, ids=False):
        async with self.sender:
            for message in messages:
                await self.sender.send(message, to="ledger", message_id=message.name if ids else None)

    async def parked(self):
        async with self.sender.transport.connect() as wire, wire.browse("errors") as entries:
            found = [PoisonedMessage(it.envelope) async for it in entries]
        return {json.loads(it.envelope.body)["Name"]: it.reason for it in found}

    def is_done(self):

        return self.query("SELECT count(*) FROM servicebus_messages WHERE queue LIKE 'ledger%'") == [0]


@pytest.fixture(params=["sqlite", "postgres"])
def project(request, tmp_path):
    url = f"sqlite:///{tmp_path}/real.db"
    with Project(
        request.getfixturevalue("postgres_url") if request.param == "postgres" else url, tmp_path
    ) as it:
        yield it


on_postgres = pytest.mark.parametrize("project", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("project", ["sqlite"], indirect=True)


def assert_untouched(project):
    assert list(project.folder.glob("*.db*")) == []
    if project.url.startswith("postgres"):
        assert project.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


@pytest.mark.parametrize("options", [(), ("--parallel", "2")])
def test_djangos_runner_leaves_the_real_database_untouched(project, options):
    done = project.run("test", f"{PACKAGE}.cases", "--noinput", *options)

    assert (done.returncode, "Ran 14 tests" in done.stdout, "Traceback" in done.stdout) == (0, True, False), (
        done.stdout
    )
    assert_untouched(project)


def test_pytest_django_does_too(project):
    project.database["TEST"] = {"NAME": "on_disk.sqlite3"} if project.url.startswith("sqlite") else {}
    cases = ROOT / "tests/contrib/django_project/cases.py"

    done = project.run(
        cases, "-c", os.devnull, "-p", "no:cacheprovider", "--ds", f"{PACKAGE}.settings", module="pytest"
    )

    assert (done.returncode, "15 passed in" in done.stdout) == (0, True), done.stdout
    assert_untouched(project)


def test_the_manuals_project_and_the_sample_pass_their_tests(tmp_path):
    (tmp_path / "shop").mkdir()
    for block in (it for it in tokens_of(DJANGO) if it.info.startswith("py")):
        (tmp_path / block.info.split()[1]).write_text(block.content)
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "settings.py").write_text(
        f"from {PACKAGE}.settings import *\nINSTALLED_APPS[0], ROOT_URLCONF = 'shop', 'shop.urls'"
    )
    project = Project(f"sqlite:///{tmp_path}/real.db", tmp_path)

    for done, count in (
        (project.run("test", "--settings", "settings", module="django"), "1 test"),
        (project.run("test", "samples.django_shop", module="samples.django_shop"), "2 tests"),
    ):
        assert (done.returncode, f"Ran {count} in" in done.stdout) == (0, True), done.stdout
    assert_untouched(project)


async def test_a_def_handlers_rows_mark_and_sends_commit_together_or_not_at_all(project):
    await project.start()
    failing = {
        "raise": "after its write",
        "mark for rollback": "marked for rollback",
        "catch an error": "marked for rollback",
        "commit": "forbidden when an 'atomic' block is active",
        "close": "marked for rollback",
    }
    sound = ["", "catch an error around a savepoint", "note the commit"]
    posts = [Post(then or "plain", then) for then in (*failing, *sound)]

    await project.send(*posts, *posts[len(failing) :], Open("a"), Open("a"), ids=True)

    await eventually(lambda: len(project.names()) >= 8 and project.is_done())
    kept = [then or "plain" for then in sound]
    assert project.names() == sorted(
        [*kept, *(f"posted {it}" for it in kept), "committed Post de", "opened a"]
    )
    parked = await project.parked()
    assert {name: text for name, text in failing.items() if text in parked[name]} == failing, parked
    assert len(parked) == len(failing)

    done = project.run(
        "servicebus", "sagas", "cancel", "a", "--reason", "closed", "--bus", f"{PACKAGE}.ledger"
    )
    assert (done.returncode, "closed" in project.names()) == (0, True), done.stdout


async def test_a_block_that_is_left_open_fails_its_message_and_takes_no_other_with_it(project):
    await project.start(THREADS="1")

    await project.send(Note("left open"), Post("unclosed", "leave a block open"), Post("a"), Note("b"))

    await eventually(project.is_done)
    assert project.names() == ["a", "b", "posted a"]
    parked = await project.parked()
    assert {name for name, reason in parked.items() if "atomic() block" in reason} == {
        "left open",
        "unclosed",
    }


async def test_a_callback_that_fails_after_the_commit_is_logged_and_parks_nothing(project, capfd):
    await project.start()

    await project.send(Post("a", "fail after the commit"))

    await eventually(project.is_done)
    assert await project.parked() == {}
    await eventually(lambda: project.names() == ["a", "posted a"])
    assert "ZeroDivisionError" in capfd.readouterr().err


@on_sqlite
async def test_a_def_handlers_coroutine_cannot_hold_up_the_workers_loop(project):
    await project.start()

    await project.send(Post("a", "await"))

    await eventually(lambda: len(project.names()) == 3)
    assert project.names() == ["a", "its own loop", "posted a"]


@on_sqlite
def test_djangos_own_options_may_come_last(project):
    options = ("--settings", f"{PACKAGE}.settings", f"--pythonpath={ROOT}")

    done = project.run("servicebus", "doctor", f"{PACKAGE}.ledger", *options)

    assert "Its handlers and sagas fit together" in done.stdout, done.stdout


@on_postgres
async def test_a_handler_that_timed_out_commits_nothing_when_it_returns(project):
    await project.start(THREADS="2")
    await project.send(Slow("late"))
    assert "ran past its timeout" in (await eventually(project.parked))["late"]

    await project.send(Note("release"), *(Post(str(n)) for n in range(20)))

    await eventually(lambda: len(project.names()) >= 41)
    assert "late" not in project.names()
    open_ones = (
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"
    )
    await eventually(lambda: not project.query(open_ones))


@on_sqlite
async def test_djangos_language_follows_a_message_into_its_thread_and_back(project):
    await project.start()

    await project.send(Speak("a"))

    await eventually(lambda: len(project.names()) == 2)
    assert project.names() == ["handler de", "middleware fr"]


@on_postgres
async def test_a_deadlock_spends_no_attempt(project):
    await project.start()

    await project.send(Post("a", "lock 1 2"), Post("b", "lock 2 1"))

    await eventually(lambda: project.names() == ["a", "b", "posted a", "posted b"])


@on_postgres
@pytest.mark.parametrize("settings", [{}, {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}])
async def test_connections_that_the_server_dropped_are_renewed(project, settings):
    project.database |= settings
    await project.start()
    kinds = (Note, AsyncNote, ThreadNote, Open)

    for round in (1, 2):
        await project.send(*(kind(f"{kind.__name__} {round} {n}") for kind in kinds for n in range(10)))
        await eventually(lambda: len(project.names()) == 40 * round)  # noqa: B023
        await eventually(project.is_done)
        project.query(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )

    assert await project.parked() == {}


def test_a_database_that_would_never_commit_is_refused(project):
    project.database["AUTOCOMMIT"] = False

    done = project.run("servicebus", "run", f"{PACKAGE}.ledger")

    assert (done.returncode, "has AUTOCOMMIT off" in done.stdout) == (3, True), done.stdout


@pytest.mark.parametrize("server", ["sqlite", "postgres"])
async def test_a_thousand_messages_sent_twice_write_a_thousand_rows_through_kills(server, tmp_path):
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if server == "postgres" else None
        project = stack.enter_context(
            Project(postgres.url() if postgres else f"sqlite:///{tmp_path}/real.db", tmp_path)
        )
        project.database["CONN_MAX_AGE"] = 60
        project.run("migrate", "--run-syncdb")
        posts = [Post(str(number)) for number in range(1000)]
        async with Bus("ledger", transport=project.url):
            await project.send(*posts, *posts, ids=True)

        workers = project.start_workers("--workers", "2")
        await eventually(lambda: len(project.names()) >= 200, within=60)
        workers.send_signal(signal.SIGKILL)
        at_the_kill = len(project.names())
        project.start_workers("--workers", "2")
        await eventually(lambda: len(project.names()) >= at_the_kill + 200, within=60)
        assert len(project.names()) < 2000
        if postgres:
            postgres.kill()
            postgres.start()

        await eventually(lambda: len(project.names()) >= 2000 and project.is_done(), within=120)
        assert project.names() == sorted(name for it in posts for name in (it.name, f"posted {it.name}"))
        assert await project.parked() == {}
