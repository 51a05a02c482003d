"""A private Redis on loopback. A pytest plugin, and a plain module for fault runs."""

import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from tests.servers.programs import MissingProgram, find_program, free_port, skip_or_fail
from tests.waiting import wait_until

SAFE = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}


class Redis:
    """`with Redis() as server:` starts it as the manual advises, and removes it and its data afterwards."""

    def __init__(self, settings=None, *, sentinel=False):
        self.program = find_program("redis-server", "redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.sentinel = sentinel
        self.settings = {**({} if sentinel else SAFE), **(settings or {})}
        self.folder = Path(tempfile.mkdtemp(prefix="servicebus-redis-"))
        self.client = redis.Redis.from_url(self.url, password=self.settings.get("requirepass"))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()

    def start(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "dir": self.folder, "save": "", **self.settings}
        options = [text for name, value in settings.items() for text in (f"--{name}", str(value))]
        if self.sentinel:
            (file := self.folder / "sentinel.conf").touch()
            options = [file, *options, "--sentinel"]
        with (self.folder / "redis.log").open("ab") as log:
            self.process = subprocess.Popen([self.program, *options], stdout=log, stderr=log)
        wait_until(self._answers)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait(60)

    def close(self):
        self.client.close()
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _answers(self):
        assert self.process.poll() is None, (
            f"redis exited:\n{(self.folder / 'redis.log').read_text()[-3000:]}"
        )
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


@pytest.fixture
def start_redis():
    """Gives a new server for each call: one starts in a few hundredths of a second."""
    with ExitStack() as stack:

        def start(settings=None, **options):
            try:
                return stack.enter_context(Redis(settings, **options))
            except MissingProgram as missing:
                skip_or_fail(missing)

        yield start


@pytest.fixture
def redis_server(start_redis):
    return start_redis()


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
