import pytest

from servicebus.stores import InMemorySagaStore
from servicebus.transports import InMemoryTransport
from tests.field.site import open_site

# Each makes a store or its URL, given the way to get a fixture.
STORES = {
    "memory": lambda fixture: InMemorySagaStore(),
    "sqlite": lambda fixture: fixture("sqlite_url"),
    "mongodb": lambda fixture: fixture("mongo_url"),
    "postgresql": lambda fixture: fixture("postgres_url"),
}
# Each makes a transport and a store that people run together.
STACKS = {
    "memory": lambda fixture: (InMemoryTransport(), InMemorySagaStore()),
    "sqlite": lambda fixture: (fixture("sqlite_url"), fixture("sqlite_url")),
    "postgresql": lambda fixture: (fixture("postgres_url"), fixture("postgres_url")),
    "rabbitmq+mongodb": lambda fixture: (fixture("amqp_url"), fixture("mongo_url")),
    "redis+postgresql": lambda fixture: (fixture("redis_url"), fixture("postgres_url")),
}


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/bus.db"


@pytest.fixture(params=STORES)
def store(request):
    return STORES[request.param](request.getfixturevalue)


@pytest.fixture(params=STACKS)
def addresses(request):
    return STACKS[request.param](request.getfixturevalue)


@pytest.fixture
async def site(addresses):
    async with open_site(*addresses) as site:
        yield site


@pytest.fixture
async def store_site(store):
    """For what depends on the store alone."""
    async with open_site(InMemoryTransport(), store) as site:
        yield site


@pytest.fixture
async def servers(amqp_url, mongo_url):
    async with open_site(amqp_url, mongo_url) as site:
        yield site
