"""This store keeps sagas and timeouts in PostgreSQL, beside the application's own tables."""

from servicebus.errors import ConfigurationError

try:
    from servicebus.stores.postgres.store import PostgresSagaStore
except ImportError as error:
    raise ConfigurationError(
        f"The PostgreSQL store cannot load its driver: {error}. Install servicebus with its `postgres` "
        'extra, or run: pip install "psycopg[binary,pool]"'
    ) from error

__all__ = ["PostgresSagaStore"]
