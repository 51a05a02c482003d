"""The store has these tables, and a function that writes to them. Times are milliseconds since 1970, UTC."""

from typing import Final

from servicebus.drivers.postgres.parts import DURABLY, Part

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

PART: Final = Part(
    "store",
    holds="saga",
    version=1,
    statements=f"{_TABLES}; {_WRITE}",
    rights={
        "servicebus_sagas": ("SELECT", "INSERT", "UPDATE", "DELETE"),
        "servicebus_marks": ("SELECT", "INSERT", "DELETE"),
        "servicebus_timeouts": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    },
    functions=("servicebus_write",),
)
