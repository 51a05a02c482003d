"""Which tests `make test` leaves to `make test-all`: those that are marked `slow`, here or by hand."""

import re

import pytest

from tests.servers import programs

QUICK = "not slow"

_SERVER_FIXTURES = {
    *("mongodb", "sharded_mongodb", "replica_set", "replicas"),
    *("postgres", "pgbouncer", "rabbitmq", "rabbitmq_3", "start_redis", "node_modules"),
    "first_release",
}
# A parametrised fixture asks for its server only as it runs, so the parameter has to name it.
_SERVER_PARAMETER = re.compile(
    r"mongo(?!mock)|motor|postgres|psycopg|pgbouncer|redis|rabbit|amqp", re.IGNORECASE
)
# Begun last, one of these would keep the whole run waiting for it.
_LONGEST = (
    "release/test_upgrade",
    "samples/test_checkout",
    "workers/",
    "hosting/",
    "test_packaging",
    "demo/",
    "simulation/",
    "workflows/search/",
    "stores/test_mongo_contract",
    "transports/test_rabbitmq_",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: starts a server or a browser, or takes seconds")
    programs.forbidden = config.option.markexpr == QUICK


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(needs_a_server, items):
        item.add_marker("slow")
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(_LONGEST))


def needs_a_server(item):
    if not _SERVER_FIXTURES.isdisjoint(item.fixturenames):
        return True
    parameters = item.callspec.id if hasattr(item, "callspec") else ""
    return "request" in item.fixturenames and _SERVER_PARAMETER.search(parameters) is not None


def pytest_terminal_summary(terminalreporter, config):
    if config.option.markexpr == QUICK:
        terminalreporter.write_line(
            "Left out: real servers, the browser, packaging, chaos and long runs. `make test-all` has them."
        )
