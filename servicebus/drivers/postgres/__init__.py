"""The PostgreSQL store and transport share this code, which reaches the server."""

from servicebus.errors import ConfigurationError

try:
    import psycopg  # noqa: F401
    import psycopg_pool  # noqa: F401
except ImportError as error:
    raise ConfigurationError(
        f"servicebus cannot load its PostgreSQL driver: {error}. Install servicebus with its `postgres` "
        'extra, or run: pip install "psycopg[binary,pool]"'
    ) from error
