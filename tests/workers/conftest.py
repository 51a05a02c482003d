import pytest

from tests.hosting.project import project_in
from tests.workers import app as counting
from tests.workers.stack import Stack


@pytest.fixture
def app():
    """The module that the workers run."""
    return counting


@pytest.fixture(params=["sqlite", "postgresql", "rabbitmq+mongodb", "redis+postgresql"])
async def stack(request, tmp_path, app):
    if request.param == "sqlite":
        transport = store = f"sqlite:///{tmp_path}/bus.db"
    elif request.param == "postgresql":
        transport = store = request.getfixturevalue("postgres_url")
    elif request.param == "redis+postgresql":
        transport = f"{request.getfixturevalue('redis_url')}?lease=1"
        store = request.getfixturevalue("postgres_url")
    else:
        transport, store = request.getfixturevalue("amqp_url"), request.getfixturevalue("mongo_url")
    with project_in(tmp_path) as project:
        async with Stack(project, transport, store, app) as stack:
            yield stack
