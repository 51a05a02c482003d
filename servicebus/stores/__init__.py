"""Each shipped saga store loads its driver when it is first named."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from servicebus.drivers.urls import read_url
from servicebus.errors import ConfigurationError
from servicebus.ports.store import ISagaStore

__all__ = ["InMemorySagaStore", "MongoSagaStore", "PostgresSagaStore", "SqliteSagaStore"]

_MODULES = {
    "InMemorySagaStore": "memory",
    "MongoSagaStore": "mongodb",
    "PostgresSagaStore": "postgres",
    "SqliteSagaStore": "sqlite",
}


def _load(name: str) -> Callable[..., ISagaStore]:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    store: Callable[..., ISagaStore] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return store


if TYPE_CHECKING:
    from servicebus.stores.memory import InMemorySagaStore
    from servicebus.stores.mongodb import MongoSagaStore
    from servicebus.stores.postgres import PostgresSagaStore
    from servicebus.stores.sqlite import SqliteSagaStore
else:
    __getattr__ = _load


def store_from_url(url: str) -> ISagaStore:
    """Give the store that the URL names, not yet open."""
    scheme, url = read_url(url)
    match scheme:
        case "memory":
            return _load("InMemorySagaStore")()
        case "sqlite":
            from servicebus.drivers.sqlite import path_from_url

            return _load("SqliteSagaStore")(path_from_url(url))
        case "mongodb" | "mongodb+srv":
            return _load("MongoSagaStore")(url)
        case "postgresql" | "postgres":
            return _load("PostgresSagaStore")(url)
    # Only the scheme is shown: in a malformed URL there is no telling which part is the password.
    found = f"the unknown scheme {scheme!r}" if scheme else "no scheme"
    raise ConfigurationError(
        f"The store URL has {found}. "
        "Start it with memory://, sqlite:///, postgresql://, mongodb:// or mongodb+srv://."
    )
