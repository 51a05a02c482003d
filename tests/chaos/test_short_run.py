import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers.postgres import postgres_programs
from tests.servers.programs import MissingProgram, find_program, skip_or_fail

pytestmark = pytest.mark.slow

# The cluster's six servers take too long to start, and are left to `make chaos`.
STACKS = ["sqlite", "rabbitmq+mongodb", "redis+postgresql"]


@pytest.mark.timeout(900)
def test_the_books_are_right_after_one_fault_of_each_kind():
    try:
        find_program("rabbitmq-server", "rabbitmq-server")
        find_program("mongod", "mongodb")
        find_program("redis-server", "redis-server")
        postgres_programs()
    except MissingProgram as missing:
        skip_or_fail(missing)

    command = [sys.executable, "-m", "tests.chaos", "--seed=1", *(f"--stack={stack}" for stack in STACKS)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
