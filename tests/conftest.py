import sys
from pathlib import Path

import pytest

pytest_plugins = [
    "tests.release.first",
    "tests.servers.mongodb",
    "tests.servers.pgbouncer",
    "tests.servers.postgres",
    "tests.servers.rabbitmq",
    "tests.servers.redis",
    "tests.skips",
    "tests.tiers",
]


@pytest.fixture(autouse=True)
def _unset_django():
    """Left set up, Django would have every later test's worker renew its connections."""
    yield
    if (conf := sys.modules.get("django.conf")) is not None:
        conf.settings._wrapped = conf.empty


@pytest.fixture(autouse=True)
def _no_database_in_the_checkout():
    """A bus with no URLs keeps its sagas in this file, where the next run of the tests would meet them."""
    # With `pytestconfig`, every test would have `request`, and tiers.py would mark too many as slow.
    database = Path(__file__).parents[1] / "servicebus.db"
    was_there = database.exists()
    yield
    assert was_there or not database.exists(), (
        f"This test, or one running beside it, made {database}. Give its bus a transport and a store."
    )
