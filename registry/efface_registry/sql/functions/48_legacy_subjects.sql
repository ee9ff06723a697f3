-- Subjects and scopes that schema 5 stored under a different normalisation.

-- Whether a fence, hold, alias or generation has this digest.
CREATE FUNCTION efface.is_digest_in_use(p_digest uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN efface._has_ledger_state(p_digest)
        OR EXISTS (SELECT FROM efface.generations WHERE lineage_digests @> ARRAY[p_digest]);
END $$;

CREATE FUNCTION efface._has_ledger_state(p_digest uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM efface.fences WHERE digest = p_digest)
        OR EXISTS (SELECT FROM efface.holds WHERE digest = p_digest)
        OR EXISTS (SELECT FROM efface.aliases WHERE digest = p_digest);
END $$;

CREATE FUNCTION efface.is_scope_in_use(p_tenant uuid, p_scope uuid, p_scope_number bigint)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN EXISTS (SELECT FROM efface.records WHERE scope = p_scope_number)
        OR efface.is_digest_in_use(p_scope)
        OR EXISTS (SELECT FROM efface.fences WHERE tenant = p_tenant AND parent = p_scope)
        OR EXISTS (SELECT FROM efface.scope_ttls WHERE scope = p_scope);
END $$;

-- The contents of the tenant's generations among the next `p_limit`. The last row is a cursor, and
-- has no ciphertext.
CREATE FUNCTION efface.scan_tenant_contents(p_tenant uuid, p_after bigint, p_limit integer)
RETURNS SETOF efface.contents LANGUAGE sql STABLE AS $$
    WITH page AS MATERIALIZED (
        SELECT id, p_tenant = ANY (lineage_digests) AS is_match FROM efface.generations
        WHERE id > p_after ORDER BY id LIMIT p_limit
    )
    SELECT * FROM efface.get_contents(ARRAY (SELECT id FROM page WHERE is_match), false)
    UNION ALL SELECT max(id), NULL, NULL, NULL, NULL FROM page
$$;

-- Links each of `p_legacy` that is in use to the canonical digest at the same index. Returns the
-- position of the last link, or null if none was needed.
CREATE FUNCTION efface.link_legacy_subjects(
    p_tenant uuid, p_legacy uuid[], p_canonical uuid[], p_encrypted_ids text[]
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_pair record;
    v_position bigint;
BEGIN
    PERFORM efface._require_verified();
    FOR v_pair IN
        SELECT * FROM unnest(p_legacy, p_canonical, p_encrypted_ids)
            pairs (legacy, canonical, encrypted_id)
        WHERE efface.is_digest_in_use(legacy)
    LOOP
        CONTINUE WHEN v_pair.legacy = ANY (efface._get_aliases(v_pair.canonical));
        PERFORM efface._lock_global(true);
        v_position := efface._append_and_apply_entry(
            'link', p_tenant, efface._merge_aliases(ARRAY[v_pair.legacy, v_pair.canonical]), NULL,
            NULL,
            NULL, json_build_object('digest', v_pair.legacy, 'canonical', v_pair.canonical));
        PERFORM efface._store_identifier(p_tenant, v_pair.canonical, v_pair.encrypted_id)
        WHERE efface._has_identifier(v_pair.legacy)
            AND NOT efface._has_identifier(v_pair.canonical);
    END LOOP;
    RETURN v_position;
END $$;

-- `p_digest` and its legacy digests: one id in all of its stored forms.
CREATE FUNCTION efface._get_subject_forms(p_digest uuid) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN p_digest || ARRAY (
        SELECT digest FROM efface.legacy_subjects
        WHERE digest = ANY (efface._get_aliases(p_digest)) AND canonical = p_digest);
END $$;

-- The digests whose fences show that a target was forgotten. A forget under a legacy form may have
-- missed the person's other records, so its fence counts only if they have none.
CREATE FUNCTION efface.get_fence_digests(p_digest uuid, p_covering uuid[]) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_forms uuid[] := efface._get_subject_forms(p_digest);
BEGIN
    RETURN p_covering || CASE
        WHEN cardinality(v_forms) > 1 AND NOT efface._has_live_records(p_digest) THEN v_forms
        ELSE ARRAY[p_digest] END;
END $$;
