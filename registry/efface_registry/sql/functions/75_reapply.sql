-- Finding forgotten people among a connected store's ids, and erasing them again.

-- The ids by which the person with the id `p_digest` was forgotten, which may have emitted it.
CREATE FUNCTION efface._get_source_aliases(p_digest uuid) RETURNS uuid[] LANGUAGE sql STABLE AS $$
    SELECT efface._get_aliases(
        coalesce((SELECT source FROM efface.fences WHERE digest = p_digest), p_digest))
$$;

-- The position of the request that forgot `p_digest`, alone or with its tenant. Null if the person
-- is reinstated or held, or if a purge is pending or was acked after `p_since`: a scan that started
-- then may have read the entry before its removal.
CREATE FUNCTION efface._find_finished_forget(p_tenant uuid, p_digest uuid, p_since timestamptz)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_position bigint := (
        SELECT position FROM efface.fences
        WHERE digest = ANY (ARRAY[p_digest, p_tenant]) AND reinstated IS NULL
        ORDER BY digest = p_tenant LIMIT 1);
    v_digests uuid[] := efface._get_aliases(p_digest) || efface._get_source_aliases(p_digest);
BEGIN
    v_digests := v_digests || ARRAY (
        SELECT digest FROM efface.fences WHERE source = ANY (v_digests) AND reinstated IS NULL);
    IF v_position IS NULL OR efface._is_held(v_digests)
        OR EXISTS (SELECT FROM efface.outbox WHERE subjects && v_digests)
    THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT v_position FROM efface.requests WHERE position = ANY (v_position || ARRAY (
            SELECT resumed_by FROM efface.held_items WHERE position = v_position))
        HAVING every(coalesce(erased_at < p_since, false)));
END $$;

-- A row for each of `p_fence_digests` that has an active fence. `person` is equal for the ids of
-- one person, and null unless their forget is finished. An element of `p_fence_digests` is the one
-- of `p_digests`, or a legacy form of it, which counts only while that digest is unused.
CREATE FUNCTION efface.find_fenced_subjects(
    p_tenant uuid, p_digests uuid[], p_fence_digests uuid[], p_since timestamptz
) RETURNS TABLE (index bigint, person text, has_other_ids boolean, purged_stores text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_tenant_position bigint :=
        (SELECT position FROM efface.fences WHERE digest = p_tenant AND reinstated IS NULL);
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY
    SELECT id.ordinal - 1,
        CASE WHEN request IS NOT NULL THEN (efface._get_source_aliases(id.digest))[1]::text END,
        efface._get_source_aliases(id.digest) <> ARRAY[id.digest],
        ARRAY (
            SELECT (SELECT name FROM efface.instances WHERE instances.id = instance)
            FROM efface.acks WHERE outcome = 'purged' AND position = ANY (request || ARRAY (
                SELECT resumed_by FROM efface.held_items WHERE position = request)))
    FROM unnest(p_digests, p_fence_digests) WITH ORDINALITY id (digest, fence_digest, ordinal),
        LATERAL (
            SELECT efface._find_finished_forget(p_tenant, id.fence_digest, p_since) AS request
            WHERE (v_tenant_position IS NOT NULL OR (
                SELECT reinstated IS NULL FROM efface.fences WHERE digest = id.fence_digest)
            ) AND (id.digest = id.fence_digest OR NOT efface.is_digest_in_use(id.digest))
            OFFSET 0) fenced;
END $$;

-- As `_apply_forgets`, but an emitted id keeps its source, whose reinstatement also lifts its fence.
CREATE FUNCTION efface._apply_reapplied_forget(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_fences efface.fences[] := ARRAY (
        SELECT f FROM efface.fences f WHERE digest = ANY (p_entry.digests) AND source IS NOT NULL);
    v_fence efface.fences;
BEGIN
    PERFORM efface._apply_forgets(ARRAY[p_entry]);
    FOREACH v_fence IN ARRAY v_fences LOOP
        UPDATE efface.fences SET source = v_fence.source WHERE digest = v_fence.digest;
    END LOOP;
END $$;

-- Opens a request for each number in `p_people`, with the ids at the same indexes, unless the
-- person has been reinstated, held or forgotten again since `p_since`. The request names only these
-- ids, so it needs no plain form of the person's other aliases.
CREATE FUNCTION efface.reapply_forgets(
    p_tenant uuid, p_store text, p_people integer[], p_digests uuid[], p_fence_digests uuid[],
    p_encrypted_ids text[], p_since timestamptz, p_reason text, p_actor text
) RETURNS TABLE ("position" bigint, id text) LANGUAGE plpgsql AS $$
DECLARE
    v_person record;
    v_positions bigint[] := '{}';
BEGIN
    PERFORM efface._lock_tenant(p_tenant, true);
    FOR v_person IN
        SELECT array_agg(digest) AS digests, array_agg(encrypted_id) AS encrypted_ids
        FROM unnest(p_people, p_digests, p_fence_digests, p_encrypted_ids)
            found_id (person, digest, fence_digest, encrypted_id)
        GROUP BY person
        HAVING every(efface._find_finished_forget(p_tenant, fence_digest, p_since) IS NOT NULL)
        ORDER BY person
    LOOP
        PERFORM efface._store_identifiers(p_tenant, v_person.digests, v_person.encrypted_ids);
        v_positions := v_positions || efface._append_and_apply_entry(
            'forget_subject', p_tenant, v_person.digests, NULL, p_reason, p_actor,
            json_build_object('reapplied_to', p_store));
    END LOOP;
    PERFORM efface._dispatch_requests(v_positions);
    RETURN QUERY SELECT l.position, l.id::text FROM efface.ledger l
    WHERE l.position = ANY (v_positions) ORDER BY l.position;
END $$;
