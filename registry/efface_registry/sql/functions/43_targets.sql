-- Targets: retiring the generations that a forget matches, and listing them for the stores.

-- Limits a row of efface.targets to 1,000 generations.
CREATE FUNCTION efface._get_chunk_number(p_row_number bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT p_row_number / 1000
$$;

CREATE FUNCTION efface._add_targets(p_position bigint, p_generations bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO efface.targets (position, kind, scope, scopes, generations)
    SELECT p_position, kind, CASE WHEN kind = 'reference' THEN scope END,
        array_agg(scope) FILTER (WHERE kind <> 'reference'), array_agg(id)
    FROM (
        SELECT id, scope, kind,
            efface._get_chunk_number(row_number() OVER (ORDER BY scope)) AS chunk_number
        FROM efface.generations WHERE id = ANY (p_generations)
    ) g
    GROUP BY 2, 3, chunk_number;
END $$;

-- Whether a forget targets a generation directly, not as a replica or a derived record. A request's
-- `reason` describes these generations.
CREATE FUNCTION efface._is_direct_target(
    p_kind efface.generation_kind, p_own_digests uuid[], p_entry_kind text, p_digests uuid[]
) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT p_own_digests && p_digests
        AND (p_kind = 'record' OR p_kind = 'replica' AND p_entry_kind <> 'forget_subject')
$$;

-- Opens or extends the request of each entry, with the matching records as its targets. Returns the
-- remaining generations: those that were already retired, or are held. Unless it is null,
-- `p_candidates` has the only generations to consider. A provisional entry skips references.
CREATE FUNCTION efface._open_requests(
    p_entries efface.ledger[], p_candidates bigint[] DEFAULT NULL
)
RETURNS TABLE (request bigint, generations bigint[], has_live_target boolean) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    v_at timestamptz := (p_entries[1]).at;
    v_has_holds boolean := EXISTS (SELECT FROM efface.holds WHERE digest IS NOT NULL);
BEGIN
    RETURN QUERY
    WITH matched AS MATERIALIZED (
        SELECT e.position, g.* FROM unnest(p_entries) e, LATERAL (
            SELECT id, scope, kind,
                -- A held person's plain id is a target until they are resolved.
                v_has_holds AND efface._is_held(lineage_digests) AND NOT (scope = 0 AND EXISTS (
                    SELECT FROM efface.outbox
                    WHERE position = e.position AND lineage_digests[1] = ANY (subjects) OFFSET 0
                )) AS held,
                efface._is_direct_target(
                    kind, lineage_digests[:own_digest_count], e.kind, e.digests) AS is_direct
            FROM (
                SELECT * FROM efface.generations
                WHERE p_candidates IS NULL AND lineage_digests && e.digests
                    AND (e.position > 0 OR kind <> 'reference')
                UNION ALL
                SELECT * FROM (
                    SELECT * FROM efface.generations WHERE id = ANY (p_candidates) OFFSET 0
                ) candidate WHERE p_candidates IS NOT NULL AND lineage_digests && e.digests
            ) matching OFFSET 0) g
    ), deleted_records AS (
        DELETE FROM efface.records WHERE generation = ANY (ARRAY (SELECT id FROM matched))
        RETURNING generation, coalesce(expires_at <= v_at, false) AS expired
    ), claimed AS (
        -- Grouped, since a join would be a nested loop. The first matching entry claims a record.
        SELECT min(position) AS position, id, min(scope) AS scope, min(kind) AS kind,
            bool_or(held) AS held, bool_or(expired) AS expired,
            bool_or(is_direct) AS is_direct
        FROM (
            SELECT *, NULL AS expired FROM matched
            UNION ALL SELECT NULL, generation, NULL, NULL, NULL, NULL, expired
            FROM deleted_records
        ) combined
        GROUP BY id HAVING bool_or(expired) IS NOT NULL
    ), held_tombstones AS (
        INSERT INTO efface.tombstones (generation, retired_at, cause, state)
        SELECT id, v_at, 'forgotten', 'held' FROM claimed WHERE held
    ), new_targets AS (
        INSERT INTO efface.targets (position, kind, scope, scopes, generations)
        SELECT position, kind, CASE WHEN kind = 'reference' THEN scope END,
            array_agg(scope) FILTER (WHERE kind <> 'reference'), array_agg(id)
        FROM (
            SELECT *, efface._get_chunk_number(
                row_number() OVER (PARTITION BY position ORDER BY scope)) AS chunk_number
            FROM claimed WHERE NOT held
        ) t
        GROUP BY 1, 2, 3, chunk_number
    ), new_requests AS (
        INSERT INTO efface.requests AS r (position, records, held, reason)
        SELECT position, count(*) FILTER (WHERE live), 0,
            CASE WHEN bool_or(live AND is_direct) THEN 'live'
                WHEN bool_or(expired AND is_direct) THEN 'ttl_expired'
                WHEN bool_or(live) THEN 'live' WHEN bool_or(expired) THEN 'ttl_expired'
                ELSE 'absent' END
        FROM (
            SELECT position, kind <> 'reference' AND NOT expired AS live, expired, is_direct
            FROM claimed
            UNION ALL SELECT position, false, false, false FROM unnest(p_entries)
        ) counted
        GROUP BY position
        ON CONFLICT (position) DO UPDATE SET records = r.records + excluded.records,
            reason = CASE WHEN r.reason = 'live' THEN 'live' ELSE excluded.reason END
        WHERE excluded.reason <> 'absent'
    )
    SELECT position, array_agg(id), position IN (
        SELECT position FROM claimed WHERE is_direct AND NOT expired)
    FROM (
        SELECT position, id FROM matched EXCEPT SELECT position, id FROM claimed WHERE NOT held
    ) remaining
    WHERE (SELECT count(*) FROM matched) > (SELECT count(*) FROM claimed WHERE NOT held)
    GROUP BY position ORDER BY position;
END $$;

-- Raises already retired generations to the request's priority. It is a separate statement, so that
-- it sees the tombstones of a sweep that `_open_requests` has waited for.
CREATE FUNCTION efface._add_retired_targets(
    p_position bigint, p_generations bigint[], p_has_live_target boolean,
    p_entries efface.ledger[] DEFAULT NULL  -- needed unless p_has_live_target
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_expired boolean := NOT p_has_live_target AND EXISTS (
        SELECT FROM efface.tombstones, efface.requests r,
            (SELECT * FROM unnest(p_entries) WHERE position = p_position OFFSET 0) e
        WHERE generation = ANY (p_generations) AND cause = 'expired'
            AND r.position = p_position AND (r.records = 0 OR (
                SELECT efface._is_direct_target(
                    g.kind, g.lineage_digests[:g.own_digest_count], e.kind, e.digests)
                FROM efface.generations g WHERE id = generation)));
    v_held bigint[];
    v_targets bigint[];
BEGIN
    -- A cleared generation has no contents, but its key still decrypts it in backups, even if an
    -- unfinished request has scheduled it. The lock blocks `collect_tombstones` meanwhile.
    PERFORM efface._schedule_key_destruction(p_position, ARRAY (
        SELECT generation FROM efface.tombstones
        WHERE generation = ANY (p_generations) AND state = 'cleared' FOR UPDATE));
    WITH retired AS (
        UPDATE efface.tombstones
        SET cause = 'forgotten',
            state = CASE WHEN state = 'purging' THEN 'scrubbing' ELSE state END
        WHERE generation = ANY (p_generations)
        RETURNING generation, state
    )
    SELECT ARRAY (SELECT generation FROM retired WHERE state = 'held'), ARRAY (
        SELECT unnest(p_generations)
        EXCEPT SELECT generation FROM retired WHERE state IN ('held', 'cleared'))
    INTO v_held, v_targets;
    PERFORM efface._add_targets(p_position, v_targets);
    IF v_expired OR v_held <> '{}' THEN
        INSERT INTO efface.held_items (position, generation) SELECT p_position, unnest(v_held);
        UPDATE efface.requests SET held = held + cardinality(v_held),
            reason = CASE WHEN v_expired THEN 'ttl_expired' ELSE reason END
        WHERE position = p_position;
    END IF;
END $$;

CREATE FUNCTION efface._retire_matches(p_entries efface.ledger[], p_candidates bigint[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_remaining record;
BEGIN
    FOR v_remaining IN SELECT * FROM efface._open_requests(p_entries, p_candidates) LOOP
        PERFORM efface._add_retired_targets(
            v_remaining.request, v_remaining.generations, v_remaining.has_live_target, p_entries);
    END LOOP;
END $$;

-- Does the work that grows with a scope or tenant before the ledger is locked, under the negative,
-- provisional positions of `p_entries`. Returns the matching references, which are left for later:
-- connected stores' acks update them while holding the ledger's lock.
CREATE FUNCTION efface._retire_provisionally(p_entries efface.ledger[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1162233345, 5);  -- Excludes `clear_targets`.
    PERFORM efface._retire_matches(p_entries, NULL);
    PERFORM efface._delete_target_contents(ARRAY (SELECT position FROM unnest(p_entries)));
    RETURN ARRAY (
        SELECT id FROM efface.generations
        WHERE lineage_digests && ARRAY (SELECT unnest(digests) FROM unnest(p_entries))
            AND kind = 'reference');
END $$;

-- References remain until the connected stores have acked.
CREATE FUNCTION efface._delete_target_contents(p_positions bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface.delete_contents(ARRAY (
        SELECT unnest(generations) FROM efface.targets
        WHERE position = ANY (p_positions) AND scrub_epoch IS NULL AND kind <> 'reference'));
END $$;
