import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.chaos.services import faketime_library
from tests.servers.pgbouncer import PgBouncer
from tests.servers.postgres import postgres_programs
from tests.servers.programs import MissingProgram, find_program, skip_or_fail

pytestmark = pytest.mark.slow

# These take long, so each is met on one stack only.
SHARED_OUT = {
    "sqlite": {"hung saga", "hung saga and SIGKILL", "rolling deploy"},
    "rabbitmq+mongodb": {"silent partition from the broker"},
    "redis+postgresql": {"silent partition from the store", "overlap"},
}
# The cluster's six servers take too long to start, and are left to `make chaos`.
RUNS = {
    **{
        stack: [f"--without={fault}" for fault in {"clock skew"}.union(*SHARED_OUT.values()) - own]
        for stack, own in SHARED_OUT.items()
    },
    "redis+pgbouncer": ["--fault=SIGKILL of PgBouncer", "--fault=clock skew"],
}


def run_chaos(stack):
    command = [sys.executable, "-m", "tests.chaos", "--seed=1", f"--stack={stack}", *RUNS[stack]]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.timeout(1000)
def test_the_books_are_right_and_the_canaries_on_time_after_one_fault_of_each_kind():
    try:
        find_program("rabbitmq-server", "rabbitmq-server")
        find_program("mongod", "mongodb")
        find_program("redis-server", "redis-server")
        postgres_programs()
        faketime_library()
        PgBouncer(server=None)
    except MissingProgram as missing:
        skip_or_fail(missing)

    with ThreadPoolExecutor(len(RUNS)) as threads:
        failed = [done for done in threads.map(run_chaos, RUNS) if done.returncode]

    assert not failed, "\n".join(done.stdout + done.stderr for done in failed)
