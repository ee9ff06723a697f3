-- The report of a period. A request belongs to the time at which it, or its batch, was submitted.
--
-- Each page is one statement, so no snapshot stays open while a caller reads slowly. A batch's
-- requests are paged by row and never from the ledger, so one that is fenced meanwhile appears once.

-- `result` is the JSON of a `RequestResult` in repositories/reports.py.
CREATE FUNCTION efface._get_request_result(p_position bigint, p_has_connected_stores boolean)
RETURNS TABLE (result json) LANGUAGE sql STABLE AS $$
    SELECT json_build_array(
        efface._get_status(r), (merged.request).erased_at, (merged.request).scrubbed_at, r.records,
        CASE WHEN r.reason = 'absent' THEN efface._has_no_matches(r) ELSE false END, r.held > 0,
        CASE WHEN p_has_connected_stores THEN efface._get_unscrubbed_stores(ARRAY[p_position])
            ELSE '{}' END,
        CASE WHEN p_has_connected_stores THEN efface._sum_table_counts(ARRAY[p_position])
            ELSE '{}' END,
        CASE WHEN (SELECT max(position) FROM efface.external_copies) IS NULL THEN false
            ELSE efface._describe_external_copies(
                (efface._merge_releases(r)).positions, (merged.request).scrubbed_at) <> '{}' END)
    FROM efface.requests r, LATERAL (
        SELECT CASE WHEN r.held > 0 THEN (efface._merge_releases(r)).request ELSE r END AS request
        OFFSET 0) merged
    WHERE r.position = p_position
$$;

CREATE FUNCTION efface._get_clock_json(p_position bigint) RETURNS TABLE (clock json)
LANGUAGE sql STABLE AS $$
    SELECT json_build_array(law, received, due, extended) FROM efface.clocks
    WHERE position = p_position
$$;

-- The requests that no batch made, among the tenant's next `p_limit` ledger entries after
-- `p_after`. `last_position` is null after the last page.
CREATE FUNCTION efface.get_single_report_page(
    p_tenant uuid, p_start timestamptz, p_end timestamptz, p_after bigint, p_limit integer,
    OUT requests text, OUT last_position bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_has_connected_stores boolean :=
        EXISTS (SELECT FROM efface.instances WHERE role = 'connected');
BEGIN
    PERFORM efface._require_verified();
    WITH entries AS MATERIALIZED (
        SELECT position, id, at, kind, reason, actor FROM efface.ledger
        WHERE (tenant, position) > (p_tenant, p_after) AND tenant <= p_tenant AND tenant IS NOT NULL
        ORDER BY tenant, position LIMIT p_limit
    )
    SELECT (SELECT max(position) FROM entries), coalesce(json_agg(json_build_array(
        e.at, e.id, NULL, NULL, NULL, e.reason, e.kind, e.actor, NULL,
        (SELECT clock FROM efface._get_clock_json(e.position)),
        (SELECT result FROM efface._get_request_result(e.position, v_has_connected_stores))
    ) ORDER BY e.position), '[]')
    INTO last_position, requests
    FROM entries e
    WHERE e.at >= p_start AND e.at < p_end AND starts_with(e.kind, 'forget_') AND NOT EXISTS (
        SELECT FROM efface.batch_rows WHERE position = e.position AND NOT replayed OFFSET 0);
END $$;

-- The next `p_limit` rows of one batch. `state` is null for a row that made a request.
CREATE FUNCTION efface._get_batch_report_rows(
    p_batch efface.batches, p_after integer, p_limit integer, p_has_connected_stores boolean
) RETURNS TABLE ("row" integer, request json) LANGUAGE sql STABLE AS $$
    SELECT page."row", json_build_array(
        p_batch.submitted_at, l.id, p_batch.id, page."row",
        (SELECT ticket_id FROM efface.file_rows WHERE batch = p_batch.number AND "row" = page."row"),
        p_batch.reason, l.kind, p_batch.actor, page.state,
        CASE WHEN page.state IS NULL THEN (SELECT clock FROM efface._get_clock_json(page.position))
            ELSE page.clock END,
        CASE WHEN page.state IS NULL THEN (
            SELECT result FROM efface._get_request_result(page.position, p_has_connected_stores))
        END)
    FROM (
        (SELECT "row", position, NULL::json AS clock, CASE WHEN has_data OR reinstated THEN 'not_run'
                WHEN replayed THEN 'repeated' END AS state
            FROM efface.batch_rows
            WHERE batch = p_batch.number AND "row" > p_after ORDER BY "row" LIMIT p_limit)
        UNION ALL
        (SELECT "row", NULL, NULL, 'cancelled' FROM efface.cancelled_rows
            WHERE batch = p_batch.number AND "row" > p_after ORDER BY "row" LIMIT p_limit)
        UNION ALL
        (SELECT "row", NULL,
                CASE WHEN due IS NOT NULL THEN json_build_array(law, received, due, extended) END,
                coalesce(efface._get_waiting_status(p_batch), 'queued')
            FROM efface.staged_rows
            WHERE batch = p_batch.number AND "row" > p_after ORDER BY "row" LIMIT p_limit)
        ORDER BY 1 LIMIT p_limit
    ) page LEFT JOIN LATERAL (
        SELECT id, kind FROM efface.ledger WHERE position = page.position OFFSET 0) l ON true
    ORDER BY page."row"
$$;

-- Up to `p_limit` rows that follow row `p_after_row` of batch `p_batch`, and the key of the last.
-- `last_batch` is null after the last page.
CREATE FUNCTION efface.get_batch_report_page(
    p_tenant uuid, p_start timestamptz, p_end timestamptz, p_batch bigint, p_after_row integer,
    p_limit integer, OUT requests text, OUT last_batch bigint, OUT last_row integer
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_has_connected_stores boolean :=
        EXISTS (SELECT FROM efface.instances WHERE role = 'connected');
    v_batch efface.batches;
    v_row record;
    v_requests json[] := '{}';
BEGIN
    PERFORM efface._require_verified();
    FOR v_batch IN SELECT * FROM efface.batches
        WHERE tenant = p_tenant AND number >= p_batch
            AND submitted_at >= p_start AND submitted_at < p_end
        ORDER BY number
    LOOP
        FOR v_row IN SELECT * FROM efface._get_batch_report_rows(
            v_batch, CASE WHEN v_batch.number = p_batch THEN p_after_row ELSE 0 END,
            p_limit - cardinality(v_requests), v_has_connected_stores)
        LOOP
            v_requests := v_requests || v_row.request;
            last_row := v_row."row";
        END LOOP;
        IF cardinality(v_requests) = p_limit THEN
            last_batch := v_batch.number;
            EXIT;
        END IF;
    END LOOP;
    requests := to_json(v_requests);
END $$;

-- The requests that were submitted before `p_start`, and are not erased yet.
CREATE FUNCTION efface.count_earlier_open_requests(p_tenant uuid, p_start timestamptz)
RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT (
        SELECT count(*) FROM (
            SELECT position FROM efface.requests WHERE erased_at IS NULL
            UNION SELECT position FROM efface.requests r
            WHERE held > 0 AND efface._get_status(r) IN ('held', 'fenced')
        ) unerased, LATERAL (
            SELECT tenant, kind, at FROM efface.ledger WHERE position = unerased.position OFFSET 0) l
        WHERE l.tenant = p_tenant AND starts_with(l.kind, 'forget_') AND p_start > coalesce((
            SELECT min(b.submitted_at) FROM efface.batch_rows r, efface.batches b
            WHERE r.position = unerased.position AND NOT r.replayed AND b.number = r.batch), l.at)
    ) + (
        SELECT coalesce(sum(size - processed_count), 0) FROM efface.batches
        WHERE finished_at IS NULL AND tenant = p_tenant AND submitted_at < p_start)
$$;

-- For each of the `p_limit` most used reasons, the holds that were placed or released in the period
-- and those in force now. The row with a null `reason` has the totals of all reasons.
CREATE FUNCTION efface.count_report_holds(
    p_tenant uuid, p_start timestamptz, p_end timestamptz, p_limit integer
) RETURNS TABLE (reason text, placed bigint, released bigint, active bigint)
LANGUAGE sql STABLE AS $$
    SELECT reason, count(*) FILTER (WHERE kind = 'hold'), count(*) FILTER (WHERE kind = 'release'),
        count(*) FILTER (WHERE kind = 'active')
    FROM (
        SELECT reason, kind FROM efface.ledger
        WHERE tenant = p_tenant AND kind IN ('hold', 'release') AND at >= p_start AND at < p_end
        UNION ALL
        SELECT reason, 'active' FROM efface.find_holds(p_tenant, 9223372036854775807, NULL)
    ) events
    GROUP BY ROLLUP (reason) ORDER BY grouping(reason) DESC, count(*) DESC, reason LIMIT p_limit + 1
$$;
