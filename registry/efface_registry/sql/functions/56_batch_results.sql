-- The outcomes of a batch's rows, and its totals.

-- The processed rows. A row without a match in the primary may still match in a store.
CREATE FUNCTION efface._get_row_results(p_batch bigint, p_after integer, p_limit integer)
RETURNS TABLE (
    "row" integer, "position" bigint, status text, records integer, matched_nothing boolean,
    replayed boolean, reinstated boolean, covered boolean, has_data boolean, earlier_request uuid
) LANGUAGE sql AS $$
    SELECT b."row", b.position, efface._get_status(r), r.records,
        NOT b.has_data AND efface._has_no_matches(r) AND earlier.id IS NULL,
        b.replayed, b.reinstated, b.covered, b.has_data, earlier.id
    FROM efface.batch_rows b, LATERAL (
        SELECT * FROM efface.requests WHERE position = b.position OFFSET 0) r, LATERAL (
        SELECT CASE WHEN r.previous_position > 0 THEN efface._find_earlier_request(r) END AS id
    ) earlier
    WHERE b.batch = p_batch AND b."row" > p_after
    ORDER BY b."row" LIMIT p_limit
$$;

CREATE FUNCTION efface.get_batch_outcomes(p_batch bigint, p_after integer, p_limit integer)
RETURNS TABLE (
    "row" integer, status text, request text, records integer, matched_nothing boolean,
    replayed boolean, reinstated boolean, due date, covered boolean, has_data boolean,
    earlier_request text, entries bigint
) LANGUAGE sql AS $$
    SELECT efface._require_verified();
    SELECT r."row", r.status, (SELECT id::text FROM efface.ledger WHERE position = r.position),
        r.records, r.matched_nothing, r.replayed, r.reinstated,
        (SELECT due FROM efface.clocks WHERE position = r.position), r.covered, r.has_data,
        r.earlier_request::text, (
            SELECT coalesce(sum(removed), 0)::bigint FROM efface.acks
            WHERE position = r.position
                AND instance + 0 = ANY (ARRAY (SELECT instance FROM efface.connected_stores)))
    FROM efface._get_row_results(p_batch, p_after, p_limit) r
    UNION ALL (
        SELECT "row", 'cancelled', NULL, 0, false, false, false, NULL, false, false, NULL, 0
        FROM efface.cancelled_rows
        WHERE batch = p_batch AND "row" > p_after ORDER BY "row" LIMIT p_limit)
    UNION ALL (
        SELECT "row", (
                SELECT coalesce(efface._get_waiting_status(b), 'queued') FROM efface.batches b
                WHERE number = p_batch),
            NULL, 0, false, false, false, due, false, false, NULL, 0
        FROM efface.staged_rows
        WHERE batch = p_batch AND "row" > p_after ORDER BY "row" LIMIT p_limit)
    ORDER BY 1 LIMIT p_limit
$$;

-- `request` is that of the row that a duplicate repeats.
CREATE FUNCTION efface.get_file_rows(p_batch bigint, p_after integer, p_limit integer)
RETURNS TABLE ("row" integer, ticket_id text, result text, detail text, request text)
LANGUAGE sql STABLE AS $$
    SELECT efface._require_verified();
    SELECT "row", ticket_id, result, detail, (
        SELECT id::text FROM efface.batch_rows r JOIN efface.ledger USING (position)
        WHERE r.batch = p_batch AND r."row" = f.of_row)
    FROM efface.file_rows f WHERE batch = p_batch AND "row" > p_after ORDER BY "row" LIMIT p_limit
$$;

-- The connected stores in which these requests' entries were not overwritten, with each one's
-- method.
CREATE FUNCTION efface._get_unscrubbed_stores(p_positions bigint[]) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_object_agg(name, method), '{}') FROM (
        SELECT i.name, max(ack.method) AS method
        FROM efface.instances i, unnest(p_positions || ARRAY (
            SELECT DISTINCT resumed_by FROM efface.held_items WHERE position = ANY (p_positions)
        )) request, LATERAL (
            SELECT efface._get_removal_method(
                a.outcome, coalesce(a.scrubs, i.scrubs), coalesce(a.method, i.method)) AS method
            FROM efface.acks a WHERE a.position = request AND a.instance = i.id OFFSET 0) ack
        WHERE i.role = 'connected' AND ack.method <> 'overwritten' GROUP BY i.name
    ) stores
    WHERE EXISTS (SELECT FROM efface.connected_stores)
$$;

CREATE FUNCTION efface._get_batch_totals(p_batch bigint) RETURNS json LANGUAGE sql AS $$
    SELECT to_json(totals) FROM (
        SELECT count(*) FILTER (WHERE status = 'fenced') AS fenced,
            count(*) FILTER (WHERE status = 'erased') AS erased,
            count(*) FILTER (WHERE status = 'scrubbed') AS scrubbed,
            count(*) FILTER (WHERE status = 'held') AS held,
            coalesce(sum(records) FILTER (WHERE NOT replayed), 0) AS records,
            count(*) FILTER (WHERE matched_nothing) AS matched_nothing,
            count(*) FILTER (WHERE replayed) AS replayed,
            count(*) FILTER (WHERE reinstated) AS reinstated,
            count(*) FILTER (WHERE has_data) AS covered_with_data,
            efface._get_unscrubbed_stores(array_agg(position)) AS not_scrubbed,
            efface._sum_table_counts(array_agg(position)) AS tables
        FROM efface._get_row_results(p_batch, 0, NULL)
    ) totals
$$;

CREATE FUNCTION efface.get_batch_summary(p_batch bigint) RETURNS json LANGUAGE sql AS $$
    SELECT efface._require_verified();
    SELECT (to_jsonb(b) || coalesce(b.totals, efface._get_batch_totals(b.number))::jsonb
        || jsonb_build_object('waiting_status', efface._get_waiting_status(b)))::json
    FROM efface.batches b WHERE number = p_batch
$$;

-- A null `p_tenant` means all tenants.
CREATE FUNCTION efface.get_tenant_intake_counts(
    p_tenant uuid, OUT queued bigint, OUT callbacks bigint, OUT refused bigint,
    OUT scheduled bigint, OUT awaiting_approval bigint
) LANGUAGE sql STABLE AS $$
    SELECT coalesce(sum(row_count) FILTER (WHERE status IS NULL), 0),
        (SELECT count(*) FILTER (WHERE tenant = coalesce(p_tenant, tenant))
         FROM efface.batches WHERE callback_at IS NOT NULL),
        (SELECT count(*) FILTER (WHERE tenant = coalesce(p_tenant, tenant))
         FROM efface.batches
         WHERE refusal IS NOT NULL AND submitted_at > now() - interval '30 days'),
        coalesce(sum(row_count) FILTER (WHERE status = 'scheduled'), 0),
        coalesce(sum(row_count) FILTER (WHERE status = 'awaiting_approval'), 0)
    FROM (
        SELECT size - processed_count, efface._get_waiting_status(b) FROM efface.batches b
        WHERE finished_at IS NULL AND tenant = coalesce(p_tenant, tenant)
    ) unfinished (row_count, status)
$$;

CREATE FUNCTION efface.get_intake_counts(
    OUT queued bigint, OUT callbacks bigint, OUT refused bigint,
    OUT scheduled bigint, OUT awaiting_approval bigint
) LANGUAGE sql STABLE AS $$
    SELECT * FROM efface.get_tenant_intake_counts(NULL)
$$;
