import itertools

import pytest

from tests.outbox.callers import KINDS, query
from tests.servers.mongodb import ReplicaSet, fresh_name
from tests.servers.programs import MissingProgram, skip_or_fail


@pytest.fixture(scope="session")
def replicas():
    try:
        servers = ReplicaSet()
    except MissingProgram as missing:
        skip_or_fail(missing)
    with servers:
        yield servers


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def new_database(request, tmp_path):
    """Makes an application's database, which servicebus has never seen."""
    numbers = itertools.count()

    def make(server):
        if server == "mongo":
            return request.getfixturevalue("replicas").url(fresh_name())
        if server == "sqlite":
            url = f"sqlite:///{tmp_path}/app{next(numbers)}.db"
        else:
            postgres = request.getfixturevalue("postgres")
            url = postgres.url(postgres.new_database())
        if server == "pgbouncer":
            url = request.getfixturevalue("pgbouncer").before(url)
        query(url, "CREATE TABLE orders (id TEXT PRIMARY KEY)")
        return url

    return make


@pytest.fixture
def url(kind, new_database):
    return new_database(kind.server)
