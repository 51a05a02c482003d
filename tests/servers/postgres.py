"""A private PostgreSQL on loopback. A pytest plugin, and a plain module for benchmarks and fault runs."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.servers.programs import MissingProgram, check_allowed, find_program, free_port, skip_or_fail
from tests.waiting import wait_until


def postgres_programs():
    check_allowed()
    # Debian keeps the server's programs off PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return (debian[-1] if debian else find_program("initdb", "postgresql").resolve()).parent


class Postgres:
    """`with Postgres() as server:` starts it, and removes it and its data afterwards."""

    def __init__(self, *, password=None):
        self.programs = postgres_programs()
        self.port = free_port()
        self.password = password
        self.folder = Path(tempfile.mkdtemp(prefix="servicebus-postgres-"))
        self.process = None
        self._original = None
        self._is_standby = False
        # It refuses to run as root.
        self._as_user = {"cwd": self.folder, "user": "nobody" if os.getuid() == 0 else None}

    def __enter__(self):
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()

    def url(self, database="postgres"):
        login = "postgres" if self.password is None else f"postgres:{self.password}"
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True, connect_timeout=5) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def restored_copy(self):
        """A server, not yet started, on a backup of this one's files."""
        copy = Postgres(password=self.password)
        copy._original = self
        return copy

    def standby(self, port):
        """A server, not yet started, that follows this one."""
        copy = self.restored_copy()
        copy.port, copy._is_standby = port, True
        return copy

    def new_database(self):
        name = f"test_{uuid.uuid4().hex[:12]}"
        self.execute(f"CREATE DATABASE {name}")
        return name

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        command = [
            *(self.programs / "postgres", "-D", self.folder / "data", "-p", str(self.port)),
            *("-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories="),
            *("-c", "max_connections=200"),
        ]
        with (self.folder / "postgres.log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_user)
        wait_until(self._answers, within=90)

    def stop(self):
        if self.running:
            self.process.send_signal(signal.SIGINT)
            self.process.wait(60)

    def kill(self):
        """As a power cut would, to every one of its processes."""
        if self.running:
            self.process.send_signal(signal.SIGSTOP)
            children = psutil.Process(self.process.pid).children()
            for process in (*children, self.process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait(60)
            wait_until(lambda: not any(map(_alive, children)), within=30)

    def close(self):
        # Unlike a kill, this gives its shared memory back. Unlike a stop, it does not wait for the disk.
        if self.running:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(60)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _initialise(self):
        (self.folder / "password").write_text(self.password or "unused")
        if self._as_user["user"]:
            shutil.chown(self.folder, self._as_user["user"])
        if self._original:
            backup = [self.programs / "pg_basebackup", "-D", self.folder / "data", "-d", self._original.url()]
            backup += ["--write-recovery-conf"] if self._is_standby else []
            subprocess.run([*backup, "--checkpoint=fast", "--no-sync"], check=True, **self._as_user)
            return
        command = [
            *(self.programs / "initdb", "-D", self.folder / "data", "-U", "postgres", "--no-sync"),
            *("--encoding", "UTF8", "--locale", "C", "--pwfile", self.folder / "password"),
            *("--auth", "scram-sha-256" if self.password else "trust"),
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as_user)

    def _answers(self):
        assert self.running, f"postgres exited:\n{(self.folder / 'postgres.log').read_text()[-3000:]}"
        try:
            self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True


class SynchronousPair:
    """A primary, whose commits wait for its standby. They stay on the same two ports, whichever is which."""

    def __enter__(self):
        with ExitStack() as self._servers:
            self.primary = self._servers.enter_context(Postgres())
            self.primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            self.primary.execute("ALTER SYSTEM SET wal_keep_size = '256MB'")
            self.primary.execute("SELECT pg_reload_conf()")
            self._add_standby(free_port())
            self._servers = self._servers.pop_all()
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in (self.primary, self.standby))
        self.url = f"postgresql://postgres@{hosts}/postgres"
        return self

    def __exit__(self, *exc_info):
        self._servers.close()

    def promote(self):
        """The primary is dead. Its files are thrown away, and a new standby takes its port."""
        lost, self.primary = self.primary, self.standby
        assert not lost.running
        lost.close()
        assert self.primary.execute("SELECT pg_promote()") == [(True,)]
        self._add_standby(lost.port)

    def _add_standby(self, port):
        self.standby = self._servers.enter_context(self.primary.standby(port))
        in_step = "SELECT true FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'"
        wait_until(lambda: self.primary.execute(in_step), within=90)


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share. One that stops or kills a server starts its own."""
    try:
        server = Postgres()
    except MissingProgram as missing:
        skip_or_fail(missing)
    with server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    name = postgres.new_database()
    yield postgres.url(name)
    postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")
