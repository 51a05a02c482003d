import pytest

from tests.hosting.project import project_in

_SERVERS = {"postgres": "postgres_url", "redis": "redis_url", "rabbitmq": "amqp_url"}


@pytest.fixture
def project(tmp_path):
    with project_in(tmp_path) as project:
        yield project


@pytest.fixture(params=["sqlite", *_SERVERS])
def transport_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/queues.db"
    # A name has to be looked up, which takes a thread.
    url = request.getfixturevalue(_SERVERS[request.param])
    return url.replace("127.0.0.1", "localhost") if request.param == "postgres" else url
