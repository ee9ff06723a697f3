-- The export of a person's data: a manifest from one snapshot, then its contents page by page. No
-- transaction stays open between pages, so a slow reader never delays a scrub.

-- Live generations about a person, and retired ones that a hold keeps, unless they were forgotten.
-- Each row is one page: a JSON array of entries whose contents total about p_page_bytes.
CREATE FUNCTION efface.get_export_manifest(p_subjects uuid[], p_page_bytes integer)
RETURNS TABLE (is_reference boolean, entries text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    c_entry_bytes CONSTANT integer := 2048;  -- the budget for metadata
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY
    WITH sized AS (
        SELECT r.generation, r.kind = 'reference' AS reference, c.byte_count,
            json_build_array(
                r.generation, r.generation_state, r.kind = 'replica', r.derived, r.shared,
                live.written_at, live.expires_at)::text AS entry
        FROM efface._find_affected_generations(efface._merge_aliases(p_subjects)) r
        CROSS JOIN LATERAL (
            SELECT octet_length(ciphertext) + coalesce(octet_length(vector), 0) + c_entry_bytes
            FROM efface.contents WHERE generation = r.generation OFFSET 0) c (byte_count)
        LEFT JOIN LATERAL (
            SELECT * FROM efface.records WHERE generation = r.generation OFFSET 0) live ON true
        WHERE r.generation_state = 'live' OR r.held AND r.generation_state <> 'forgotten'
    )
    SELECT reference, '[' || string_agg(entry, ',' ORDER BY generation) || ']'
    FROM (
        SELECT *, div(sum(byte_count) OVER (PARTITION BY reference ORDER BY generation),
            p_page_bytes) AS page
        FROM sized
    ) paged
    GROUP BY reference, page ORDER BY page;
END $$;

-- A generation that has been forgotten or purged since the manifest was read has no row.
CREATE FUNCTION efface.get_export_page(p_generations bigint[])
RETURNS SETOF efface.contents LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY SELECT * FROM efface.get_contents(p_generations, true) c
    WHERE efface._get_generation_state(c.generation) <> 'forgotten' ORDER BY c.generation;
END $$;
