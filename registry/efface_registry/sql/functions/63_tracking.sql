-- Tracked references to the entries of connected stores. A reference has the scope of its store.

-- As `write`, but each row inherits the lineage of the generation that it replaces. An untracked
-- reference has no contents, so no forget can purge an entry that reuses it later.
CREATE FUNCTION efface.track_references(
    p_tenant uuid, p_rows jsonb, p_refused uuid[], p_ciphertexts bytea[], p_vectors bytea[]
) RETURNS TABLE (generation bigint, refusal text) LANGUAGE plpgsql AS $$
DECLARE
    v_keys uuid[] :=
        ARRAY (SELECT (write_row ->> 'key')::uuid FROM jsonb_array_elements(p_rows) write_row);
    v_replaced bigint[];
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    PERFORM efface._lock_keys(v_keys);
    SELECT jsonb_agg(write_row || jsonb_build_object('expect', live_generation) ORDER BY row_index),
        array_agg(live_generation)
    INTO p_rows, v_replaced FROM (
        SELECT *, (SELECT r.generation FROM efface.records r WHERE key = v_keys[row_index])
            AS live_generation
        FROM jsonb_array_elements(p_rows) WITH ORDINALITY input (write_row, row_index)
    ) resolved;
    RETURN QUERY SELECT * FROM efface.write(p_tenant, p_rows, p_refused, p_ciphertexts, p_vectors);
    PERFORM efface._drop_references(v_replaced);
    PERFORM efface._record_tracking(p_tenant, v_keys, v_replaced);
END $$;

-- Records in the ledger, by digest only, the references whose lineage grew. All references of one
-- call gain the same digests, so the entry lists the digests that they have in common.
CREATE FUNCTION efface._record_tracking(p_tenant uuid, p_keys uuid[], p_replaced bigint[])
RETURNS void LANGUAGE sql AS $$
    WITH changed AS (
        SELECT g.* FROM unnest(p_keys, p_replaced) tracked (key, replaced), LATERAL (
            SELECT * FROM efface.generations
            WHERE id = (SELECT generation FROM efface.records WHERE key = tracked.key) OFFSET 0) g
        WHERE (SELECT lineage_digests @> g.lineage_digests FROM efface.generations
            WHERE id = replaced) IS NOT true
    )
    SELECT efface._record_entry('track', p_tenant, array_agg(key), NULL, json_build_object(
        'scope', min(scope), 'lineage_digests', ARRAY (
            SELECT digest FROM changed, unnest(lineage_digests) digest
            GROUP BY digest HAVING count(*) = (SELECT count(*) FROM changed))))
    FROM changed HAVING count(*) > 0
$$;

-- A reference that is in the backup gains the lineage digests. Any other is recreated without its
-- text, so that a forget that targets it stays open.
CREATE FUNCTION efface._replay_tracking(p_entry efface.ledger) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_scope bigint := p_entry.detail::json ->> 'scope';
    v_lineage uuid[] :=
        ARRAY (SELECT json_array_elements_text(p_entry.detail::json -> 'lineage_digests'));
    v_key uuid;
    v_generation bigint;
BEGIN
    FOREACH v_key IN ARRAY p_entry.digests LOOP
        UPDATE efface.generations
        SET lineage_digests = efface._append_distinct(lineage_digests, v_lineage)
        WHERE id = (SELECT generation FROM efface.records WHERE key = v_key);
        CONTINUE WHEN FOUND;
        v_generation := nextval('efface.generation_counter');
        INSERT INTO efface.generations VALUES (
            v_generation, v_scope, 'reference', v_key, NULL, 1,
            efface._append_distinct(ARRAY[v_key], v_lineage));
        INSERT INTO efface.records
        VALUES (v_generation, v_scope, p_entry.at, NULL, 'reference', v_key, p_entry.tenant);
        INSERT INTO efface.lost_references VALUES (v_generation);
    END LOOP;
END $$;

CREATE FUNCTION efface._drop_references(p_generations bigint[]) RETURNS void LANGUAGE sql AS $$
    DELETE FROM efface.contents
    WHERE generation = ANY (p_generations) AND efface._get_generation_state(generation) <> 'live';
    DELETE FROM efface.lost_references
    WHERE generation = ANY (p_generations) AND efface._get_generation_state(generation) <> 'live';
$$;

-- Once a request is erased, the application may reuse its references.
CREATE FUNCTION efface._drop_erased_references(p_erased bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT max(instance) FROM efface.connected_stores) IS NOT NULL THEN
        PERFORM efface._drop_references(ARRAY (
            SELECT unnest(generations) FROM efface.targets
            WHERE position = ANY (p_erased) AND scrub_epoch IS NULL
                AND kind = 'reference' AND scope <> 0));
    END IF;
END $$;

CREATE FUNCTION efface.untrack_references(p_tenant uuid, p_keys uuid[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    v_tracked uuid[];
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    PERFORM efface._lock_keys(p_keys);
    v_tracked := ARRAY (SELECT key FROM efface.records WHERE key = ANY (p_keys));
    PERFORM efface._append_and_apply_entry('untrack', p_tenant, v_tracked, NULL, NULL, NULL)
    WHERE v_tracked <> '{}';
    RETURN cardinality(v_tracked);
END $$;

CREATE FUNCTION efface._apply_untracking(p_keys uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_live bigint[] := ARRAY (SELECT generation FROM efface.records WHERE key = ANY (p_keys));
BEGIN
    PERFORM efface._retire_generations(v_live, 'deleted');
    PERFORM efface._drop_references(v_live);
END $$;

-- The plain ids and references that a forget of `p_digests` would send to the stores.
CREATE FUNCTION efface.find_affected_references(p_digests uuid[])
RETURNS TABLE (scope bigint, generation bigint, key_id bigint, digest uuid, ciphertext bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_aliases uuid[] :=
        ARRAY (SELECT unnest(efface._get_aliases(target)) FROM unnest(p_digests) target);
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY
    SELECT g.scope, c.generation, c.key_id, c.digest, c.ciphertext
    FROM efface.generations g, LATERAL (
        SELECT * FROM efface.contents WHERE contents.generation = g.id OFFSET 0) c
    WHERE g.id = ANY (ARRAY (
            SELECT affected.id FROM unnest(v_aliases) alias, LATERAL (
                SELECT id FROM efface.generations
                WHERE lineage_digests @> ARRAY[alias] OFFSET 0) affected))
        AND kind = 'reference' AND efface._get_generation_state(g.id) = 'live';
END $$;
