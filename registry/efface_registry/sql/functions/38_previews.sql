-- Previews: what a forget would erase.

-- The generations that have any of `p_digests` in their lineage.
CREATE FUNCTION efface._find_affected_generations(p_digests uuid[]) RETURNS TABLE (
    generation bigint, kind efface.generation_kind, generation_state text,
    derived boolean, shared boolean, held boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    c_subject_tag CONSTANT integer := 4;  -- the last byte of a subject's digest
    -- A record under a target key or scope is shared only if it has two or more subjects.
    v_max_other_subjects integer :=
        (get_byte(uuid_send(p_digests[1]), 15) <> c_subject_tag)::integer;
BEGIN
    RETURN QUERY
    SELECT g.id, g.kind, efface._get_generation_state(g.id),
        NOT g.lineage_digests[:g.own_digest_count] && p_digests,
        v_max_other_subjects < (SELECT count(*) FROM unnest(g.lineage_digests) digest
            WHERE get_byte(uuid_send(digest), 15) = c_subject_tag AND digest <> ALL (p_digests)),
        efface._is_held(g.lineage_digests)
    FROM efface.generations g WHERE g.lineage_digests && p_digests;
END $$;

CREATE FUNCTION efface._add_emitted_digests(p_digest uuid, p_emitted jsonb) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_emitted jsonb := p_emitted -> replace(p_digest::text, '-', '');
BEGIN
    IF v_emitted IS NULL THEN
        RETURN efface._get_aliases(p_digest);
    END IF;
    RETURN efface._merge_aliases(
        p_digest || ARRAY (SELECT jsonb_array_elements_text(v_emitted)::uuid));
END $$;

-- One row per digest. `generations` lets the caller count a shared record once.
-- `p_emitted` has the digests of the ids that were emitted for each one.
CREATE FUNCTION efface.preview_forget(p_digests uuid[], p_emitted jsonb DEFAULT NULL) RETURNS TABLE (
    records bigint, derived bigint, replicas bigint, shared bigint, held bigint,
    forgotten boolean, on_hold boolean, generations bigint[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_digest uuid;
    v_aliases uuid[];
BEGIN
    PERFORM efface._require_verified();
    FOREACH v_digest IN ARRAY p_digests LOOP
        v_aliases := efface._add_emitted_digests(v_digest, p_emitted);
        RETURN QUERY
        SELECT count(*), count(*) FILTER (WHERE r.derived AND kind = 'record'),
            count(*) FILTER (WHERE kind = 'replica'), count(*) FILTER (WHERE r.shared),
            count(*) FILTER (WHERE r.held),
            EXISTS (SELECT FROM efface.fences WHERE digest = v_digest AND reinstated IS NULL),
            efface._is_held(v_aliases), coalesce(array_agg(generation), '{}')
        FROM efface._find_affected_generations(v_aliases) r
        WHERE generation_state = 'live' AND kind <> 'reference';
    END LOOP;
END $$;

-- The part of a preview that lies in these scopes.
CREATE FUNCTION efface.preview_forget_in_scopes(
    p_digest uuid, p_scopes bigint[], OUT records bigint, OUT derived bigint, OUT replicas bigint
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    SELECT count(*), count(*) FILTER (WHERE r.derived AND r.kind = 'record'),
        count(*) FILTER (WHERE r.kind = 'replica')
    INTO records, derived, replicas
    FROM efface._find_affected_generations(ARRAY[p_digest]) r
    WHERE r.generation_state = 'live' AND r.kind <> 'reference'
        AND (SELECT scope FROM efface.generations WHERE id = r.generation) = ANY (p_scopes);
END $$;

-- One row per digest. The arrays of generations let the caller count each record once.
CREATE FUNCTION efface.preview_batch(p_digests uuid[], p_emitted jsonb DEFAULT NULL)
RETURNS TABLE (
    matched boolean, forgotten boolean, on_hold boolean,
    records bigint[], direct bigint[], replicas bigint[], shared bigint[], held bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    v_digest uuid;
    v_aliases uuid[];
BEGIN
    PERFORM efface._require_verified();
    FOREACH v_digest IN ARRAY p_digests LOOP
        v_aliases := efface._add_emitted_digests(v_digest, p_emitted);
        forgotten :=
            EXISTS (SELECT FROM efface.fences WHERE digest = v_digest AND reinstated IS NULL);
        on_hold := efface._is_held(v_aliases);
        SELECT count(*) > 0, array_agg(generation) FILTER (WHERE live),
            array_agg(generation) FILTER (WHERE live AND kind = 'record' AND NOT r.derived),
            array_agg(generation) FILTER (WHERE live AND kind = 'replica'),
            array_agg(generation) FILTER (WHERE live AND r.shared),
            array_agg(generation) FILTER (WHERE live AND r.held)
        INTO matched, records, direct, replicas, shared, held
        FROM efface._find_affected_generations(v_aliases) r,
            LATERAL (SELECT generation_state = 'live') state (live)
        WHERE generation_state IN ('live', 'expired') AND kind <> 'reference';
        RETURN NEXT;
    END LOOP;
END $$;

-- The records of `p_digest` that have expired, and whose contents are not scrubbed yet.
CREATE FUNCTION efface.count_expired_records(p_digest uuid) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM efface._find_affected_generations(efface._get_aliases(p_digest)) r
    WHERE generation_state = 'expired' AND kind <> 'reference'
        AND (SELECT state FROM efface.tombstones WHERE generation = r.generation)
            IS DISTINCT FROM 'cleared'
$$;
