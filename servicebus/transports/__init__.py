"""These transports ship with servicebus. Each loads its driver when it is first named."""

from importlib import import_module
from typing import TYPE_CHECKING

from servicebus.drivers.urls import read_url, redact
from servicebus.errors import ConfigurationError
from servicebus.ports.transport import ITransport

__all__ = ["InMemoryTransport", "PostgresTransport", "RabbitMqTransport", "RedisTransport", "SqliteTransport"]

_MODULES = {
    "InMemoryTransport": "memory",
    "PostgresTransport": "postgres",
    "RabbitMqTransport": "rabbitmq",
    "RedisTransport": "redis",
    "SqliteTransport": "sqlite",
}

if TYPE_CHECKING:
    from servicebus.transports.memory import InMemoryTransport
    from servicebus.transports.postgres import PostgresTransport
    from servicebus.transports.rabbitmq import RabbitMqTransport
    from servicebus.transports.redis import RedisTransport
    from servicebus.transports.sqlite import SqliteTransport
else:

    def __getattr__(name: str) -> type:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def transport_from_url(url: str) -> ITransport:
    """Make a new transport, without any I/O. Two `memory://` URLs share nothing."""
    scheme, url = read_url(url)
    match scheme:
        case "memory":
            from servicebus.transports.memory import InMemoryTransport

            return InMemoryTransport()
        case "sqlite":
            from servicebus.drivers.sqlite import path_from_url
            from servicebus.transports.sqlite import SqliteTransport

            return SqliteTransport(path_from_url(url))
        case "postgresql" | "postgres":
            from servicebus.transports.postgres import PostgresTransport

            return PostgresTransport(url)
        case "amqp" | "amqps":
            from servicebus.transports.rabbitmq import RabbitMqTransport

            return RabbitMqTransport(url)
        case "redis" | "rediss":
            from servicebus.transports.redis import RedisTransport

            return RedisTransport(url)
    # Without a scheme there is no telling which part is the password.
    shown = redact(url) if scheme else redact(f"://{url.rpartition('@')[2]}")[3:]
    raise ConfigurationError(
        f"The transport URL {shown!r} has no known scheme. "
        "Start it with postgresql://, amqp://, amqps://, redis://, rediss://, sqlite:/// or memory://."
    )
