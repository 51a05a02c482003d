"""The brokers and stores to run on. To add one, write a context manager that gives a `Part`, and list it."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from tests.chaos import faults
from tests.chaos.faults import Scene
from tests.servers.mongodb import MongoDb, ReplicaSet, without_yields
from tests.servers.pgbouncer import PgBouncer
from tests.servers.postgres import Postgres, SynchronousPair
from tests.servers.rabbitmq import RabbitMq, cluster
from tests.servers.rabbitmq_clients import Relay
from tests.servers.redis import Redis

# Short, so that the broker gives up on a frozen worker within the fault.
_HEARTBEAT = "heartbeat=3"


@dataclass
class Part:
    """A running broker or store, and what can be done to it."""

    url: str
    faults: dict[str, Callable[[Scene], None]] = field(default_factory=dict)


@contextmanager
def sqlite(folder):
    full_disk = {"full disk": faults.fill_disk} if sys.platform == "linux" else {}
    yield Part(f"sqlite:///{folder}/bank.db", full_disk)


@contextmanager
def rabbitmq(folder):
    with RabbitMq(management=False) as node, Relay(node.url) as relay:
        yield Part(
            f"{relay.url}?{_HEARTBEAT}",
            {"SIGKILL of RabbitMQ": partial(faults.kill_server, node), **_broker_faults(node, [relay])},
        )


@contextmanager
def rabbitmq_cluster(folder):
    with cluster(3, management=False) as nodes, ExitStack() as stack:
        relays = [stack.enter_context(Relay(node.url)) for node in nodes]
        yield Part(
            ";".join(f"{relay.url}?queue_type=quorum&delivery_limit=lifted&{_HEARTBEAT}" for relay in relays),
            {"loss of a RabbitMQ node": partial(faults.lose_node, nodes), **_broker_faults(nodes[0], relays)},
        )


def _network_faults(server, relays):
    return {
        f"cut {server} connections": partial(faults.cut_connections, relays),
        f"silent partition from the {server}": partial(faults.partition, relays),
    }


def _broker_faults(node, relays):
    return {
        **_network_faults("broker", relays),
        "memory alarm": partial(faults.raise_memory_alarm, node),
        "deleted queue": partial(faults.delete_queue, node),
    }


@contextmanager
def redis(folder):
    with Redis() as server, Relay(server.url) as relay:
        yield Part(
            relay.url,
            {
                "SIGKILL of Redis": partial(faults.kill_server, server),
                **_network_faults("broker", [relay]),
            },
        )


@contextmanager
def mongodb(folder):
    with MongoDb(env=without_yields(folder)) as server, Relay(server.url("bank")) as relay:
        yield Part(
            relay.url,
            {
                "SIGKILL of mongod": partial(faults.kill_server, server),
                **_network_faults("store", [relay]),
                "clock skew": faults.skew_clock,
            },
        )


@contextmanager
def replica_set(folder):
    with ReplicaSet(3, env=without_yields(folder)) as replicas:
        yield Part(
            replicas.url("bank"),
            {
                "primary step-down": partial(faults.step_down, replicas),
                "SIGKILL of the primary": partial(faults.kill_primary, replicas),
                "clock skew": faults.skew_clock,
            },
        )


@contextmanager
def postgresql(folder):
    with Postgres() as server, Relay(server.url()) as relay:
        yield Part(
            relay.url,
            {
                "SIGKILL of PostgreSQL": partial(faults.kill_server, server),
                **_network_faults("store", [relay]),
                "clock skew": faults.skew_clock,
            },
        )


@contextmanager
def synchronous_pair(folder):
    with SynchronousPair() as pair:
        yield Part(pair.url, {"failover": partial(faults.fail_over, pair)})


class _Pooler(PgBouncer):
    # It keeps nothing, so a new one on the same port is a restart.
    kill, start = PgBouncer.__exit__, PgBouncer.__enter__


@contextmanager
def _supervised_pooler(server):
    """Version 1.18 exits on some cancel requests. It is then started again, as a service manager would."""

    def watch():
        while not done.wait(0.2):
            if pooler.process.poll() not in (None, -signal.SIGKILL):
                print(
                    f"PgBouncer exited by itself:\n{(pooler.folder / 'log').read_text()[-500:]}", flush=True
                )
                pooler.kill()
                pooler.start()

    done, watcher = threading.Event(), threading.Thread(target=watch)
    # By default it turns clients away for 15 s after PostgreSQL is back, which is half of a canary's time.
    with _Pooler(server, server_login_retry=1) as pooler:
        watcher.start()
        try:
            yield pooler
        finally:
            done.set()
            watcher.join()


@contextmanager
def pgbouncer(folder):
    """In transaction mode, with fewer sessions than the workers have connections."""
    with (
        Postgres() as server,
        _supervised_pooler(server) as pooler,
        Relay(pooler.before(server.url())) as relay,
    ):
        yield Part(
            relay.url,
            {
                "SIGKILL of PostgreSQL": partial(faults.kill_server, server),
                "SIGKILL of PgBouncer": partial(faults.kill_server, pooler),
                **_network_faults("store", [relay]),
                "clock skew": faults.skew_clock,
            },
        )


STACKS = {
    "sqlite": (sqlite,),
    "postgresql": (postgresql,),
    "pgbouncer": (pgbouncer,),
    "postgresql-with-standby": (synchronous_pair,),
    "rabbitmq+mongodb": (rabbitmq, mongodb),
    "rabbitmq+postgresql": (rabbitmq, postgresql),
    "redis+mongodb": (redis, mongodb),
    "redis+postgresql": (redis, postgresql),
    "redis+pgbouncer": (redis, pgbouncer),
    "cluster+replica-set": (rabbitmq_cluster, replica_set),
}
"""A transport and a store, or one part that is both."""


def faults_of(parts):
    """All that can be done to a running stack. Kills come early, so their leases run out during the rest."""
    return {
        "SIGKILL of workers": faults.kill_workers,
        "overlap": partial(faults.overlap, parts),
        "hung saga and SIGKILL": faults.kill_beside_hung_saga,
        "SIGSTOP of a worker": faults.freeze_worker,
        "hung saga": faults.hang_saga,
        "rolling deploy": faults.deploy,
        **{name: fault for part in parts for name, fault in part.faults.items()},
    }
