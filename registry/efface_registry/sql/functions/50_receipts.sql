-- Receipts and watermarks. Both are derived from the requests' rows, so neither can be ahead of
-- them.

CREATE FUNCTION efface.get_watermarks(
    OUT "position" bigint, OUT watermark bigint, OUT scrub_watermark bigint
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    "position" := efface._get_ledger_head();
    watermark := coalesce(
        (SELECT min(r.position) - 1 FROM efface.requests r WHERE erased_at IS NULL), "position");
    scrub_watermark := coalesce(
        (SELECT min(r.position) - 1 FROM efface.requests r WHERE scrubbed_at IS NULL), "position");
END $$;

-- The one definition of a request's status.
CREATE FUNCTION efface._derive_status(
    p_held_count bigint, p_erased_at timestamptz, p_scrubbed_at timestamptz
) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_held_count > 0 THEN 'held' WHEN p_scrubbed_at IS NOT NULL THEN 'scrubbed'
        WHEN p_erased_at IS NOT NULL THEN 'erased' ELSE 'fenced' END
$$;

-- A request with held items is finished only when the releases that resumed it are. Returns
-- `request` with the combined state of all those `positions`. `scrub_epoch` is null until each has
-- one.
CREATE FUNCTION efface._merge_releases(INOUT request efface.requests, OUT positions bigint[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
    positions := ARRAY[request.position];
    IF request.held = 0 THEN
        RETURN;
    END IF;
    SELECT count(*) FILTER (WHERE resumed_by IS NULL), positions || array_agg(DISTINCT resumed_by)
    INTO request.held, positions FROM efface.held_items WHERE position = request.position;
    SELECT CASE WHEN request.held = 0 AND every(erased_at IS NOT NULL) THEN max(erased_at) END,
        CASE WHEN request.held = 0 AND every(scrubbed_at IS NOT NULL) THEN max(scrubbed_at) END,
        CASE WHEN every(scrub_epoch IS NOT NULL) THEN max(scrub_epoch) END
    INTO request.erased_at, request.scrubbed_at, request.scrub_epoch FROM efface.requests
    WHERE position = ANY (positions);
END $$;

CREATE FUNCTION efface._get_merged_status(p_request efface.requests) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT efface._derive_status((request).held, (request).erased_at, (request).scrubbed_at)
    FROM efface._merge_releases(p_request)
$$;

-- It is inlined, so a request without held items costs no function call.
CREATE FUNCTION efface._get_status(p_request efface.requests) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p_request.held > 0 THEN efface._get_merged_status(p_request)
        ELSE efface._derive_status(0, p_request.erased_at, p_request.scrubbed_at) END
$$;

-- Whether neither the primary nor any store that has acked had a match.
CREATE FUNCTION efface._has_no_matches(p_request efface.requests) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT p_request.reason = 'absent' AND p_request.held = 0 AND NOT EXISTS (
        SELECT FROM efface.acks
        WHERE position = p_request.position AND outcome IN ('purged', 'confirmed') OFFSET 0)
$$;

-- For a repeated request that matched nothing: the id of the latest earlier one that had a match.
CREATE FUNCTION efface._find_earlier_request(p_request efface.requests) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_request efface.requests := p_request;
BEGIN
    WHILE efface._has_no_matches(v_request) LOOP
        SELECT * INTO v_request FROM efface.requests WHERE position = v_request.previous_position;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
    END LOOP;
    RETURN (SELECT id FROM efface.ledger
        WHERE position = nullif(v_request.position, p_request.position));
END $$;

-- How many of a request's held items are records. The others are ids and references.
CREATE FUNCTION efface._count_withheld_records(p_position bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT count(*) FROM efface.held_items
        WHERE position = p_position AND resumed_by IS NULL
            AND (SELECT kind <> 'reference' FROM efface.generations WHERE id = generation));
END $$;

-- How a store's entries were removed. Null if it had none.
CREATE FUNCTION efface._get_removal_method(p_outcome text, p_scrubs boolean, p_method text)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_outcome IN ('confirmed', 'retained') THEN p_outcome
        WHEN p_outcome <> 'purged' THEN NULL
        WHEN p_method IN ('masked', 'retained', 'key_destroyed') THEN p_method
        WHEN p_scrubs THEN 'overwritten' ELSE 'deleted' END
$$;

-- For each connected store, the rows of these requests by table, action and reason.
CREATE FUNCTION efface._sum_table_counts(p_positions bigint[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_object_agg(
        (SELECT name FROM efface.instances WHERE id = instance), tables), '{}')
    FROM (
        SELECT instance, jsonb_agg(to_jsonb(totals) - 'instance' ORDER BY "table", action) AS tables
        FROM (
            SELECT instance, "table", action, sum("rows") AS "rows", reason
            FROM efface.acks, json_to_recordset(tables)
                counts ("table" text, action text, "rows" bigint, reason text)
            WHERE position = ANY (p_positions || ARRAY (
                    SELECT resumed_by FROM efface.held_items WHERE position = ANY (p_positions)))
                AND tables IS NOT NULL AND EXISTS (SELECT FROM efface.connected_stores)
            GROUP BY instance, "table", action, reason
        ) totals GROUP BY instance
    ) stores
$$;

-- Volatile, so that it sees a forget made earlier in the same statement.
CREATE FUNCTION efface.get_receipt(p_position bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT json_build_object(
            'id', l.id, 'position', l.position, 'kind', l.kind, 'hash', encode(l.hash, 'hex'),
            'case', l.reason, 'actor', l.actor, 'fenced_at', l.at,
            'reason', r.reason, 'records', r.records, 'held', (merged.request).held,
            'matched_nothing', efface._has_no_matches(r),
            'earlier_request',
                CASE WHEN r.previous_position > 0 THEN efface._find_earlier_request(r) END,
            'held_records',
                CASE WHEN r.held > 0 THEN efface._count_withheld_records(r.position) ELSE 0 END,
            'status', efface._get_status(r),
            'erased_at', (merged.request).erased_at, 'scrubbed_at', (merged.request).scrubbed_at,
            'stores', ARRAY (
                SELECT (
                    SELECT json_build_object(
                        'store', i.store, 'instance', i.name, 'is_connected', i.role = 'connected',
                        'scrubs', coalesce(ack.scrubs, i.scrubs),
                        'method', efface._get_removal_method(ack.outcome,
                            coalesce(ack.scrubs, i.scrubs), coalesce(ack.method, i.method)),
                        'outcome', ack.outcome, 'removed', ack.removed, 'at', ack.at,
                        'tables', coalesce(ack.tables, '[]'),
                        'error', coalesce(ack.error, CASE WHEN ack.failing THEN i.error END))
                    FROM efface.instances i WHERE i.id = ack.instance)
                FROM (
                    SELECT instance, outcome, removed, at, false, NULL, scrubs, method, tables
                    FROM efface.acks WHERE position = ANY (merged.positions)
                    UNION ALL
                    SELECT instance, 'pending', 0, NULL, attempts > 0, error, NULL, NULL, NULL
                    FROM efface.outbox WHERE position = ANY (merged.positions)
                    UNION ALL
                    SELECT instance, 'retired', 0, at, false, NULL, NULL, NULL, NULL
                    FROM efface._find_unlisted_lost_instances(merged.positions)
                    ORDER BY 1
                ) ack (instance, outcome, removed, at, failing, error, scrubs, method, tables)),
            'residue', remaining.residue || efface._describe_external_copies(
                merged.positions, (merged.request).scrubbed_at),
            'stalled', remaining.is_permanent)
        FROM efface.ledger l, efface.requests r,
        efface._merge_releases(r) merged,
        LATERAL (
            -- Stalled only once every instance has scrubbed it or reported permanent residue.
            SELECT coalesce(array_agg(line) FILTER (WHERE line IS NOT NULL), '{}') AS residue,
                coalesce((merged.request).scrub_epoch IS NOT NULL AND every(is_permanent), false)
                    AS is_permanent
            FROM (
                SELECT i.name || ': ' || line,
                    i.is_residue_permanent AND i.attempted_epoch >= (merged.request).scrub_epoch
                FROM efface._get_unscrubbed_instances(
                    merged.positions, (merged.request).scrub_epoch) i
                LEFT JOIN unnest(i.residue) line ON true
                WHERE (merged.request).scrubbed_at IS NULL
                UNION ALL
                SELECT efface._describe_lost_disk(lost_instance), true
                FROM efface._find_blocking_lost_instances(merged.positions) lost_instance
            ) residue_lines (line, is_permanent)
        ) remaining
        WHERE l.position = p_position AND r.position = p_position);
END $$;

CREATE FUNCTION efface.get_receipts(p_positions bigint[]) RETURNS SETOF json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY SELECT efface.get_receipt(position) FROM unnest(p_positions) position;
END $$;

-- Whether all of these requests are stalled. Requests share stores, so the first usually decides.
CREATE FUNCTION efface.are_stalled(p_positions bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM efface.instances WHERE retired_at IS NULL AND is_residue_permanent)
        AND NOT EXISTS (SELECT FROM efface._find_blocking_lost_instances(p_positions))
        AND NOT EXISTS (SELECT FROM efface.held_items WHERE position = ANY (p_positions))
    THEN
        RETURN p_positions = '{}';
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM unnest(p_positions) position
        WHERE NOT (efface.get_receipt(position) ->> 'stalled')::boolean);
END $$;

-- The members of `p_positions` that a caller must still wait for. Held requests are excluded.
CREATE FUNCTION efface.filter_unfinished_requests(p_positions bigint[], p_scrubbed boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY (
        SELECT position FROM efface.requests r
        WHERE position = ANY (p_positions)
            AND efface._get_status(r) IN ('fenced', CASE WHEN p_scrubbed THEN 'erased' END)
        ORDER BY position);
END $$;
