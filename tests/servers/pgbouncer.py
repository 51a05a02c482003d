"""A private PgBouncer on loopback, in front of a test's PostgreSQL. Also a pytest plugin."""

import os
import shutil
import socket
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest

from tests.servers.programs import MissingProgram, free_port, skip_or_fail
from tests.waiting import wait_until


class PgBouncer:
    """`with PgBouncer(server) as pooler:` starts it. `settings` are those of pgbouncer.ini."""

    def __init__(self, server, *, databases="*", users=(), **settings):
        # Debian keeps it off a user's PATH.
        self.program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if self.program is None:
            skip_or_fail(MissingProgram("pgbouncer is not installed"))
        self.server = server
        self.port = free_port()
        self._databases = databases
        self._users = ["postgres", *users]
        self._settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": "users.txt",
            "pool_mode": "transaction",
            "max_client_conn": 500,
            "default_pool_size": 10,
            # So that a client's next transaction gets another session even when little is going on.
            "server_round_robin": 1,
            # Each test has a database of its own, whose sessions would add up.
            "server_idle_timeout": 2,
        } | settings

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="servicebus-pgbouncer-"))
        lines = ["[databases]", f"{self._databases} = host=127.0.0.1 port={self.server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self._settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.folder / "users.txt").write_text("".join(f'"{user}" ""\n' for user in self._users))
        # It refuses to run as root.
        user = "nobody" if os.getuid() == 0 else None
        if user:
            shutil.chown(self.folder, user)
        with (self.folder / "log").open("ab") as log:
            command = [self.program, "pgbouncer.ini"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, user=user)
        try:
            wait_until(self._listens)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait(60)
        shutil.rmtree(self.folder, ignore_errors=True)

    def before(self, url):
        """The URL that reaches the same database through the pooler."""
        return url.replace(f":{self.server.port}/", f":{self.port}/")

    def _listens(self):
        assert self.process.poll() is None, f"pgbouncer exited:\n{(self.folder / 'log').read_text()[-3000:]}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(scope="session")
def shared_pgbouncer(postgres):
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture
def pgbouncer(shared_pgbouncer):
    """In transaction mode, before the server that tests share."""
    # Version 1.18 is known to exit on some cancel requests, and that must not fail every later test.
    if (pooler := shared_pgbouncer).process.poll() is not None:
        last_words = (pooler.folder / "log").read_text()[-1500:]
        warnings.warn(f"PgBouncer has exited, and is started again:\n{last_words}", stacklevel=1)
        pooler.__exit__()
        pooler.__enter__()
    return pooler
