"""The store and the transport each have a part of the schema, which is made and versioned by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.drivers.postgres.location import Location, locate, search_path_of
from servicebus.drivers.postgres.permissions import missing_grants
from servicebus.drivers.postgres.poolers import set_for_transaction
from servicebus.drivers.postgres.pools import ConnectionSource
from servicebus.drivers.postgres.statements import fetch
from servicebus.errors import ConfigurationError, StoredFormatError

DURABLY: Final = """set_config(
    'synchronous_commit', coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true
)"""
"""It makes this transaction's commit wait for the disk, and leaves a setting that already does."""

_VERSIONS: Final = (
    "CREATE TABLE IF NOT EXISTS servicebus_schema (part text PRIMARY KEY, version integer NOT NULL)"
)
_INSTALLED: Final = "SELECT version FROM servicebus_schema WHERE part = %s"
_MISSING: Final = """
    SELECT unnest(%s::name[]) EXCEPT (
        SELECT relname FROM pg_class WHERE relnamespace = %s::text::regnamespace
        UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = %s::text::regnamespace
    ) ORDER BY 1"""
_LOCK: Final = int.from_bytes(b"servbus")


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    holds: str
    """This names one of the things that its tables hold, such as "saga"."""
    version: int
    statements: str
    rights: Mapping[str, Sequence[str]]
    """A worker needs these on each table."""
    functions: Sequence[str]

    async def find(self, connection: AsyncConnection[Any], search_path: str) -> Location | None:
        """Find the tables, if they have been made. Raise if they or the database cannot be used."""
        [(encoding,)] = await fetch(connection, "SELECT current_setting('server_encoding')")
        if encoding != "UTF8":
            raise ConfigurationError(
                f"The PostgreSQL database has the encoding {encoding}, which cannot hold every message. "
                "Use one that was created with ENCODING 'UTF8'."
            )
        location = await locate(connection, search_path)
        return location if location and await self._is_installed(connection, location) else None

    async def install(self, source: ConnectionSource) -> Location:
        """Make what is missing. Any number of workers may do so at once. If nothing is, this only reads."""
        async with source.for_start_up() as connection:
            search_path = await search_path_of(source, connection)
            location = await self.find(connection, search_path) or await self._make(connection, search_path)
        source.starting = False
        return location

    async def missing_grants(self, connection: AsyncConnection[Any], location: Location) -> list[str]:
        return await missing_grants(connection, location, self.rights, self.functions)

    async def check_rights(self, source: ConnectionSource, location: Location, endpoint: str) -> None:
        async with source.for_start_up() as connection:
            remedies = await self.missing_grants(connection, location)
        if remedies:
            raise ConfigurationError(
                f"{source.server} would not let the worker of {endpoint!r} use the {self.name}'s tables. "
                f"As their owner, run: {' '.join(remedies)}"
            )

    async def _make(self, connection: AsyncConnection[Any], search_path: str) -> Location:
        async with connection.transaction():
            # At a stricter level, a worker that waited for the lock would not see what its holder made.
            await fetch(connection, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            # The other part may be in a later schema of the path, and the two belong together.
            beside = await locate(connection, search_path)
            path = beside.schema if beside else search_path
            await set_for_transaction(connection, {"search_path": path})
            await fetch(connection, f"SELECT pg_advisory_xact_lock({_LOCK}), {DURABLY}")
            await fetch(connection, _VERSIONS)
            location = await locate(connection, path)
            assert location is not None
            if not await self._is_installed(connection, location):
                await fetch(connection, self.statements)
                await fetch(
                    connection, "INSERT INTO servicebus_schema VALUES (%s, %s)", [self.name, self.version]
                )
        return Location(location.schema, search_path)

    async def _is_installed(self, connection: AsyncConnection[Any], location: Location) -> bool:
        found = await fetch(connection, location.qualified(_INSTALLED), [self.name])
        if found and found != [(self.version,)]:
            raise StoredFormatError(
                f"The {self.name}'s tables in PostgreSQL are in format {found[0][0]}, and this release of "
                f"servicebus reads format {self.version}. Upgrade servicebus; "
                "the tables have not been touched."
            )
        names, schema = [*self.rights, *self.functions], location.schema
        if found and (missing := await fetch(connection, _MISSING, [names, schema, schema])):
            raise ConfigurationError(
                f"The {self.name}'s schema in PostgreSQL has lost {', '.join(name for (name,) in missing)}. "
                "Restore that from a backup, or drop every servicebus_ table and function to start afresh."
            )
        return bool(found)
