"""Private MongoDB servers on loopback. A pytest plugin, and a plain module for benchmarks and fault runs."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest
from pymongo import MongoClient
from pymongo.errors import ConnectionFailure

from tests.servers.programs import MissingProgram, find_program, free_port, skip_or_fail
from tests.waiting import wait_until


def fresh_name():
    return f"test_{uuid.uuid4().hex[:12]}"


@contextmanager
def failing(servers, fail_point, mode="alwaysOn", **data):
    for server in servers:
        server.command("configureFailPoint", fail_point, mode=mode, data=data)
    try:
        yield
    finally:
        for server in servers:
            if server.running:
                server.command("configureFailPoint", fail_point, mode="off")


def c_compiler():
    if found := shutil.which("cc"):
        return found
    raise MissingProgram("The C compiler cc is not on PATH. Install gcc.")


def without_yields(folder):
    """Give an environment in which mongod keeps its core. It needs a C compiler.

    conda-forge builds WiredTiger in diagnostic mode, which calls `sched_yield` about eight times for each
    write in order to provoke races. On full cores, a batch that needs 0.1 s of CPU then takes over 10 s.
    """
    library, code = folder / "no_yield.so", b"int sched_yield(void) { return 0; }"
    subprocess.run([c_compiler(), "-shared", "-fPIC", "-o", library, "-x", "c", "-"], input=code, check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


def _start_together(servers):
    with ThreadPoolExecutor(len(servers)) as threads:
        list(threads.map(lambda server: server.start(), servers))


class _Started:
    """`with` starts it, and removes it and its data afterwards."""

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()


class MongoDb(_Started):
    """One mongod. Unless it is given an `env`, it runs `without_yields` wherever there is a C compiler."""

    program_name = "mongod"

    def __init__(self, *, user=None, password=None, replica_set=None, cache_gb=0.5, options=(), env=None):
        self.program = find_program(self.program_name, "mongodb")
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="servicebus-mongodb-"))
        self.user, self.password = user, password
        self.process = None
        self._env = env or (without_yields(self.folder) if shutil.which("cc") else None)
        self._needs_user = user is not None
        self._options = ["--dbpath", self.folder, "--wiredTigerCacheSizeGB", str(cache_gb), *options]
        self._options += ["--setParameter", "shutdownTimeoutMillisForSignaledShutdown=0"]
        if user:
            self._options += ["--auth"]
        if replica_set:
            self._options += ["--replSet", replica_set, "--oplogSize", "200"]

    def url(self, database=""):
        if self.user is None:
            return f"mongodb://{self.address}/{database}"
        login = f"{self.user}:{quote(self.password, safe='')}"
        return f"mongodb://{login}@{self.address}/{database}?authSource=admin"

    def client(self, **options):
        """A blocking client of this one server."""
        return MongoClient(self.url(), directConnection=True, **options)

    def command(self, *args, **kwargs):
        with self.client() as client:
            return client.admin.command(*args, **kwargs)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        command = [
            *(self.program, "--bind_ip", "127.0.0.1", "--port", str(self.port)),
            *("--nounixsocket", "--quiet", *self._options),
            *("--setParameter", "enableTestCommands=1"),
            *("--setParameter", "diagnosticDataCollectionEnabled=false"),
        ]
        with (self.folder / "mongod.log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)
        wait_until(self._answers, within=90)
        if self._needs_user:
            with MongoClient(self.address) as client:
                client.admin.command("createUser", self.user, pwd=self.password, roles=["root"])
            self._needs_user = False

    def stop(self):
        self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _end(self, how):
        if self.running:
            self.process.send_signal(how)
            self.process.wait(60)

    def _answers(self):
        assert self.running, f"mongod exited:\n{(self.folder / 'mongod.log').read_text()[-3000:]}"
        try:
            with MongoClient(self.address, directConnection=True, serverSelectionTimeoutMS=100) as client:
                return client.admin.command("ping")
        except ConnectionFailure:
            return False


class ReplicaSet(_Started):
    """`size` members, each a `MongoDb` that can be stopped, killed and started again."""

    def __init__(self, size=1, *, name="servicebus", **settings):
        self.name = name
        self.members = [MongoDb(replica_set=name, cache_gb=0.25, **settings) for _ in range(size)]

    @property
    def seeds(self):
        return f"{self.name}/{','.join(member.address for member in self.members)}"

    def url(self, database=""):
        addresses = ",".join(member.address for member in self.members)
        return f"mongodb://{addresses}/{database}?replicaSet={self.name}"

    def client(self, **options):
        return MongoClient(self.url(), **options)

    def start(self):
        _start_together(self.members)
        config = {
            "_id": self.name,
            "members": [{"_id": index, "host": member.address} for index, member in enumerate(self.members)],
            "settings": {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500},
        }
        self.members[0].command("replSetInitiate", config)
        self.primary()

    def primary(self):
        """The member that takes writes, once there is one."""

        def writable():
            running = [member for member in self.members if member.running]
            return next((member for member in running if member.command("hello")["isWritablePrimary"]), None)

        return wait_until(writable, within=60)

    def step_down(self, seconds=1):
        """Force an election. The old primary does not stand for `seconds`."""
        self.primary().command("replSetStepDown", seconds, force=True)

    def close(self):
        for member in self.members:
            member.close()


class _Router(MongoDb):
    program_name = "mongos"

    def __init__(self, config_servers):
        super().__init__()
        self._options = ["--configdb", config_servers.seeds]


class ShardedCluster(_Started):
    """A mongos and two shards. `steady` is one member, and the config server too. `fragile` has three."""

    def __init__(self):
        self.steady = ReplicaSet(1, name="steady", options=["--configsvr"])
        self.fragile = ReplicaSet(3, name="fragile", options=["--shardsvr"])
        self.router = _Router(self.steady)
        self.url, self.client, self.command = self.router.url, self.router.client, self.router.command

    def start(self):
        _start_together([self.steady, self.fragile, self.router])
        self.command("transitionFromDedicatedConfigServer")
        self.command("addShard", self.fragile.seeds)
        self.command("balancerStop")
        for shard in ("config", "fragile"):
            self.command("addShardToZone", shard, zone=shard)
        # Alone, a member waits for its journal's timer before it counts a write as the majority's.
        self.steady.members[0].command("setParameter", journalCommitInterval=2)

    def database(self, *collections, key=None, home="config"):
        """The name of a new database, with these collections over both shards and the rest on `home`."""
        name = fresh_name()
        self.command("enableSharding", name, primaryShard=home)
        for collection in collections:
            self.command("shardCollection", f"{name}.{collection}", key=key or {"_id": "hashed"})
        return name

    def shard_by_hand(self, collection, key, **ranges):
        """Give each named shard, `config` or `fragile`, its range of `_id` or of its hash."""
        for shard, (low, high) in ranges.items():
            self.command("updateZoneKeyRange", collection, min={"_id": low}, max={"_id": high}, zone=shard)
        self.command("shardCollection", collection, key=key)

    def close(self):
        for part in (self.router, self.fragile, self.steady):
            part.close()


@pytest.fixture(scope="session")
def sharded_mongodb():
    """Tests share it, so each leaves all its members running."""
    try:
        cluster = ShardedCluster()
    except MissingProgram as missing:
        skip_or_fail(missing)
    with cluster:
        yield cluster


@pytest.fixture(scope="session")
def mongodb():
    """A standalone that tests share. One that stops or kills a server starts its own."""
    try:
        server = MongoDb()
    except MissingProgram as missing:
        skip_or_fail(missing)
    with server:
        yield server


@pytest.fixture
def mongo_url(mongodb):
    name = fresh_name()
    yield mongodb.url(name)
    with mongodb.client() as client:
        client.drop_database(name)
