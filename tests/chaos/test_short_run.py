import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.servers.mongodb import c_compiler
from tests.servers.postgres import postgres_programs
from tests.servers.programs import MissingProgram, find_program, skip_or_fail

pytestmark = pytest.mark.slow

SLOW_FAULTS = {
    "hung saga",
    "hung saga and SIGKILL",
    "rolling deploy",
    "overlap",
    "silent partition from the broker",
    "silent partition from the store",
    "clock skew",
}
# Each stack meets all its quick faults, and the slow ones that fit while RabbitMQ's many faults go on.
# The other stacks and faults are left to `make chaos`.
STACKS = {
    "sqlite": {"hung saga and SIGKILL", "rolling deploy"},
    "postgresql-with-standby": set(),
    "rabbitmq+mongodb": set(),
    "redis+postgresql": {"overlap", "silent partition from the store"},
}


def run_chaos(stack):
    left_out = [f"--without={fault}" for fault in SLOW_FAULTS - STACKS[stack]]
    command = [sys.executable, "-m", "tests.chaos", "--seed=1", f"--stack={stack}", *left_out]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.timeout(1000)
def test_the_books_are_right_and_the_canaries_on_time():
    try:
        find_program("rabbitmq-server", "rabbitmq-server")
        find_program("mongod", "mongodb")
        find_program("redis-server", "redis-server")
        postgres_programs()
        c_compiler()
    except MissingProgram as missing:
        skip_or_fail(missing)

    with ThreadPoolExecutor(len(STACKS)) as threads:
        failed = [done for done in threads.map(run_chaos, STACKS) if done.returncode]

    assert not failed, "\n".join(done.stdout + done.stderr for done in failed)
