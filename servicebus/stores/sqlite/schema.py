"""The store has these tables. Times are milliseconds since 1970, UTC."""

from servicebus.drivers.sqlite import Schema

SCHEMA = Schema(
    "store",
    version=1,
    statements=[
        # The columns between `token` and `document` are copied from the document, to be indexed.
        """CREATE TABLE servicebus_sagas (
            id INTEGER PRIMARY KEY,
            data_type TEXT NOT NULL,
            correlation_id TEXT NOT NULL,
            token TEXT NOT NULL,
            record_id TEXT,
            status TEXT,
            created_at INTEGER,
            effects INTEGER NOT NULL,
            oldest_effect_at INTEGER,
            expires_at INTEGER,
            document TEXT NOT NULL
        )""",
        "CREATE UNIQUE INDEX servicebus_sagas_by_key ON servicebus_sagas (data_type, correlation_id)",
        "CREATE INDEX servicebus_sagas_by_status ON servicebus_sagas (status, data_type, correlation_id)",
        """CREATE INDEX servicebus_sagas_by_age
            ON servicebus_sagas (status, data_type, created_at, correlation_id) WHERE status IS NOT NULL""",
        """CREATE INDEX servicebus_sagas_with_effects
            ON servicebus_sagas (data_type, oldest_effect_at, effects) WHERE effects > 0""",
        """CREATE INDEX servicebus_sagas_expiring
            ON servicebus_sagas (data_type, expires_at) WHERE expires_at IS NOT NULL AND effects = 0""",
        """CREATE TABLE servicebus_marks (
            record_id TEXT NOT NULL,
            mark TEXT NOT NULL,
            PRIMARY KEY (record_id, mark)
        ) WITHOUT ROWID""",
        """CREATE TABLE servicebus_timeouts (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            endpoint TEXT NOT NULL,
            due_at INTEGER NOT NULL,
            available_at INTEGER NOT NULL,
            claims INTEGER NOT NULL,
            payload TEXT NOT NULL
        )""",
        "CREATE INDEX servicebus_timeouts_available ON servicebus_timeouts (endpoint, available_at)",
    ],
)
