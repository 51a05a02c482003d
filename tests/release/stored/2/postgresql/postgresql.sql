SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE FUNCTION public.servicebus_consume(path text, consumers jsonb) RETURNS TABLE(consumer bigint, message bigint, due bigint, was_published boolean, was_delivered boolean, its_properties bytea, its_body bytea)
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET lock_timeout TO '2s'
    AS $$
    DECLARE
        c record;
        now constant bigint := (extract(epoch FROM statement_timestamp()) * 1000)::bigint;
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
                unlocked := ARRAY(SELECT id FROM servicebus_messages WHERE queue = c.queue AND holder = c.id AND due_at = 0 AND id = ANY (c.acks) FOR UPDATE SKIP LOCKED);
                RETURN QUERY SELECT c.id, id, NULL::bigint, false, false, NULL::bytea, NULL::bytea
                FROM servicebus_messages WHERE queue = c.queue AND holder = c.id AND due_at = 0 AND id = ANY (c.acks) AND id <> ALL (unlocked);
                c.acks := unlocked;
            END IF;
            IF c.acks <> '{}' THEN
                PERFORM set_config(
    'synchronous_commit', coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true
);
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
                FROM (SELECT FROM servicebus_messages WHERE queue = c.queue AND holder = 0 AND due_at BETWEEN c.due AND now UNION ALL SELECT FROM servicebus_messages WHERE queue = c.queue AND holder = 0 AND due_at = 0 AND id >= c.first LIMIT c.room * peers) AS few;
                share := (waiting + peers - 1) / peers;
            END IF;
            IF share > 0 THEN
                RETURN QUERY WITH delayed AS MATERIALIZED (
                    SELECT ctid AS place, id, due_at, length(body) + length(properties) AS size FROM servicebus_messages WHERE queue = c.queue AND holder = 0 AND due_at BETWEEN c.due AND now
                    ORDER BY due_at, id LIMIT share FOR UPDATE SKIP LOCKED
                ), ready AS MATERIALIZED (
                    SELECT ctid AS place, id, due_at, length(body) + length(properties) AS size FROM servicebus_messages WHERE queue = c.queue AND holder = 0 AND due_at = 0 AND id >= c.first
                    ORDER BY id LIMIT share - (SELECT count(*) FROM delayed) FOR UPDATE SKIP LOCKED
                ), chosen AS MATERIALIZED (
                    SELECT * FROM (
                        SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_ahead
                        FROM (TABLE delayed UNION ALL TABLE ready) AS found
                    ) AS sized WHERE bytes_ahead < 16777216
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
    END $$;
CREATE FUNCTION public.servicebus_send(path text, sends jsonb, packed bytea) RETURNS SETOF integer
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
    BEGIN
        PERFORM set_config('search_path', path, true), set_config(
    'synchronous_commit', coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true
);
        RETURN QUERY WITH routed AS MATERIALIZED (
            SELECT s.*, target.queue FROM jsonb_to_recordset(sends) AS s(
                place integer, name text, published boolean, delay bigint, at integer, head integer,
                size integer
            ) LEFT JOIN LATERAL (
                SELECT name AS queue FROM servicebus_queues
                WHERE NOT s.published AND name = s.name AND (expires_at IS NULL OR expires_at > (extract(epoch FROM statement_timestamp()) * 1000)::bigint)
                UNION ALL
                SELECT queue FROM servicebus_subscriptions WHERE s.published AND type = s.name
            ) AS target ON true
            ORDER BY place
        ), inserted AS (
            INSERT INTO servicebus_messages (queue, due_at, published, properties, body)
            SELECT queue, CASE delay WHEN 0 THEN 0 ELSE (extract(epoch FROM statement_timestamp()) * 1000)::bigint + delay END, published,
                substr(packed, at, head), substr(packed, at + head, size)
            FROM routed WHERE queue IS NOT NULL
        )
        SELECT place FROM routed WHERE queue IS NULL AND NOT published;
    END $$;
CREATE FUNCTION public.servicebus_tidy(me bigint, of_queue text, kept bigint[], leave boolean, lapsed bigint) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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
            SELECT orphan.ctid FROM (
        SELECT id AS low, lead(id, 1, 9223372036854775807) OVER (ORDER BY id) AS high FROM (
            SELECT id FROM servicebus_consumers WHERE queue = of_queue AND true UNION ALL SELECT 0
        ) AS ids
    ) AS gap, LATERAL (
                SELECT ctid FROM servicebus_messages WHERE queue = of_queue AND holder > low AND holder < high
                FOR UPDATE SKIP LOCKED
            ) AS orphan
        ));
    END $$;
CREATE FUNCTION public.servicebus_write(calls jsonb) RETURNS SETOF boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET lock_timeout TO '0'
    AS $$
    DECLARE
        c record;
        deleted_id text;
    BEGIN
        PERFORM set_config(
    'synchronous_commit', coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true
);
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
                        jsonb_set(document, '{_saga,effects}', coalesce(jsonb_agg(kept ORDER BY n), '[]')),
                        count(*),
                        min((kept ->> 'createdAt')::bigint)
                    FROM jsonb_array_elements(document #> '{_saga,effects}') WITH ORDINALITY AS _(kept, n)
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
    END $$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.servicebus_consumers (
    id bigint NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    expires_at bigint NOT NULL,
    CONSTRAINT servicebus_consumers_id_check CHECK ((id > 0))
)
WITH (fillfactor='20');
CREATE TABLE public.servicebus_marks (
    record_id text NOT NULL COLLATE pg_catalog."C",
    mark text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.servicebus_messages (
    id bigint NOT NULL,
    holder bigint DEFAULT 0 NOT NULL,
    due_at bigint DEFAULT 0 NOT NULL,
    published boolean DEFAULT false NOT NULL,
    redelivered boolean DEFAULT false NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    properties bytea NOT NULL,
    body bytea NOT NULL,
    CONSTRAINT servicebus_messages_check CHECK (((holder >= 0) AND (due_at >= 0)))
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='10000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='true', vacuum_truncate='false');
ALTER TABLE public.servicebus_messages ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.servicebus_messages_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.servicebus_queues (
    name text NOT NULL COLLATE pg_catalog."C",
    expires_at bigint
);
CREATE TABLE public.servicebus_sagas (
    data_type text NOT NULL COLLATE pg_catalog."C",
    correlation_id text NOT NULL COLLATE pg_catalog."C",
    token text NOT NULL,
    record_id text COLLATE pg_catalog."C",
    status text COLLATE pg_catalog."C",
    created_at bigint,
    effects integer NOT NULL,
    oldest_effect_at bigint,
    expires_at bigint,
    document jsonb NOT NULL,
    verbatim json,
    CONSTRAINT servicebus_sagas_document_check CHECK ((jsonb_typeof(document) = 'object'::text))
);
CREATE TABLE public.servicebus_schema (
    part text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE public.servicebus_subscriptions (
    type text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.servicebus_timeouts (
    number bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    endpoint text NOT NULL COLLATE pg_catalog."C",
    due_at bigint NOT NULL,
    available_at bigint NOT NULL,
    claims integer NOT NULL,
    payload text NOT NULL
);
ALTER TABLE public.servicebus_timeouts ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.servicebus_timeouts_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO public.servicebus_messages OVERRIDING SYSTEM VALUE VALUES (18, 0, 0, false, false, 'errors', '\x93de0011b0526571756573744d6573736167654964d941736167613a3935623861303730323135666439376636366239303334382d313a636c75622e416c62756d2f6337636130623464393333612e333a686f6c69646179ad536167614f6e4661696c757265d9c65b22536572766963654275732e4661696c6564222c22736167613a3935623861303730323135666439376636366239303334382d313a636c75622e416c62756d2f6337636130623464393333612e333a686f6c69646179222c2232646534666662312d666638662d356137372d393938662d626435386563646136356136222c223831633961376333303934643063376539376530616237313038643162613733222c223130303333323031353537383430666532653036663261346535626163643431225da8547970654e616d65a6526573697a65a94d6573736167654964d92432646534666662312d666638662d356137372d393938662d626435386563646136356136a854696d6553656e74b8323032362d30312d30315430303a30303a30332e3031315aad536f7572636541646472657373a4636c7562ab4d65737361676554797065a453656e64a84c616e6775616765a6507974686f6eb244657374696e6174696f6e41646472657373a673747564696fa9457863657074696f6ed939497420697320746f726e2e0a736572766963656275732e6572726f72732e5465726d696e616c4572726f723a20497420697320746f726e2e0aad457863657074696f6e54797065ad5465726d696e616c4572726f72ab4661696c65645175657565a673747564696faa54696d654661696c6564b8323032362d30312d30315430303a30303a30332e3337385aae4661696c6564417474656d70747301ad4661696c656448616e646c6572a770726570617265af5465726d696e616c4661696c757265a474727565a853616761546f6c64d941736167613a3935623861303730323135666439376636366239303334382d313a636c75622e416c62756d2f6337636130623464393333612e333a686f6c69646179b06170706c69636174696f6e2f6a736f6ea86964656e74697479', '\x7b2250686f746f223a22746f726e227d');
INSERT INTO public.servicebus_messages OVERRIDING SYSTEM VALUE VALUES (22, 0, 0, false, false, 'club', '\x9388ab426f647944657461696c73d93f5b2261633632663432643562346631346336222c5b5b5b224e69636b6e616d65225d2c5b305d5d2c5b224575726f70652f5a7572696368222c5b325d5d5d5da8547970654e616d65a5416d656e64a94d6573736167654964d92433386664383862312d383430632d343831632d623438622d366161623937353133643739a854696d6553656e74b8323032362d30312d30315430303a30303a30332e3635395aad536f7572636541646472657373a4636c7562ab4d65737361676554797065a453656e64a84c616e6775616765a6507974686f6eb244657374696e6174696f6e41646472657373a4636c7562b06170706c69636174696f6e2f6a736f6ea86964656e74697479', '\x7b224174223a22323032352d30372d30315431323a30303a30302b30323a3030222c224e69636b6e616d65223a6e756c6c7d');
INSERT INTO public.servicebus_queues VALUES ('club', NULL);
INSERT INTO public.servicebus_queues VALUES ('errors', NULL);
INSERT INTO public.servicebus_queues VALUES ('studio', NULL);
INSERT INTO public.servicebus_queues VALUES ('studio.Suspects', NULL);
INSERT INTO public.servicebus_queues VALUES ('club.Suspects', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:endpoints:known', 'studio', '256cfd75572a2946', NULL, NULL, NULL, 0, NULL, NULL, '{"_saga": {}, "changedAt": 1767225600894, "correlationId": "studio", "subscriptions": ["Noted", "PrintCard", "Resize", "Retouch"]}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:endpoints:known', 'club', '7a549d12ad210c19', NULL, NULL, NULL, 0, NULL, NULL, '{"_saga": {}, "sagas": {"club.Album": {"name": "Album", "types": ["Uploaded"]}, "club.Member": {"name": "Member", "types": ["Joined", "Left", "Visited"]}}, "changedAt": 1767225601427, "correlationId": "club", "subscriptions": ["Amend", "Charge", "Joined", "Left", "Reconcile", "Uploaded", "Visited"]}', '{"correlationId":"club","subscriptions":["Amend","Charge","Joined","Left","Reconcile","Uploaded","Visited"],"sagas":{"club.Member":{"name":"Member","types":["Joined","Left","Visited"]},"club.Album":{"name":"Album","types":["Uploaded"]}},"changedAt":1767225601427}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:schedules:club', 'schedules', '01747852850e6105', NULL, NULL, NULL, 0, NULL, NULL, '{"_saga": {}, "answers": 1, "versions": ["cf62bbc0d93c"], "schedules": [{"name": "nightly", "timer": "08257d4b-3214-445f-86e5-5766ad362a5e", "missed": "latest", "nextAt": 1767229200000, "recurrence": {"cron": "0 2 * * *", "timezone": "Europe/Berlin"}}], "correlationId": "schedules"}', '{"correlationId":"schedules","versions":["cf62bbc0d93c"],"answers":1,"schedules":[{"name":"nightly","recurrence":{"cron":"0 2 * * *","timezone":"Europe/Berlin"},"missed":"latest","nextAt":1767229200000,"timer":"08257d4b-3214-445f-86e5-5766ad362a5e"}]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:heartbeats:workers', 'club:c2c545c597ab4566819927899021438b', 'edd60ba3c6b06bde', NULL, NULL, NULL, 0, NULL, 1767229202018, '{"pid": 11443, "host": "worker", "_saga": {"expiresAt": 1767229202018}, "seenAt": 1767225602018, "minutes": [[1767225600000, 2, 0, 0]], "stopped": true, "endpoint": "club", "startedAt": 1767225601108, "correlationId": "club:c2c545c597ab4566819927899021438b"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:heartbeats:workers', 'studio:66498b1209ff42caaf0207f07c0cdd60', '1f5c534b6a5f5262', NULL, NULL, NULL, 0, NULL, 1767229202072, '{"pid": 11443, "host": "worker", "_saga": {"expiresAt": 1767229202072}, "seenAt": 1767225602072, "minutes": [[1767225600000, 2, 0, 0]], "stopped": true, "endpoint": "studio", "startedAt": 1767225600831, "correlationId": "studio:66498b1209ff42caaf0207f07c0cdd60"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:erasure:club.Member', '93769af03ad96bd2b6789e6ae7c573152cd948a408b28f4003d359c0ba828260', '834d3128fad0a346', NULL, NULL, NULL, 0, NULL, 1767225662159, '{"at": 1767225602159, "id": "7f081eee3edc09427904633f", "key": "grace", "sent": ["62f7475e-51a0-59c0-9c11-048590460deb", "71c6dfc5-8c47-51b6-8903-a25b41573ebd"], "_saga": {"expiresAt": 1767225662159}, "generation": 1, "correlationId": "93769af03ad96bd2b6789e6ae7c573152cd948a408b28f4003d359c0ba828260"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('club.Member', 'grace', '2be942bc04ffc66d', '7f081eee3edc09427904633f', 'erased', 1767225601610, 0, NULL, 1767830402159, '{"_saga": {"id": "7f081eee3edc09427904633f", "marks": ["6l-DB_AeqTDzZZnaOPz32g", "erased:generation:1"], "format": 1, "status": "erased", "closedAt": 1767225602159, "revision": 2, "createdAt": 1767225601610, "expiresAt": 1767830402159, "updatedAt": 1767225602159, "generation": 1, "stateVersion": 1}, "correlationId": "grace"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:pauses:endpoints', 'studio', '6bcd01337a7e0212', NULL, NULL, NULL, 0, NULL, NULL, '{"_saga": {}, "latest": [{"at": 1767225602607, "actor": "on-call", "action": "pause", "reason": "The printer is away", "target": {"key": "*", "kind": "type", "name": "PrintCard"}}, {"at": 1767225602632, "actor": "on-call", "action": "pause", "reason": "The printer is away", "target": {"key": "*", "kind": "type", "name": "Retouch"}}], "pauses": [{"at": 1767225602607, "actor": "on-call", "action": "pause", "reason": "The printer is away", "target": {"key": "*", "kind": "type", "name": "PrintCard"}}, {"at": 1767225602632, "actor": "on-call", "action": "pause", "reason": "The printer is away", "target": {"key": "*", "kind": "type", "name": "Retouch"}}], "changes": 2, "correlationId": "studio"}', '{"correlationId":"studio","pauses":[{"action":"pause","target":{"kind":"type","name":"PrintCard","key":"*"},"actor":"on-call","reason":"The printer is away","at":1767225602607},{"action":"pause","target":{"kind":"type","name":"Retouch","key":"*"},"actor":"on-call","reason":"The printer is away","at":1767225602632}],"changes":2,"latest":[{"action":"pause","target":{"kind":"type","name":"PrintCard","key":"*"},"actor":"on-call","reason":"The printer is away","at":1767225602607},{"action":"pause","target":{"kind":"type","name":"Retouch","key":"*"},"actor":"on-call","reason":"The printer is away","at":1767225602632}]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:limit:provider', '*', '3da508cef4bc89d3', NULL, NULL, NULL, 0, NULL, 1767234601869, '{"_saga": {"expiresAt": 1767234601869}, "lastStart": 1767225601869.0, "lineUntil": 1767231006869, "correlationId": "*"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:deliveries:messages', '5a0d4b5773e03daf45e05a4a47a04404', '295eeee06f527e0b', NULL, 'held', 1767225602974, 0, NULL, 1767916800000, '{"id": "b7039313-fcbc-4b5d-8866-0cf8842f4a68", "_saga": {"status": "held", "createdAt": 1767225602974, "expiresAt": 1767916800000}, "notes": [{"at": 1767225602974, "type": "Charge", "state": "held", "reason": "It waits for the limit ''provider''.", "handler": "charge", "endpoint": "club"}], "correlationId": "5a0d4b5773e03daf45e05a4a47a04404"}', '{"correlationId":"5a0d4b5773e03daf45e05a4a47a04404","id":"b7039313-fcbc-4b5d-8866-0cf8842f4a68","notes":[{"state":"held","at":1767225602974,"endpoint":"club","type":"Charge","handler":"charge","reason":"It waits for the limit ''provider''."}]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:deliveries:sagas', '807eea52bfa6b9268ca00cd3dfa5ffe0d30dddbb993f25a12a73da4ca25c006e', '1e1e46882a75435c', NULL, 'held', 0, 0, NULL, 1767916800000, '{"_saga": {"status": "held", "createdAt": 0, "expiresAt": 1767916800000}, "correlationId": "807eea52bfa6b9268ca00cd3dfa5ffe0d30dddbb993f25a12a73da4ca25c006e"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:deliveries:sagas', '807eea52bfa6b9268ca00cd3dfa5ffe060e897e936c6413f845192bd5f245fda', '0a545dbc23b00ce4', NULL, 'parked', 0, 0, NULL, 1769904000000, '{"_saga": {"status": "parked", "createdAt": 0, "expiresAt": 1769904000000}, "correlationId": "807eea52bfa6b9268ca00cd3dfa5ffe060e897e936c6413f845192bd5f245fda"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:heartbeats:workers', 'studio:b8cc258ae271407cae4d897c54a676d4', 'bbd8bd574be8308b', NULL, NULL, NULL, 0, NULL, 1767229203637, '{"pid": 11443, "host": "worker", "_saga": {"expiresAt": 1767229203637}, "seenAt": 1767225603637, "minutes": [[1767225600000, 4, 0, 1]], "stopped": true, "endpoint": "studio", "startedAt": 1767225602672, "correlationId": "studio:b8cc258ae271407cae4d897c54a676d4"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('club.Member', 'ada', 'df80ce0fc9db245b', 'b527100ddc06b50ae7a85a51', 'running', 1767225602807, 0, NULL, NULL, '{"plan": "gold", "_saga": {"id": "b527100ddc06b50ae7a85a51", "marks": ["p1Edf61dASEX8BAowO3ubw", "5WIgP_nz2sCSu0VSVkYhFw"], "notes": {"secret": "af0156ede5ed977446bc9ae3e079ffbc", "details": [["2025-07-01T12:00:00+02:00", "Europe/Zurich"]], "originator": ["studio", null]}, "format": 1, "status": "running", "history": ["{\"revision\":1,\"at\":1767225602807,\"micros\":63,\"handler\":\"Member.joined\",\"type\":\"Joined\",\"id\":\"4a9cff9e-cc4a-4fb7-a1b3-015bb0e5419b\",\"body\":\"{\\\"Member\\\":\\\"ada\\\",\\\"At\\\":\\\"2025-07-01T12:00:00+02:00\\\"}\",\"status\":\"running\",\"changes\":[{\"path\":[\"joined_at\"],\"new\":\"2025-07-01T12:00:00+02:00\"},{\"path\":[\"plan\"],\"new\":\"gold\"},{\"path\":[\"visits\"],\"new\":[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31,32,33,34,35,36,37,38,39]}],\"effects\":[{\"id\":\"72ca5d67-1b42-5a55-ac9a-335ebedf3543\",\"type\":\"Renew\",\"body\":\"{}\",\"to\":\"club\",\"kind\":\"timeout\",\"dueAt\":1767227400000},{\"id\":\"1d6c3254-9cc2-57a8-a317-be20315e0a27\",\"type\":\"PrintCard\",\"body\":\"{\\\"Member\\\":\\\"ada\\\"}\",\"to\":\"studio\"}],\"headers\":{\"BodyDetails\":\"[\\\"0625359dc09108ba\\\",[[\\\"Europe/Zurich\\\",[4]]]]\",\"SourceAddress\":\"studio\"},\"starts\":true}", "{\"revision\":2,\"at\":1767225602899,\"micros\":506,\"handler\":\"Member.visited\",\"type\":\"Visited\",\"id\":\"0b5dde16-bc49-4f0d-a423-d697f7d31f8e\",\"body\":\"{\\\"Member\\\":\\\"ada\\\",\\\"Day\\\":100}\",\"status\":\"running\",\"changes\":null,\"shifts\":[{\"path\":[\"visits\",0],\"old\":0},{\"path\":[\"visits\",39],\"new\":100}],\"headers\":{\"SourceAddress\":\"club\"}}"], "revision": 2, "timeouts": [{"id": "72ca5d67-1b42-5a55-ac9a-335ebedf3543", "name": "renewal", "type": "Renew", "dueAt": 1767227400000, "recurs": "30 * * * * in UTC"}], "createdAt": 1767225602807, "updatedAt": 1767225602899, "generation": 1, "stateVersion": 1}, "visits": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 100], "joined_at": "2025-07-01T12:00:00+02:00", "correlationId": "ada"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:deliveries:messages', 'b28d3a2f9394c97235978dd29b89733e', 'e2598c312300f227', NULL, 'held', 1767225602851, 0, NULL, 1767916800000, '{"id": "1d6c3254-9cc2-57a8-a317-be20315e0a27", "_saga": {"status": "held", "createdAt": 1767225602851, "expiresAt": 1767916800000}, "notes": [{"at": 1767225602851, "type": "PrintCard", "state": "held", "reason": "It waits for the end of the pause of the type ''PrintCard''.", "endpoint": "studio"}], "correlationId": "b28d3a2f9394c97235978dd29b89733e"}', '{"correlationId":"b28d3a2f9394c97235978dd29b89733e","id":"1d6c3254-9cc2-57a8-a317-be20315e0a27","notes":[{"state":"held","at":1767225602851,"endpoint":"studio","type":"PrintCard","reason":"It waits for the end of the pause of the type ''PrintCard''."}]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:page:club.Album', '17f7d1bc5a1d8662', 'f85042063d4ca0cf', NULL, NULL, NULL, 0, NULL, 1767484803011, '{"key": "holiday", "_saga": {"expiresAt": 1767484803011}, "items": ["[0,{\"id\":\"db20969e-39ac-5092-9df7-ec81f2302700\",\"type\":\"Retouch\",\"body\":\"{\\\"Photo\\\":\\\"portrait\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]", "[1,{\"id\":\"5bf16fcc-3b5e-57f2-9f24-015e24b420aa\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"a\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]"], "correlationId": "17f7d1bc5a1d8662"}', '{"correlationId":"17f7d1bc5a1d8662","key":"holiday","items":["[0,{\"id\":\"db20969e-39ac-5092-9df7-ec81f2302700\",\"type\":\"Retouch\",\"body\":\"{\\\"Photo\\\":\\\"portrait\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]","[1,{\"id\":\"5bf16fcc-3b5e-57f2-9f24-015e24b420aa\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"a\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]"]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:page:club.Album', '3980352769846ef0', 'bf6c39fc8a01950d', NULL, NULL, NULL, 0, NULL, 1767484803011, '{"key": "holiday", "_saga": {"expiresAt": 1767484803011}, "items": ["[2,{\"id\":\"4ff1a23c-379a-5362-9bbc-0465278d14a5\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"b\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]", "[3,{\"id\":\"2de4ffb1-ff8f-5a77-998f-bd58ecda65a6\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"torn\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]"], "correlationId": "3980352769846ef0"}', '{"correlationId":"3980352769846ef0","key":"holiday","items":["[2,{\"id\":\"4ff1a23c-379a-5362-9bbc-0465278d14a5\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"b\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]","[3,{\"id\":\"2de4ffb1-ff8f-5a77-998f-bd58ecda65a6\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"torn\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]"]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:page:club.Album', 'bfd5fb0ea1fdf2bf', 'cfcaa354cb8bcd35', NULL, NULL, NULL, 0, NULL, 1767484803011, '{"key": "holiday", "_saga": {"expiresAt": 1767484803011}, "items": ["[4,{\"id\":\"8c553c59-406b-5d5b-9ab9-c2efae73db72\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"c\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]", "[5,{\"id\":\"7bee4c74-f431-5eab-a2a5-3688e0bff287\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"d\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]"], "correlationId": "bfd5fb0ea1fdf2bf"}', '{"correlationId":"bfd5fb0ea1fdf2bf","key":"holiday","items":["[4,{\"id\":\"8c553c59-406b-5d5b-9ab9-c2efae73db72\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"c\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]","[5,{\"id\":\"7bee4c74-f431-5eab-a2a5-3688e0bff287\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"d\\\"}\",\"source\":\"club\",\"createdAt\":1767225603011,\"to\":\"studio\"},null]"]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:deliveries:messages', 'd30dddbb993f25a12a73da4ca25c006e', '69196a03826d54ea', NULL, 'held', 1767225603291, 0, NULL, 1767916800000, '{"id": "db20969e-39ac-5092-9df7-ec81f2302700", "_saga": {"status": "held", "createdAt": 1767225603291, "expiresAt": 1767916800000}, "notes": [{"at": 1767225603291, "type": "Retouch", "state": "held", "reason": "It waits for the end of the pause of the type ''Retouch''.", "sender": ["club.Album", "holiday", "95b8a070215fd97f66b90348-1"], "endpoint": "studio"}], "correlationId": "d30dddbb993f25a12a73da4ca25c006e"}', '{"correlationId":"d30dddbb993f25a12a73da4ca25c006e","id":"db20969e-39ac-5092-9df7-ec81f2302700","notes":[{"state":"held","at":1767225603291,"endpoint":"studio","type":"Retouch","reason":"It waits for the end of the pause of the type ''Retouch''.","sender":["club.Album","holiday","95b8a070215fd97f66b90348-1"]}]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:page:club.Album', '7b53adf7480b48a7', 'bf7b02464245e259', NULL, NULL, NULL, 0, NULL, 1767484803460, '{"key": "holiday", "_saga": {"expiresAt": 1767484803460}, "items": ["[4,{\"id\":\"c306aea9-9dc5-5f8c-8775-09fec51790c0\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"c\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603459,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"9bef0e15-3f4a-5af6-9183-4b3ddef5c89d\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.4.late:holiday\"}},null]", "[5,{\"id\":\"f4bc754d-6c96-5724-b9a6-4142627e0158\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"d\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603460,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"9d089b58-e330-57ef-b5cd-413bf3de378b\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.5.late:holiday\"}},null]"], "correlationId": "7b53adf7480b48a7"}', '{"correlationId":"7b53adf7480b48a7","key":"holiday","items":["[4,{\"id\":\"c306aea9-9dc5-5f8c-8775-09fec51790c0\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"c\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603459,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"9bef0e15-3f4a-5af6-9183-4b3ddef5c89d\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.4.late:holiday\"}},null]","[5,{\"id\":\"f4bc754d-6c96-5724-b9a6-4142627e0158\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"d\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603460,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"9d089b58-e330-57ef-b5cd-413bf3de378b\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.5.late:holiday\"}},null]"]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:page:club.Album', 'd6a670bf34d75b63', '50e40d08b188ad98', NULL, NULL, NULL, 0, NULL, 1767484803460, '{"key": "holiday", "_saga": {"expiresAt": 1767484803460}, "items": ["[1,{\"id\":\"81ebba9e-c946-5f1a-a4d7-13049e48f3d8\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"a\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603432,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"dcb9c335-57e7-5c1d-8042-c2a49180ec89\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.1.late:holiday\"}},null]", "[2,{\"id\":\"4c3138eb-873b-5807-bec2-ae6a938b56d2\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"b\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603459,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"4dce533a-20c7-5714-afde-668963223245\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.2.late:holiday\"}},null]"], "correlationId": "d6a670bf34d75b63"}', '{"correlationId":"d6a670bf34d75b63","key":"holiday","items":["[1,{\"id\":\"81ebba9e-c946-5f1a-a4d7-13049e48f3d8\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"a\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603432,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"dcb9c335-57e7-5c1d-8042-c2a49180ec89\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.1.late:holiday\"}},null]","[2,{\"id\":\"4c3138eb-873b-5807-bec2-ae6a938b56d2\",\"type\":\"Finished\",\"body\":\"{\\\"Photo\\\":\\\"b\\\"}\",\"source\":\"studio\",\"createdAt\":1767225603459,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"4dce533a-20c7-5714-afde-668963223245\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.2.late:holiday\"}},null]"]}');
INSERT INTO public.servicebus_sagas VALUES ('club.Album', 'holiday', 'd347e14c25b7e870', '95b8a070215fd97f66b90348', 'running', 1767225603011, 0, NULL, NULL, '{"_saga": {"id": "95b8a070215fd97f66b90348", "marks": ["_z1H-2pSqwb2NugDvstArA", "OV8TJkKOmaw1tnkWvnVdow", "N_Dr4WPPrC9ADOVqlwX3eg", "9SGUUYKEyzVJeL4_k8zCAQ", "1OziYP5Pk7_ScQ4hKeWpPA", "nGnapC2GNd_KC_vUN4wL6g", "yL1RmzKWierBbrtRUlslqQ", "Ih9TCZLkT5_ROrXVXX4ubg", "z8cRmimmv40_0V2OdKQsow", "LDEijk_gpZyU108J796dnA", "b2ASZXqMDO4tWUv9g0Nr0A"], "notes": {"secret": "f627d048dd416f543ef8d3106e3ce764", "scatters": {"c7ca0b4d933a": {"name": "prepare", "count": 6, "types": {"Resize": {"path": "Resize", "module": "tests.release.program_2"}, "Retouch": {"path": "Retouch", "module": "tests.release.program_2"}}, "answers": {"rest": ["[3,{\"id\":\"4cce5257-d916-5f24-aa7c-945eabcea804\",\"type\":\"ServiceBus.Failed\",\"body\":\"{\\\"MessageId\\\":\\\"2de4ffb1-ff8f-5a77-998f-bd58ecda65a6\\\",\\\"Type\\\":\\\"Resize\\\",\\\"Body\\\":\\\"{\\\\\\\"Photo\\\\\\\":\\\\\\\"torn\\\\\\\"}\\\",\\\"Endpoint\\\":\\\"studio\\\",\\\"Handler\\\":\\\"prepare\\\",\\\"ErrorType\\\":\\\"TerminalError\\\",\\\"Reason\\\":\\\"It is torn.\\\",\\\"Attempts\\\":1}\",\"source\":\"studio\",\"createdAt\":1767225603460,\"to\":\"club\",\"headers\":{\"ReturnedAnswer\":\"8417a045-292f-5341-babb-dd4ecb7ead3f\",\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.3:holiday\",\"SagaOnFailure\":\"[\\\"ServiceBus.Failed\\\",\\\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.3:holiday\\\",\\\"2de4ffb1-ff8f-5a77-998f-bd58ecda65a6\\\",\\\"81c9a7c3094d0c7e97e0ab7108d1ba73\\\",\\\"10033201557840fe2e06f2a4e5bacd41\\\"]\"}},null]"], "bytes": 2034, "pages": "d6a670bf34d75b63:2 7b53adf7480b48a7:2 ", "restBytes": 770}, "answered": "e3", "requests": {"bytes": 929, "pages": "17f7d1bc5a1d8662:2 3980352769846ef0:2 bfd5fb0ea1fdf2bf:2 "}, "sentPages": 5, "unanswered": 1, "sendTimeout": "1785ea10-f0e5-5150-bb4e-49ad7778c9b8", "gatherTimeout": "1b648fae-5b67-5544-8eec-be1e75be25ba"}}, "originator": ["club", null]}, "format": 1, "status": "running", "history": ["{\"revision\":1,\"at\":1767225603011,\"micros\":700,\"handler\":\"Album.uploaded\",\"type\":\"Uploaded\",\"id\":\"c1edb209-34d9-487d-a6e8-28fc1c10cc58\",\"body\":\"{\\\"Album\\\":\\\"holiday\\\",\\\"Photos\\\":[\\\"a\\\",\\\"b\\\",\\\"torn\\\",\\\"c\\\",\\\"d\\\"]}\",\"status\":\"running\",\"changes\":[],\"effects\":[{\"id\":\"1b648fae-5b67-5544-8eec-be1e75be25ba\",\"type\":\"ServiceBus.Gathered[prepare]\",\"body\":\"{\\\"Scatter\\\":\\\"c7ca0b4d933a\\\"}\",\"to\":\"club\",\"kind\":\"timeout\",\"dueAt\":1767312003012},{\"id\":\"1785ea10-f0e5-5150-bb4e-49ad7778c9b8\",\"type\":\"ServiceBus.Scatter.SendRequests\",\"body\":\"{\\\"Scatter\\\":\\\"c7ca0b4d933a\\\"}\",\"to\":\"club\",\"kind\":\"timeout\",\"dueAt\":1767225603011},{\"id\":\"db20969e-39ac-5092-9df7-ec81f2302700\",\"type\":\"Retouch\",\"body\":\"{\\\"Photo\\\":\\\"portrait\\\"}\",\"to\":\"studio\"},{\"id\":\"5bf16fcc-3b5e-57f2-9f24-015e24b420aa\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"a\\\"}\",\"to\":\"studio\"},{\"id\":\"4ff1a23c-379a-5362-9bbc-0465278d14a5\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"b\\\"}\",\"to\":\"studio\"},{\"id\":\"2de4ffb1-ff8f-5a77-998f-bd58ecda65a6\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"torn\\\"}\",\"to\":\"studio\"},{\"id\":\"8c553c59-406b-5d5b-9ab9-c2efae73db72\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"c\\\"}\",\"to\":\"studio\"},{\"id\":\"7bee4c74-f431-5eab-a2a5-3688e0bff287\",\"type\":\"Resize\",\"body\":\"{\\\"Photo\\\":\\\"d\\\"}\",\"to\":\"studio\"}],\"headers\":{\"SourceAddress\":\"club\"},\"starts\":true}", "{\"revision\":2,\"at\":1767225603397,\"micros\":464,\"handler\":\"Album.bus:scatter\",\"type\":\"ServiceBus.Scatter.SendRequests\",\"id\":\"1785ea10-f0e5-5150-bb4e-49ad7778c9b8\",\"body\":\"{\\\"Scatter\\\":\\\"c7ca0b4d933a\\\"}\",\"status\":\"running\",\"changes\":[],\"headers\":{\"SourceAddress\":\"club\"}}", "{\"revision\":3,\"at\":1767225603432,\"micros\":132,\"handler\":\"Album.bus:scatter\",\"type\":\"Finished\",\"id\":\"dcb9c335-57e7-5c1d-8042-c2a49180ec89\",\"body\":\"{\\\"Photo\\\":\\\"a\\\"}\",\"status\":\"running\",\"changes\":[],\"headers\":{\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.1:holiday\",\"SourceAddress\":\"studio\"}}", "{\"revision\":4,\"at\":1767225603459,\"micros\":472,\"handler\":\"Album.bus:scatter\",\"type\":\"Finished\",\"id\":\"4dce533a-20c7-5714-afde-668963223245\",\"body\":\"{\\\"Photo\\\":\\\"b\\\"}\",\"status\":\"running\",\"changes\":[],\"headers\":{\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.2:holiday\",\"SourceAddress\":\"studio\"}}", "{\"revision\":5,\"at\":1767225603459,\"micros\":924,\"handler\":\"Album.bus:scatter\",\"type\":\"Finished\",\"id\":\"9bef0e15-3f4a-5af6-9183-4b3ddef5c89d\",\"body\":\"{\\\"Photo\\\":\\\"c\\\"}\",\"status\":\"running\",\"changes\":[],\"headers\":{\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.4:holiday\",\"SourceAddress\":\"studio\"}}", "{\"revision\":6,\"at\":1767225603460,\"micros\":28,\"handler\":\"Album.bus:scatter\",\"type\":\"Finished\",\"id\":\"9d089b58-e330-57ef-b5cd-413bf3de378b\",\"body\":\"{\\\"Photo\\\":\\\"d\\\"}\",\"status\":\"running\",\"changes\":[],\"headers\":{\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.5:holiday\",\"SourceAddress\":\"studio\"}}", "{\"revision\":7,\"at\":1767225603460,\"micros\":95,\"handler\":\"Album.bus:scatter\",\"type\":\"ServiceBus.Failed\",\"id\":\"8417a045-292f-5341-babb-dd4ecb7ead3f\",\"body\":\"{\\\"MessageId\\\":\\\"2de4ffb1-ff8f-5a77-998f-bd58ecda65a6\\\",\\\"Type\\\":\\\"Resize\\\",\\\"Body\\\":\\\"{\\\\\\\"Photo\\\\\\\":\\\\\\\"torn\\\\\\\"}\\\",\\\"Endpoint\\\":\\\"studio\\\",\\\"Handler\\\":\\\"prepare\\\",\\\"ErrorType\\\":\\\"TerminalError\\\",\\\"Reason\\\":\\\"It is torn.\\\",\\\"Attempts\\\":1}\",\"status\":\"running\",\"changes\":[],\"headers\":{\"ResponseMessageId\":\"saga:95b8a070215fd97f66b90348-1:club.Album/c7ca0b4d933a.3:holiday\",\"SourceAddress\":\"studio\"}}"], "revision": 7, "timeouts": [{"id": "1b648fae-5b67-5544-8eec-be1e75be25ba", "type": "ServiceBus.Gathered[prepare]", "dueAt": 1767312003012}], "createdAt": 1767225603011, "updatedAt": 1767225603460, "generation": 1, "stateVersion": 1}, "correlationId": "holiday"}', NULL);
INSERT INTO public.servicebus_sagas VALUES ('servicebus:deliveries:messages', '60e897e936c6413f845192bd5f245fda', 'f55b9677a007b535', NULL, 'parked', 1767225603397, 0, NULL, 1769904000000, '{"id": "2de4ffb1-ff8f-5a77-998f-bd58ecda65a6", "_saga": {"status": "parked", "createdAt": 1767225603397, "expiresAt": 1769904000000}, "notes": [{"at": 1767225603397, "type": "Resize", "state": "parked", "reason": "It is torn.", "sender": ["club.Album", "holiday", "95b8a070215fd97f66b90348-1"], "attempt": 1, "handler": "prepare", "endpoint": "studio", "errorType": "TerminalError"}], "correlationId": "60e897e936c6413f845192bd5f245fda"}', '{"correlationId":"60e897e936c6413f845192bd5f245fda","id":"2de4ffb1-ff8f-5a77-998f-bd58ecda65a6","notes":[{"state":"parked","at":1767225603397,"endpoint":"studio","type":"Resize","handler":"prepare","errorType":"TerminalError","reason":"It is torn.","attempt":1,"sender":["club.Album","holiday","95b8a070215fd97f66b90348-1"]}]}');
INSERT INTO public.servicebus_sagas VALUES ('servicebus:heartbeats:workers', 'club:5dd8a899737140a3a01dec33101dceb7', '036895685e85c5fc', NULL, NULL, NULL, 0, NULL, 1767229203604, '{"pid": 11443, "host": "worker", "_saga": {"expiresAt": 1767229203604}, "seenAt": 1767225603604, "minutes": [[1767225600000, 9, 0, 0]], "stopped": true, "endpoint": "club", "startedAt": 1767225602736, "correlationId": "club:5dd8a899737140a3a01dec33101dceb7"}', NULL);
INSERT INTO public.servicebus_schema VALUES ('transport', 1);
INSERT INTO public.servicebus_schema VALUES ('store', 1);
INSERT INTO public.servicebus_subscriptions VALUES ('Amend', 'club');
INSERT INTO public.servicebus_subscriptions VALUES ('Charge', 'club');
INSERT INTO public.servicebus_subscriptions VALUES ('Joined', 'club');
INSERT INTO public.servicebus_subscriptions VALUES ('Left', 'club');
INSERT INTO public.servicebus_subscriptions VALUES ('Reconcile', 'club');
INSERT INTO public.servicebus_subscriptions VALUES ('Uploaded', 'club');
INSERT INTO public.servicebus_subscriptions VALUES ('Visited', 'club');
INSERT INTO public.servicebus_subscriptions VALUES ('Noted', 'studio');
INSERT INTO public.servicebus_subscriptions VALUES ('PrintCard', 'studio');
INSERT INTO public.servicebus_subscriptions VALUES ('Resize', 'studio');
INSERT INTO public.servicebus_subscriptions VALUES ('Retouch', 'studio');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (1, '08257d4b-3214-445f-86e5-5766ad362a5e', 'servicebus.schedules:club:cf62bbc0d93c', 1767229200000, 1767229200000, 0, '{"id":"08257d4b-3214-445f-86e5-5766ad362a5e","type":"ServiceBus.Tick","body":"{\"Schedule\":\"nightly\",\"At\":\"2026-01-01T01:00:00.000Z\"}","source":"club","createdAt":1767229200000,"to":"club"}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (4, '72ca5d67-1b42-5a55-ac9a-335ebedf3543', 'club', 1767227400000, 1767227400000, 0, '{"id":"72ca5d67-1b42-5a55-ac9a-335ebedf3543","type":"Renew","body":"{}","source":"club","createdAt":1767225602807,"to":"club","headers":{"SagaTimeout":"saga:b527100ddc06b50ae7a85a51-1:club.Member/recurring:ada","SagaRecurrence":"{\"cron\":\"30 * * * *\",\"timezone\":\"UTC\"}","TickTime":"2026-01-01T00:30:00.000Z"},"kind":"timeout","dueAt":1767227400000,"cause":"p1Edf61dASEX8BAowO3ubw"}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (5, 'servicebus.waiting:studio:6e032b5e-a72b-5e84-ac43-03bef13fb274', 'servicebus.waiting:studio', 1767225602851, 1767225602851, 0, '{"id":"servicebus.waiting:studio:6e032b5e-a72b-5e84-ac43-03bef13fb274","type":"ServiceBus.WaitingList","body":"{\"kind\":\"type\",\"name\":\"PrintCard\",\"key\":\"*\"}","source":"studio","createdAt":1767225602851}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (6, '5563de8c-a163-472b-bb73-e7534647e030', 'servicebus.waiting:studio:6e032b5e-a72b-5e84-ac43-03bef13fb274', 1767225602851, 1767225602851, 0, '{"id":"5563de8c-a163-472b-bb73-e7534647e030","type":"ServiceBus.Waiting","body":"hKRib2R5xBB7Ik1lbWJlciI6ImFkYSJ9p2hlYWRlcnOJrVNhZ2FPbkZhaWx1cmXZv1siU2VydmljZUJ1cy5GYWlsZWRbUHJpbnRDYXJkXSIsInNhZ2E6YjUyNzEwMGRkYzA2YjUwYWU3YTg1YTUxLTE6Y2x1Yi5NZW1iZXI6YWRhIiwiMWQ2YzMyNTQtOWNjMi01N2E4LWEzMTctYmUyMDMxNWUwYTI3IiwiZDUwOWRiYWIzYzg3YzNlY2I0ZjM4YWRiMTBmMzVkZDUiLCIwOGY3OTcyODM4MGIwOTIwMmQ5MDRlMGQyM2QzZTkzMiJdqFR5cGVOYW1lqVByaW50Q2FyZKlNZXNzYWdlSWTZJDFkNmMzMjU0LTljYzItNTdhOC1hMzE3LWJlMjAzMTVlMGEyN6hUaW1lU2VudLgyMDI2LTAxLTAxVDAwOjAwOjAyLjgwN1qtU291cmNlQWRkcmVzc6RjbHViq01lc3NhZ2VUeXBlpFNlbmSoTGFuZ3VhZ2WmUHl0aG9uskRlc3RpbmF0aW9uQWRkcmVzc6ZzdHVkaW+tRGVsaXZlcnlOb3RlZK1ob2xkOjkxMTlkMjc4rGNvbnRlbnRfdHlwZbBhcHBsaWNhdGlvbi9qc29usGNvbnRlbnRfZW5jb2RpbmeoaWRlbnRpdHk=","source":"studio","createdAt":1767225602851}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (9, 'f8c0ffd1-e086-4120-9160-b5777c6db806', 'servicebus.waiting:club:c997c83a-c763-54af-a998-a6aa8f2f38ea', 1767225602974, 1767225602974, 0, '{"id":"f8c0ffd1-e086-4120-9160-b5777c6db806","type":"ServiceBus.Waiting","body":"hKRib2R5xAt7IkNlbnRzIjoyfadoZWFkZXJziKhUeXBlTmFtZaZDaGFyZ2WpTWVzc2FnZUlk2SRiNzAzOTMxMy1mY2JjLTRiNWQtODg2Ni0wY2Y4ODQyZjRhNjioVGltZVNlbnS4MjAyNi0wMS0wMVQwMDowMDowMi44NzdarVNvdXJjZUFkZHJlc3OkY2x1YqtNZXNzYWdlVHlwZaRTZW5kqExhbmd1YWdlplB5dGhvbrJEZXN0aW5hdGlvbkFkZHJlc3OkY2x1Yq1EZWxpdmVyeU5vdGVkrWhvbGQ6YzhhYWI3MDWsY29udGVudF90eXBlsGFwcGxpY2F0aW9uL2pzb26wY29udGVudF9lbmNvZGluZ6hpZGVudGl0eQ==","source":"club","createdAt":1767225602974}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (12, '1b648fae-5b67-5544-8eec-be1e75be25ba', 'club', 1767312003012, 1767312003012, 0, '{"id":"1b648fae-5b67-5544-8eec-be1e75be25ba","type":"ServiceBus.Gathered[prepare]","body":"{\"Scatter\":\"c7ca0b4d933a\"}","source":"club","createdAt":1767225603011,"to":"club","headers":{"SagaTimeout":"saga:95b8a070215fd97f66b90348-1:club.Album:holiday"},"kind":"timeout","dueAt":1767312003012,"cause":"_z1H-2pSqwb2NugDvstArA"}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (8, 'servicebus.waiting:club:c997c83a-c763-54af-a998-a6aa8f2f38ea', 'servicebus.waiting:club', 1767225613103, 1767225613103, 1, '{"id":"servicebus.waiting:club:c997c83a-c763-54af-a998-a6aa8f2f38ea","type":"ServiceBus.WaitingList","body":"{\"kind\":\"limit\",\"name\":\"provider\",\"key\":\"*\"}","source":"club","createdAt":1767225602974}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (13, 'servicebus.waiting:studio:6e465f3c-b817-5758-b54c-455b7a8c2d2d', 'servicebus.waiting:studio', 1767225603291, 1767225603291, 0, '{"id":"servicebus.waiting:studio:6e465f3c-b817-5758-b54c-455b7a8c2d2d","type":"ServiceBus.WaitingList","body":"{\"kind\":\"type\",\"name\":\"Retouch\",\"key\":\"*\"}","source":"studio","createdAt":1767225603291}');
INSERT INTO public.servicebus_timeouts OVERRIDING SYSTEM VALUE VALUES (14, 'd3653265-2827-4a80-8427-5edbd76cc9f2', 'servicebus.waiting:studio:6e465f3c-b817-5758-b54c-455b7a8c2d2d', 1767225603291, 1767225603291, 0, '{"id":"d3653265-2827-4a80-8427-5edbd76cc9f2","type":"ServiceBus.Waiting","body":"hKRib2R5xBR7IlBob3RvIjoicG9ydHJhaXQifadoZWFkZXJzirBSZXF1ZXN0TWVzc2FnZUlk2UFzYWdhOjk1YjhhMDcwMjE1ZmQ5N2Y2NmI5MDM0OC0xOmNsdWIuQWxidW0vYzdjYTBiNGQ5MzNhLjA6aG9saWRhea1TYWdhT25GYWlsdXJl2cZbIlNlcnZpY2VCdXMuRmFpbGVkIiwic2FnYTo5NWI4YTA3MDIxNWZkOTdmNjZiOTAzNDgtMTpjbHViLkFsYnVtL2M3Y2EwYjRkOTMzYS4wOmhvbGlkYXkiLCJkYjIwOTY5ZS0zOWFjLTUwOTItOWRmNy1lYzgxZjIzMDI3MDAiLCJmM2UyMTQyYzIwNzM0ODgwNGM1MmU2NTNmZTE5Y2U0MCIsImQ0MzVhNWM3M2ZkNTNhMDYwYzk4ODRmNGQ3OWM4MjJlIl2oVHlwZU5hbWWnUmV0b3VjaKlNZXNzYWdlSWTZJGRiMjA5NjllLTM5YWMtNTA5Mi05ZGY3LWVjODFmMjMwMjcwMKhUaW1lU2VudLgyMDI2LTAxLTAxVDAwOjAwOjAzLjAxMVqtU291cmNlQWRkcmVzc6RjbHViq01lc3NhZ2VUeXBlpFNlbmSoTGFuZ3VhZ2WmUHl0aG9uskRlc3RpbmF0aW9uQWRkcmVzc6ZzdHVkaW+tRGVsaXZlcnlOb3RlZK1ob2xkOjk0NDFmZjA3rGNvbnRlbnRfdHlwZbBhcHBsaWNhdGlvbi9qc29usGNvbnRlbnRfZW5jb2RpbmeoaWRlbnRpdHk=","source":"studio","createdAt":1767225603291}');
SELECT pg_catalog.setval('public.servicebus_messages_id_seq', 22, true);
SELECT pg_catalog.setval('public.servicebus_timeouts_number_seq', 15, true);
ALTER TABLE ONLY public.servicebus_consumers
    ADD CONSTRAINT servicebus_consumers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.servicebus_marks
    ADD CONSTRAINT servicebus_marks_pkey PRIMARY KEY (record_id, mark);
ALTER TABLE ONLY public.servicebus_messages
    ADD CONSTRAINT servicebus_messages_pkey PRIMARY KEY (queue, holder, due_at, id);
ALTER TABLE ONLY public.servicebus_queues
    ADD CONSTRAINT servicebus_queues_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.servicebus_sagas
    ADD CONSTRAINT servicebus_sagas_pkey PRIMARY KEY (data_type, correlation_id);
ALTER TABLE ONLY public.servicebus_schema
    ADD CONSTRAINT servicebus_schema_pkey PRIMARY KEY (part);
ALTER TABLE ONLY public.servicebus_subscriptions
    ADD CONSTRAINT servicebus_subscriptions_pkey PRIMARY KEY (type, queue);
ALTER TABLE ONLY public.servicebus_timeouts
    ADD CONSTRAINT servicebus_timeouts_pkey PRIMARY KEY (id);
CREATE INDEX servicebus_sagas_by_age ON public.servicebus_sagas USING btree (status, data_type, created_at, correlation_id) WHERE (created_at IS NOT NULL);
CREATE INDEX servicebus_sagas_by_status ON public.servicebus_sagas USING btree (status, data_type, correlation_id) WHERE (status IS NOT NULL);
CREATE INDEX servicebus_sagas_expiring ON public.servicebus_sagas USING btree (data_type, expires_at) WHERE ((expires_at IS NOT NULL) AND (effects = 0));
CREATE INDEX servicebus_sagas_with_effects ON public.servicebus_sagas USING btree (data_type, oldest_effect_at) WHERE (oldest_effect_at IS NOT NULL);
CREATE INDEX servicebus_search_club_member_plan_72de1c371bb9 ON public.servicebus_sagas USING btree (COALESCE(hashtextextended(((document #>> ARRAY['plan'::text]) COLLATE "C"), (0)::bigint), (0)::bigint), COALESCE(status, ''::text), correlation_id) WHERE (data_type = 'club.Member'::text);
CREATE INDEX servicebus_search_club_member_stateversion_b467202e3885 ON public.servicebus_sagas USING btree (COALESCE(hashtextextended(((document #>> ARRAY['_saga'::text, 'stateVersion'::text]) COLLATE "C"), (0)::bigint), (0)::bigint), COALESCE(status, ''::text), correlation_id) WHERE (data_type = 'club.Member'::text);
CREATE INDEX servicebus_timeouts_available ON public.servicebus_timeouts USING btree (endpoint, available_at, number);
