-- A request's cases, and finding requests by what a person can read off a page.

-- Every case of a request: its own first, then those that were given when it was repeated.
CREATE FUNCTION efface.list_request_cases(p_position bigint) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY (
        SELECT reason FROM (
            SELECT reason, '-infinity'::timestamptz FROM efface.ledger WHERE position = p_position
            UNION ALL
            SELECT reason, at FROM efface.ledger WHERE kind = 'add_case'
                AND digests[1] = (SELECT id FROM efface.ledger WHERE position = p_position)
            UNION ALL
            SELECT b.reason, b.submitted_at FROM efface.batch_rows r, efface.batches b
            WHERE r.position = p_position AND b.number = r.batch
        ) cases (reason, at)
        WHERE reason IS NOT NULL GROUP BY reason ORDER BY min(at))
$$;

-- Runs in the transaction of a repeated forget.
CREATE FUNCTION efface.add_request_case(p_position bigint, p_case text, p_actor text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF p_case IS NOT NULL AND p_case <> ALL (efface.list_request_cases(p_position)) THEN
        PERFORM efface._append_and_apply_entry('add_case', tenant, ARRAY[id], NULL, p_case, p_actor)
        FROM efface.ledger WHERE position = p_position;
    END IF;
END $$;

-- The requests before `p_before`, newest first, whose case or ticket id is `p_case` in any letter
-- case, or whose id or batch's id is from `p_first_id` to `p_last_id`.
CREATE FUNCTION efface._find_matching_positions(
    p_tenant uuid, p_before bigint, p_case text, p_first_id uuid, p_last_id uuid, p_limit integer
) RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY (
        SELECT DISTINCT position FROM (
            (SELECT position FROM efface.ledger
                WHERE tenant = p_tenant AND lower(reason) = lower(p_case) AND reason IS NOT NULL
                    AND position < p_before AND kind <> 'add_case'
                ORDER BY position DESC LIMIT p_limit)
            UNION ALL
            SELECT (SELECT position FROM efface.ledger WHERE id = added.digests[1])
            FROM efface.ledger added
            WHERE tenant = p_tenant AND lower(reason) = lower(p_case) AND reason IS NOT NULL
                AND kind = 'add_case'
            UNION ALL
            SELECT (SELECT position FROM efface.batch_rows
                WHERE batch = f.batch AND "row" = coalesce(f.of_row, f."row"))
            FROM efface.file_rows f WHERE lower(ticket_id) = lower(p_case) AND ticket_id IS NOT NULL
                AND (SELECT tenant FROM efface.batches WHERE number = f.batch) = p_tenant
            UNION ALL
            SELECT position FROM efface.ledger WHERE id BETWEEN p_first_id AND p_last_id
            UNION ALL
            SELECT position FROM efface.batch_rows WHERE batch = ANY (ARRAY (
                SELECT number FROM efface.batches
                WHERE tenant = p_tenant AND lower(reason) = lower(p_case) AND reason IS NOT NULL
                UNION
                SELECT number FROM efface.batches WHERE id BETWEEN p_first_id AND p_last_id))
        ) matches
        WHERE position < p_before ORDER BY position DESC LIMIT p_limit)
$$;
