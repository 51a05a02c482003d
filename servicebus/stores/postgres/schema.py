"""The store has these tables, and a function that writes to them. Times are milliseconds since 1970, UTC."""

from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.errors import ConfigurationError, StoredFormatError
from servicebus.stores.postgres.location import Location, locate
from servicebus.stores.postgres.poolers import set_for_transaction
from servicebus.stores.postgres.statements import fetch

VERSION: Final = 1

DURABLY: Final = """set_config(
    'synchronous_commit', coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true
)"""
"""It makes this transaction's commit wait for the disk, and leaves a setting that already does."""

# Keys have the "C" collation: it orders as Python does, and no upgrade of the system's locales changes it.
_TABLES: Final = """
    CREATE TABLE servicebus_sagas (
        data_type text COLLATE "C" NOT NULL,
        correlation_id text COLLATE "C" NOT NULL,
        token text NOT NULL,
        -- These six are copied from the document.
        record_id text COLLATE "C",
        status text COLLATE "C",
        created_at bigint,
        effects integer NOT NULL,
        oldest_effect_at bigint,
        expires_at bigint,
        document jsonb NOT NULL CHECK (jsonb_typeof(document) = 'object'),
        verbatim json,
        PRIMARY KEY (data_type, correlation_id)
    );
    CREATE INDEX servicebus_sagas_by_status
        ON servicebus_sagas (status, data_type, correlation_id) WHERE status IS NOT NULL;
    CREATE INDEX servicebus_sagas_by_age
        ON servicebus_sagas (status, data_type, created_at, correlation_id) WHERE created_at IS NOT NULL;
    CREATE INDEX servicebus_sagas_with_effects
        ON servicebus_sagas (data_type, oldest_effect_at) WHERE oldest_effect_at IS NOT NULL;
    CREATE INDEX servicebus_sagas_expiring
        ON servicebus_sagas (data_type, expires_at) WHERE expires_at IS NOT NULL AND effects = 0;

    CREATE TABLE servicebus_marks (
        record_id text COLLATE "C",
        mark text COLLATE "C",
        PRIMARY KEY (record_id, mark)
    );

    CREATE TABLE servicebus_timeouts (
        number bigint GENERATED ALWAYS AS IDENTITY,
        id text COLLATE "C" PRIMARY KEY,
        endpoint text COLLATE "C" NOT NULL,
        due_at bigint NOT NULL,
        available_at bigint NOT NULL,
        claims integer NOT NULL,
        payload text NOT NULL
    );
    CREATE INDEX servicebus_timeouts_available ON servicebus_timeouts (endpoint, available_at, number)"""

# One statement cannot change a row twice, or take the locks of inserts and updates in one order. A loop can.
# Its plans outlive the table's first, empty minutes, so they must not be scans.
_WRITE: Final = f"""
    CREATE FUNCTION servicebus_write(calls jsonb) RETURNS SETOF boolean LANGUAGE plpgsql
    SET enable_seqscan = off SET lock_timeout = 0 AS $$
    DECLARE
        c record;
        deleted_id text;
    BEGIN
        PERFORM {DURABLY};
        -- A locked table is an outage, and is waited for. A locked row must not hold up the rest.
        LOCK servicebus_sagas, servicebus_marks, servicebus_timeouts IN ROW EXCLUSIVE MODE;
        SET LOCAL lock_timeout = '250ms';
        FOR c IN SELECT * FROM jsonb_to_recordset(calls) AS (
            action text, type text, key text, expected text, token text, record_id text, status text,
            effects integer, oldest bigint, expires bigint, document jsonb, verbatim text, ids text[],
            created bigint, endpoint text, due_at bigint, claims integer, payload text
        ) LOOP
            CASE c.action
            WHEN 'update' THEN
                UPDATE servicebus_sagas SET
                    token = c.token, record_id = c.record_id, status = c.status, effects = c.effects,
                    oldest_effect_at = c.oldest, expires_at = c.expires, document = c.document,
                    verbatim = c.verbatim::json, created_at = c.created
                WHERE data_type = c.type AND correlation_id = c.key AND token = c.expected;
            WHEN 'insert' THEN
                INSERT INTO servicebus_sagas VALUES (
                    c.type, c.key, c.token, c.record_id, c.status, c.created, c.effects, c.oldest, c.expires,
                    c.document, c.verbatim::json
                ) ON CONFLICT (data_type, correlation_id) DO NOTHING;
            WHEN 'clear effects' THEN
                UPDATE servicebus_sagas SET (document, effects, oldest_effect_at) = (
                    SELECT
                        jsonb_set(document, '{{_saga,effects}}', coalesce(jsonb_agg(kept ORDER BY n), '[]')),
                        count(*),
                        min((kept ->> 'createdAt')::bigint)
                    FROM jsonb_array_elements(document #> '{{_saga,effects}}') WITH ORDINALITY AS _(kept, n)
                    WHERE kept ->> 'id' <> ALL (c.ids)
                ) WHERE data_type = c.type AND correlation_id = c.key AND effects > 0;
            WHEN 'delete' THEN
                DELETE FROM servicebus_sagas
                WHERE data_type = c.type AND correlation_id = c.key AND token = coalesce(c.expected, token)
                RETURNING record_id INTO deleted_id;
                RETURN NEXT FOUND;
                DELETE FROM servicebus_marks WHERE record_id = deleted_id;
                CONTINUE;
            WHEN 'add marks' THEN
                INSERT INTO servicebus_marks SELECT c.key, unnest(c.ids) ON CONFLICT DO NOTHING;
            WHEN 'schedule' THEN
                INSERT INTO servicebus_timeouts (id, endpoint, due_at, available_at, claims, payload)
                VALUES (c.key, c.endpoint, c.due_at, c.due_at, c.claims, c.payload)
                ON CONFLICT (id) DO NOTHING;
            WHEN 'unschedule' THEN
                DELETE FROM servicebus_timeouts WHERE id = c.key;
            WHEN 'settle' THEN
                DELETE FROM servicebus_timeouts WHERE id = c.key AND claims = c.claims;
            WHEN 'release' THEN
                UPDATE servicebus_timeouts SET due_at = c.due_at, available_at = c.due_at, payload = c.payload
                WHERE id = c.key AND claims = c.claims;
            END CASE;
            RETURN NEXT FOUND;
        END LOOP;
    END $$"""

_VERSIONS: Final = (
    "CREATE TABLE IF NOT EXISTS servicebus_schema (part text PRIMARY KEY, version integer NOT NULL)"
)
_INSTALLED: Final = "SELECT version FROM servicebus_schema WHERE part = 'store'"
_LOCK: Final = int.from_bytes(b"servbus")


async def find(connection: AsyncConnection[Any], search_path: str) -> Location | None:
    """Find the tables, if they have been made. Raise if they or the database cannot be used."""
    [(encoding,)] = await fetch(connection, "SELECT current_setting('server_encoding')")
    if encoding != "UTF8":
        raise ConfigurationError(
            f"The PostgreSQL database has the encoding {encoding}, which cannot hold every message. "
            "Use one that was created with ENCODING 'UTF8'."
        )
    location = await locate(connection, search_path)
    return location if location and await _is_installed(connection, location) else None


async def install(connection: AsyncConnection[Any], search_path: str) -> Location:
    """Make what is missing. Any number of workers may do so at once. If nothing is, this only reads."""
    if location := await find(connection, search_path):
        return location
    async with connection.transaction():
        # At a stricter level, a worker that waited for the lock would not see what its holder made.
        await fetch(connection, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        await set_for_transaction(connection, {"search_path": search_path})
        await fetch(connection, f"SELECT pg_advisory_xact_lock({_LOCK}), {DURABLY}")
        await fetch(connection, _VERSIONS)
        location = await locate(connection, search_path)
        assert location is not None
        if not await _is_installed(connection, location):
            await fetch(connection, f"{_TABLES}; {_WRITE}")
            await fetch(connection, f"INSERT INTO servicebus_schema VALUES ('store', {VERSION})")
    return location


async def _is_installed(connection: AsyncConnection[Any], location: Location) -> bool:
    found = await fetch(connection, location.qualified(_INSTALLED))
    if found and found != [(VERSION,)]:
        raise StoredFormatError(
            f"The store's tables in PostgreSQL are in format {found[0][0]}, and this release of servicebus "
            f"reads format {VERSION}. Upgrade servicebus; the tables have not been touched."
        )
    return bool(found)
