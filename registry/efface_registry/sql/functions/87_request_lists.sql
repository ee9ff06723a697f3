-- Listing requests, at a cost that does not grow with the ledger.

-- Candidate positions, newest first, from the index that best fits the filter.
CREATE FUNCTION efface._find_candidate_positions(
    p_tenant uuid, p_before bigint, p_status text, p_reason text, p_case text,
    p_first_id uuid, p_last_id uuid, p_is_missed boolean, p_limit integer
) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF p_case IS NOT NULL THEN
        RETURN efface._find_matching_positions(
            p_tenant, p_before, p_case, p_first_id, p_last_id, p_limit);
    ELSIF p_is_missed THEN
        RETURN ARRAY (
            SELECT position FROM efface._get_missed_requests()
            WHERE tenant = p_tenant AND position < p_before
            ORDER BY position DESC LIMIT p_limit);
    ELSIF p_status IN ('fenced', 'erased', 'held') THEN
        RETURN ARRAY (
            (SELECT position FROM efface.requests WHERE held > 0 AND position < p_before
                ORDER BY position DESC LIMIT p_limit)
            UNION
            (SELECT position FROM efface.requests
                WHERE p_status = 'fenced' AND erased_at IS NULL AND position < p_before
                ORDER BY position DESC LIMIT p_limit)
            UNION
            (SELECT position FROM efface.requests
                WHERE p_status = 'erased' AND scrubbed_at IS NULL AND position < p_before
                ORDER BY position DESC LIMIT p_limit)
            ORDER BY position DESC LIMIT p_limit);
    ELSIF p_reason <> 'live' THEN
        RETURN ARRAY (
            SELECT position FROM efface.requests
            WHERE reason = p_reason AND reason <> 'live' AND position < p_before
            ORDER BY position DESC LIMIT p_limit);
    END IF;
    -- Written as a range, so that the planner cannot prefer to filter the primary key.
    RETURN ARRAY (
        SELECT position FROM efface.ledger
        WHERE (tenant, position) > (p_tenant, 0) AND (tenant, position) < (p_tenant, p_before)
            AND tenant IS NOT NULL
        ORDER BY tenant DESC, position DESC LIMIT p_limit);
END $$;

-- One page of a tenant's requests, newest first. It examines at most `c_max_candidates`, so a page
-- can be short and still have a `next`.
CREATE FUNCTION efface.find_requests(
    p_tenant uuid, p_before bigint, p_status text, p_reason text, p_kind text, p_case text,
    p_first_id uuid, p_last_id uuid, p_is_missed boolean,
    p_limit integer, OUT positions bigint[], OUT next bigint
) LANGUAGE plpgsql AS $$
DECLARE
    c_max_candidates CONSTANT integer := 2000;
    v_candidates bigint[] :=
        efface._find_candidate_positions(
            p_tenant, p_before, p_status, p_reason, p_case, p_first_id, p_last_id, p_is_missed,
            c_max_candidates);
BEGIN
    positions := ARRAY (
        SELECT c.position FROM unnest(v_candidates) WITH ORDINALITY c (position, rank)
        WHERE (SELECT l.tenant = p_tenant AND l.kind = coalesce(p_kind, l.kind)
                FROM efface.ledger l WHERE l.position = c.position)
            AND (SELECT r.reason = coalesce(p_reason, r.reason)
                    AND (p_reason IS DISTINCT FROM 'absent' OR efface._has_no_matches(r))
                    AND (p_status IS NULL OR efface._get_status(r) = p_status)
                FROM efface.requests r WHERE r.position = c.position)
            AND (NOT p_is_missed OR (
                SELECT efface._is_deadline_missed(position, due) FROM efface.clocks
                WHERE position = c.position))
        ORDER BY rank LIMIT p_limit + 1);
    IF cardinality(positions) > p_limit THEN
        positions := positions[:p_limit];
        next := positions[p_limit];
    ELSE
        next := v_candidates[c_max_candidates];
    END IF;
END $$;
