import pytest

from servicebus.testing.transport_contract import TransportContract
from servicebus.transports import PostgresTransport


class TestPostgres(TransportContract):
    @pytest.fixture
    def transport(self, postgres_url):
        return PostgresTransport(postgres_url)


class TestThroughPgBouncer(TransportContract):
    @pytest.fixture
    def transport(self, postgres_url, pgbouncer):
        return PostgresTransport(pgbouncer.before(postgres_url))
