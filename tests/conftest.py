import sys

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
