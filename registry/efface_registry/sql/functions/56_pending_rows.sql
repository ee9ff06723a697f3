-- The rows of batches that are not fenced yet: what they would erase, and whom they cover.

-- False if an earlier request covers the row, or a reinstatement has followed the submission.
CREATE FUNCTION efface._will_row_run(p_batch efface.batches, p_digest uuid, p_received date)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT (
        EXISTS (SELECT FROM efface.fences WHERE digest = p_digest AND reinstated > p_batch.ticket)
        OR p_batch.skips_covered
            AND (efface._find_covering_fence(p_digest, p_received)).position IS NOT NULL);
END $$;

-- `kind_counts` has the number of rows by the last byte of their digest. `records` counts the live
-- records of the first `p_max_rows` rows, up to `p_max_records`.
CREATE FUNCTION efface.preview_pending_rows(
    p_batch uuid, p_max_rows integer, p_max_records integer,
    OUT kind_counts json, OUT records bigint, OUT is_truncated boolean, OUT mentions bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_batch efface.batches;
BEGIN
    PERFORM efface._require_verified();
    SELECT * INTO v_batch FROM efface.batches WHERE id = p_batch;
    SELECT coalesce(json_object_agg(kind, row_count), '{}'),
        coalesce(sum(row_count), 0) > p_max_rows
    INTO kind_counts, is_truncated FROM (
        SELECT get_byte(uuid_send(digest), 15) AS kind, count(*) AS row_count
        FROM efface.staged_rows WHERE batch = v_batch.number GROUP BY 1) kinds;
    SELECT count(DISTINCT id), is_truncated OR count(*) = p_max_records
    INTO records, is_truncated FROM (
        SELECT g.id FROM (
            SELECT efface._get_aliases(digest) AS aliases FROM efface.staged_rows
            WHERE batch = v_batch.number AND efface._will_row_run(v_batch, digest, received)
            ORDER BY "row" LIMIT p_max_rows
        ) pending, LATERAL (
            SELECT id FROM efface.generations
            WHERE lineage_digests && pending.aliases AND kind <> 'reference' OFFSET 0) g
        WHERE efface._get_generation_state(g.id) = 'live' LIMIT p_max_records) matches;
    SELECT count(DISTINCT key) INTO mentions
    FROM efface.staged_mentions, unnest(keys) key WHERE batch = p_batch;
END $$;

-- The oldest `p_limit` batches of `p_tenant` that have yet to fence one of `p_digests` or an alias.
CREATE FUNCTION efface.find_pending_batches(p_tenant uuid, p_digests uuid[], p_limit integer)
RETURNS TABLE (id text, waiting_status text, starts_at timestamptz) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_aliases uuid[] := efface._merge_aliases(p_digests);
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY
    SELECT b.id::text, efface._get_waiting_status(b), b.starts_at FROM efface.batches b
    WHERE b.number = ANY (ARRAY (
            SELECT number FROM efface.batches WHERE finished_at IS NULL AND processed_count < size))
        AND b.tenant = p_tenant AND EXISTS (
            SELECT FROM (
                SELECT digest, received FROM efface.staged_rows
                WHERE batch = b.number AND digest = ANY (v_aliases) OFFSET 0) matches
            WHERE efface._will_row_run(b, digest, received) OFFSET 0)
    ORDER BY b.number LIMIT p_limit;
END $$;
