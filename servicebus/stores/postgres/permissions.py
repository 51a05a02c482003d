"""These queries tell who may use the store's tables."""

from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.stores.postgres.location import Location
from servicebus.stores.postgres.statements import fetch

_OURS: Final = """(
    SELECT oid, relnamespace, relrowsecurity, relnamespace::regnamespace || '.' || relname AS name
    FROM pg_class WHERE relnamespace = %s::text::regnamespace AND relname = ANY (%s::name[])
) AS ours"""
_WRITTEN: Final = ["servicebus_sagas", "servicebus_marks", "servicebus_timeouts"]

# Marks are never updated. Row security with no policy hides every row, and raises nothing.
_REMEDIES: Final = f"""
    SELECT format('GRANT %%s ON %%s TO %%I;', string_agg(needed, ', ' ORDER BY n), name, current_user)
    FROM {_OURS}, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) WITH ORDINALITY AS _(needed, n)
    WHERE NOT has_table_privilege(oid, needed) AND NOT (needed = 'UPDATE' AND name LIKE '%%marks')
    GROUP BY name
    UNION ALL
    SELECT format('CREATE POLICY servicebus ON %%s TO %%I USING (true);', name, current_user) FROM {_OURS}
    WHERE row_security_active(oid) AND NOT EXISTS (
        SELECT FROM pg_policy, unnest(polroles) AS role
        WHERE polrelid = ours.oid AND CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END
    )
    UNION ALL
    SELECT format(
        'GRANT EXECUTE ON FUNCTION %%s.%%s TO %%I;', pronamespace::regnamespace, proname, current_user
    )
    FROM pg_proc WHERE pronamespace = %s::text::regnamespace AND proname = 'servicebus_write'
        AND NOT has_function_privilege(oid, 'EXECUTE')
    ORDER BY 1"""
# Supabase and PostgREST run requests from the web under these roles.
_OPEN_TO_THE_WEB: Final = f"""
    SELECT name, rolname::text FROM {_OURS}, pg_roles
    WHERE rolname IN ('anon', 'authenticated') AND NOT relrowsecurity
        AND has_schema_privilege(pg_roles.oid, relnamespace, 'USAGE')
        AND has_table_privilege(pg_roles.oid, ours.oid, 'SELECT, INSERT, UPDATE, DELETE')"""


async def missing_grants(connection: AsyncConnection[Any], location: Location) -> list[str]:
    """Give the statements that would let this role do all that a worker does."""
    schema = location.schema
    return [it for (it,) in await fetch(connection, _REMEDIES, [schema, _WRITTEN, schema, _WRITTEN, schema])]


async def open_to_the_web(
    connection: AsyncConnection[Any], location: Location
) -> tuple[list[str], list[str]]:
    """Give the tables, and the roles that they are open to."""
    found = await fetch(connection, _OPEN_TO_THE_WEB, [location.schema, [*_WRITTEN, "servicebus_schema"]])
    return sorted({table for table, _ in found}), sorted({role for _, role in found})
