"""These queries tell who may use our tables."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from psycopg import AsyncConnection

from servicebus.drivers.postgres.location import Location
from servicebus.drivers.postgres.statements import fetch, to_json

_OURS: Final = """(
    SELECT oid, relname::text, relnamespace, relrowsecurity,
        relnamespace::regnamespace || '.' || relname AS name
    FROM pg_class WHERE relnamespace = %s::text::regnamespace AND relname = ANY (%s::name[])
) AS ours"""

# Row security with no policy hides every row, and raises nothing.
_REMEDIES: Final = f"""
    SELECT format('GRANT %%s ON %%s TO %%I;', string_agg(needed, ', ' ORDER BY n), name, current_user)
    FROM {_OURS}, jsonb_array_elements_text(%s::jsonb -> relname) WITH ORDINALITY AS _(needed, n)
    WHERE NOT has_table_privilege(oid, needed)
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
    FROM pg_proc WHERE pronamespace = %s::text::regnamespace AND proname = ANY (%s::name[])
        AND NOT has_function_privilege(oid, 'EXECUTE')
    ORDER BY 1"""
# Supabase and PostgREST run requests from the web under these roles.
_OPEN_TO_THE_WEB: Final = f"""
    SELECT name, rolname::text FROM {_OURS}, pg_roles
    WHERE rolname IN ('anon', 'authenticated') AND NOT relrowsecurity
        AND has_schema_privilege(pg_roles.oid, relnamespace, 'USAGE')
        AND has_table_privilege(pg_roles.oid, ours.oid, 'SELECT, INSERT, UPDATE, DELETE')"""


async def missing_grants(
    connection: AsyncConnection[Any],
    location: Location,
    rights: Mapping[str, Sequence[str]],
    functions: Sequence[str],
) -> list[str]:
    """Give the statements that would let this role do all that a worker does."""
    ours = [location.schema, list(rights)]
    parameters = [*ours, to_json(rights), *ours, location.schema, list(functions)]
    return [it for (it,) in await fetch(connection, _REMEDIES, parameters)]


async def open_to_the_web(
    connection: AsyncConnection[Any], location: Location, tables: list[str]
) -> tuple[list[str], list[str]]:
    """Give those of the tables that are open, and the roles that they are open to."""
    found = await fetch(connection, _OPEN_TO_THE_WEB, [location.schema, tables])
    return sorted({table for table, _ in found}), sorted({role for _, role in found})
