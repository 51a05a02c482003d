"""The transport has these tables and functions. Times are milliseconds since 1970, by the server's clock."""

from typing import Final

from servicebus.drivers.postgres.parts import DURABLY, Part

NOW: Final = "(extract(epoch FROM statement_timestamp()) * 1000)::bigint"
LIVE_QUEUE: Final = f"(expires_at IS NULL OR expires_at > {NOW})"

# A message is ready (0, 0), delayed (0, its time) or held (its consumer, 0). The one index has each of those
# as a range, in order. It is the primary key, without which a publication of all tables would refuse deletes.
# Each message leaves two dead rows, so vacuum goes by their number alone, at full speed. It does not
# truncate, which would lock the table.
_TABLES: Final = """
    CREATE TABLE servicebus_queues (name text COLLATE "C" PRIMARY KEY, expires_at bigint);
    CREATE TABLE servicebus_subscriptions (
        type text COLLATE "C",
        queue text COLLATE "C",
        PRIMARY KEY (type, queue)
    );
    CREATE TABLE servicebus_consumers (
        id bigint PRIMARY KEY CHECK (id > 0),
        queue text COLLATE "C" NOT NULL,
        expires_at bigint NOT NULL
    ) WITH (fillfactor = 20);
    CREATE TABLE servicebus_messages (
        id bigint GENERATED ALWAYS AS IDENTITY,
        holder bigint NOT NULL DEFAULT 0,
        due_at bigint NOT NULL DEFAULT 0,
        published boolean NOT NULL DEFAULT false,
        redelivered boolean NOT NULL DEFAULT false,
        queue text COLLATE "C" NOT NULL,
        properties bytea NOT NULL,
        body bytea NOT NULL,
        PRIMARY KEY (queue, holder, due_at, id),
        CHECK (holder >= 0 AND due_at >= 0)
    ) WITH (
        autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
        autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = true, vacuum_truncate = false
    )"""

# Their plans outlive the table's first, empty minutes, so they must not be scans.
_BY_INDEX: Final = """LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
    SET plan_cache_mode = force_generic_plan"""

# It gives the places of the sends whose queue does not exist.
_SEND: Final = f"""
    CREATE FUNCTION servicebus_send(path text, sends jsonb, packed bytea) RETURNS SETOF integer
    {_BY_INDEX} AS $$
    BEGIN
        PERFORM set_config('search_path', path, true), {DURABLY};
        RETURN QUERY WITH routed AS MATERIALIZED (
            SELECT s.*, target.queue FROM jsonb_to_recordset(sends) AS s(
                place integer, name text, published boolean, delay bigint, at integer, head integer,
                size integer
            ) LEFT JOIN LATERAL (
                SELECT name AS queue FROM servicebus_queues
                WHERE NOT s.published AND name = s.name AND {LIVE_QUEUE}
                UNION ALL
                SELECT queue FROM servicebus_subscriptions WHERE s.published AND type = s.name
            ) AS target ON true
            ORDER BY place
        ), inserted AS (
            INSERT INTO servicebus_messages (queue, due_at, published, properties, body)
            SELECT queue, CASE delay WHEN 0 THEN 0 ELSE {NOW} + delay END, published,
                substr(packed, at, head), substr(packed, at + head, size)
            FROM routed WHERE queue IS NOT NULL
        )
        SELECT place FROM routed WHERE queue IS NULL AND NOT published;
    END $$"""


def between_consumers(queue: str, live: str = "true") -> str:
    """Give the ranges of `holder` in which no consumer is. To read only those passes over what is held."""
    return f"""(
        SELECT id AS low, lead(id, 1, {2**63 - 1}) OVER (ORDER BY id) AS high FROM (
            SELECT id FROM servicebus_consumers WHERE queue = {queue} AND {live} UNION ALL SELECT 0
        ) AS ids
    ) AS gap"""


# It returns what nobody holds any more: the consumer's messages that it does not know of, as if they were
# never claimed, and those of consumers that have left or whose lease ran out before `lapsed`.
_TIDY: Final = f"""
    CREATE FUNCTION servicebus_tidy(me bigint, of_queue text, kept bigint[], leave boolean, lapsed bigint)
    RETURNS void {_BY_INDEX} AS $$
    BEGIN
        UPDATE servicebus_messages SET holder = 0 WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM servicebus_messages
            WHERE queue = of_queue AND holder = me AND id NOT IN (SELECT unnest(kept)) FOR UPDATE SKIP LOCKED
        ));
        DELETE FROM servicebus_consumers WHERE leave AND id = me;
        DELETE FROM servicebus_consumers WHERE id = ANY (ARRAY(
            SELECT id FROM servicebus_consumers WHERE id <> me AND expires_at < lapsed FOR UPDATE SKIP LOCKED
        ));
        UPDATE servicebus_messages SET holder = 0, redelivered = true WHERE ctid = ANY (ARRAY(
            SELECT orphan.ctid FROM {between_consumers("of_queue")}, LATERAL (
                SELECT ctid FROM servicebus_messages WHERE queue = of_queue AND holder > low AND holder < high
                FOR UPDATE SKIP LOCKED
            ) AS orphan
        ));
    END $$"""

CLAIM_BYTES: Final = 16 * 1024 * 1024
_DUE: Final = "FROM servicebus_messages WHERE queue = c.queue AND holder = 0 AND due_at BETWEEN c.due AND now"
_READY: Final = (
    "FROM servicebus_messages WHERE queue = c.queue AND holder = 0 AND due_at = 0 AND id >= c.first"
)
_ACKED: Final = (
    "FROM servicebus_messages WHERE queue = c.queue AND holder = c.id AND due_at = 0 AND id = ANY (c.acks)"
)

# It does all that each consumer needs. A consumer that still has its lease gets its new messages, and then
# one row with no id, whose `due` says in how many milliseconds to look again. Before those, a row with no
# `due` names an acknowledged message that could not be removed, since another transaction has locked it.
_CONSUME: Final = f"""
    CREATE FUNCTION servicebus_consume(path text, consumers jsonb) RETURNS TABLE (
        consumer bigint, message bigint, due bigint, was_published boolean, was_delivered boolean,
        its_properties bytea, its_body bytea
    ) {_BY_INDEX} SET lock_timeout = '2s' AS $$
    DECLARE
        c record;
        now constant bigint := {NOW};
        ends bigint;
        unlocked bigint[];
        peers integer;
        waiting integer;
        share integer;
    BEGIN
        PERFORM set_config('search_path', path, true);
        FOR c IN SELECT * FROM jsonb_to_recordset(consumers) AS (
            id bigint, queue text, lease integer, room integer, first bigint, due bigint, acks bigint[],
            kept bigint[], enter boolean, leave boolean, evict boolean, skip_locked boolean
        ) LOOP
            IF c.enter THEN
                INSERT INTO servicebus_consumers VALUES (c.id, c.queue, now + c.lease) ON CONFLICT DO NOTHING;
            END IF;
            IF c.skip_locked THEN
                unlocked := ARRAY(SELECT id {_ACKED} FOR UPDATE SKIP LOCKED);
                RETURN QUERY SELECT c.id, id, NULL::bigint, false, false, NULL::bytea, NULL::bytea
                {_ACKED} AND id <> ALL (unlocked);
                c.acks := unlocked;
            END IF;
            IF c.acks <> '{{}}' THEN
                PERFORM {DURABLY};
                DELETE FROM servicebus_messages WHERE ctid = ANY (ARRAY(
                    SELECT held.ctid FROM unnest(c.acks) AS ack, LATERAL (
                        SELECT ctid FROM servicebus_messages
                        WHERE queue = c.queue AND holder = c.id AND due_at = 0 AND id = ack LIMIT 1
                    ) AS held
                ));
            END IF;
            SELECT expires_at INTO ends FROM servicebus_consumers WHERE id = c.id;
            IF c.kept IS NOT NULL THEN
                -- A lease that ran out along with this one shows that the server stood still, not its worker.
                PERFORM servicebus_tidy(
                    c.id, c.queue, c.kept, c.leave, CASE WHEN c.evict THEN least(now, ends - c.lease / 2) END
                );
            END IF;
            CONTINUE WHEN ends IS NULL OR c.leave;
            IF ends < now + c.lease / 2 THEN
                UPDATE servicebus_consumers SET expires_at = now + c.lease WHERE id = c.id;
                CONTINUE WHEN NOT FOUND;
            END IF;

            -- When there is too little for all, a consumer takes its share, and soon looks again.
            share := c.room;
            SELECT count(*) INTO peers FROM servicebus_consumers WHERE queue = c.queue AND expires_at > now;
            IF peers > 1 AND c.room > 1 THEN
                SELECT count(*) INTO waiting
                FROM (SELECT {_DUE} UNION ALL SELECT {_READY} LIMIT c.room * peers) AS few;
                share := (waiting + peers - 1) / peers;
            END IF;
            IF share > 0 THEN
                RETURN QUERY WITH delayed AS MATERIALIZED (
                    SELECT ctid AS place, id, due_at, length(body) + length(properties) AS size {_DUE}
                    ORDER BY due_at, id LIMIT share FOR UPDATE SKIP LOCKED
                ), ready AS MATERIALIZED (
                    SELECT ctid AS place, id, due_at, length(body) + length(properties) AS size {_READY}
                    ORDER BY id LIMIT share - (SELECT count(*) FROM delayed) FOR UPDATE SKIP LOCKED
                ), chosen AS MATERIALIZED (
                    SELECT * FROM (
                        SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_ahead
                        FROM (TABLE delayed UNION ALL TABLE ready) AS found
                    ) AS sized WHERE bytes_ahead < {CLAIM_BYTES}
                ), claimed AS (
                    UPDATE servicebus_messages SET holder = c.id, due_at = 0
                    WHERE ctid = ANY (ARRAY(SELECT place FROM chosen))
                    RETURNING id, published, redelivered, properties, body
                )
                -- A full join cannot be a nested loop, which the planner would pick for so few expected rows.
                -- It would see through IS NOT NULL, and make this a left join.
                SELECT c.id, id, due_at, published, redelivered, properties, body
                FROM claimed FULL JOIN chosen USING (id) WHERE num_nulls(properties) = 0 ORDER BY 2;
            END IF;
            RETURN QUERY SELECT c.id, NULL::bigint, CASE WHEN share < least(c.room, waiting) AND peers > 1
                THEN 0 ELSE (
                    SELECT min(due_at) - now FROM servicebus_messages
                    WHERE queue = c.queue AND holder = 0 AND due_at > now
                ) END, false, false, NULL::bytea, NULL::bytea;
            waiting := 0;
        END LOOP;
    END $$"""

PART: Final = Part(
    "transport",
    holds="message",
    version=1,
    statements=f"{_TABLES}; {_SEND}; {_TIDY}; {_CONSUME}",
    rights={
        "servicebus_queues": ("SELECT", "INSERT", "UPDATE", "DELETE"),
        "servicebus_subscriptions": ("SELECT", "INSERT", "DELETE"),
        "servicebus_consumers": ("SELECT", "INSERT", "UPDATE", "DELETE"),
        "servicebus_messages": ("SELECT", "INSERT", "UPDATE", "DELETE"),
    },
    functions=("servicebus_send", "servicebus_tidy", "servicebus_consume"),
)
