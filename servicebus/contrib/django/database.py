"""A bus finds its database in Django's settings."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from servicebus.contrib.django.memory import MemoryOutbox, MemoryStore
from servicebus.contrib.django.sqlite import SqliteStore
from servicebus.errors import ConfigurationError
from servicebus.messages.checks import check_count, check_name
from servicebus.ports.database import AppDatabase
from servicebus.ports.store import ISagaStore
from servicebus.ports.transport import ITransport
from servicebus.transports import InMemoryTransport, SqliteTransport, transport_from_url

_SETTINGS = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}


class DjangoDatabase(AppDatabase):
    """One of Django's databases, to give a `Bus` as its `transport`, `store` or `outbox`.

    The settings are read at each use, so under Django's test runner it is the test database.
    """

    def __init__(self, alias: str = DEFAULT_DB_ALIAS, *, max_connections: int | None = None) -> None:
        self._alias = check_name("A database's alias", alias)
        self._size = None if max_connections is None else check_count("max_connections", max_connections)
        self._found: tuple[Mapping[str, Any], ITransport, ISagaStore] | None = None

    def __repr__(self) -> str:
        return f"DjangoDatabase({self._alias!r})"

    def _as_transport(self) -> ITransport:
        return self._find()[1]

    def _as_store(self) -> ISagaStore:
        return self._find()[2]

    def _find(self) -> tuple[Mapping[str, Any], ITransport, ISagaStore]:
        try:
            aliases = list(settings.DATABASES)
        except ImproperlyConfigured:
            raise ConfigurationError(
                f"{self!r} needs Django's settings, and there are none. Use `python manage.py servicebus`."
            ) from None
        if self._alias not in aliases:
            raise ConfigurationError(f"{self!r} is not in Django's DATABASES. Name one of {aliases}.")
        connection = connections[self._alias]
        if self._found is None or self._found[0] != connection.settings_dict:
            self._found = (dict(connection.settings_dict), *self._make(connection))
        return self._found

    def _make(self, connection: Any) -> tuple[ITransport, ISagaStore]:
        config, alias = connection.settings_dict, self._alias
        if connection.vendor == "postgresql":
            url = _postgres_url(config, self._size)
            transport = transport_from_url(url)  # It is first, since it explains a missing extra.
            from servicebus.contrib.django.postgres import PostgresStore, TestsTransport

            # The test runner cannot drop its database while a connection is open.
            is_for_tests = str(config["NAME"]).startswith(config["TEST"]["NAME"] or "test_")
            store = PostgresStore(url, alias, is_for_tests=is_for_tests)
            return TestsTransport(url) if is_for_tests else transport, store
        if connection.vendor != "sqlite":
            raise ConfigurationError(
                f"{self!r} is {connection.display_name}, and servicebus can share only PostgreSQL or SQLite. "
                "Name another alias, or give the Bus the URL of a store of its own."
            )
        if (name := os.fspath(config["NAME"])) == ":memory:" or "mode=memory" in name:
            return InMemoryTransport(create_queues=True), MemoryStore(alias, MemoryOutbox(alias))
        path = unquote(urlsplit(name).path) if name.startswith("file:") else name
        return SqliteTransport(path), SqliteStore(path, alias)


def _postgres_url(config: Mapping[str, Any], max_connections: int | None) -> str:
    # These are Django's or psycopg's, and mean nothing to the server.
    others = {"assume_role", "isolation_level", "pool", "prepare_threshold", "server_side_binding"}
    options = {
        key: value
        for key, value in config["OPTIONS"].items()
        if key not in others and isinstance(value, str | int | os.PathLike)
    }
    options |= {key: config[name] for name, key in _SETTINGS.items() if config[name]}
    if role := config["OPTIONS"].get("assume_role"):
        options["options"] = f"{options.get('options', '')} -c role=" + role.replace(" ", "\\ ")
    if max_connections is not None:
        options = {"max_connections": max_connections, **options}
    return f"postgresql://?{urlencode(options, quote_via=quote)}"
