-- Aliases: the subject ids that belong to one person.

-- The sorted digests of all ids of `p_digest`'s person, including `p_digest`.
CREATE FUNCTION efface._get_aliases(p_digest uuid) RETURNS uuid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((
        SELECT ARRAY (SELECT digest FROM efface.aliases WHERE person = own.person ORDER BY digest)
        FROM efface.aliases own WHERE own.digest = p_digest), ARRAY[p_digest]);
END $$;

-- The sorted union of the aliases of `p_digests`.
CREATE FUNCTION efface._merge_aliases(p_digests uuid[]) RETURNS uuid[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY (
        SELECT DISTINCT unnest(efface._get_aliases(digest)) FROM unnest(p_digests) digest
        ORDER BY 1)
$$;

CREATE FUNCTION efface._apply_link(p_entry efface.ledger) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO efface.aliases SELECT unnest(p_entry.digests), p_entry.position
    ON CONFLICT (digest) DO UPDATE SET person = p_entry.position;
    PERFORM efface._apply_hold(p_entry.digests, reason, min(position))
    FROM efface.holds WHERE digest = ANY (p_entry.digests) GROUP BY reason;
    INSERT INTO efface.legacy_subjects
    SELECT * FROM json_populate_record(NULL::efface.legacy_subjects, p_entry.detail::json)
    WHERE p_entry.detail IS NOT NULL ON CONFLICT DO NOTHING;
END $$;

-- If one of the ids is forgotten, opens a request for the others and returns its position.
CREATE FUNCTION efface.link(
    p_tenant uuid, p_digests uuid[], p_encrypted_ids text[], p_confirmed boolean, p_actor text
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    c_max_aliases CONSTANT integer := 1000;
    v_aliases uuid[];
    v_fenced_count integer;
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    v_aliases := efface._merge_aliases(p_digests);
    SELECT count(*) INTO v_fenced_count FROM efface.fences
    WHERE digest = ANY (v_aliases) AND reinstated IS NULL;
    IF v_aliases = efface._get_aliases(p_digests[1]) THEN
        RETURN NULL;
    ELSIF cardinality(v_aliases) > c_max_aliases THEN
        PERFORM efface._raise_invalid_input(
            format('A person can have at most %s ids', c_max_aliases));
    ELSIF v_fenced_count BETWEEN 1 AND cardinality(v_aliases) - 1
        AND efface._is_approval_required()
    THEN
        PERFORM efface._refuse_unapproved_forget();
    ELSIF v_fenced_count BETWEEN 1 AND cardinality(v_aliases) - 1 AND NOT p_confirmed THEN
        PERFORM efface._raise_invalid_input(
            'One of these ids was forgotten, so linking them erases the other. '
            || 'Confirm that (confirm=True, or --yes)');
    END IF;
    PERFORM efface._append_and_apply_entry('link', p_tenant, v_aliases, NULL, NULL, p_actor);
    -- A later forget names only one of the ids, and a connected store needs all of them.
    PERFORM efface._store_identifier(p_tenant, digest, encrypted_id)
    FROM unnest(p_digests, p_encrypted_ids) subject (digest, encrypted_id)
    WHERE NOT EXISTS (
        SELECT FROM efface.fences f
        WHERE f.digest IN (subject.digest, p_tenant) AND reinstated IS NULL);
    IF v_fenced_count = 0 THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT f.position FROM efface.forget(
        p_tenant, NULL, 'forget_subject', p_digests[1:1], NULL, NULL, NULL, p_actor) f);
END $$;

-- Holds inherited through the link remain on the id until they are released.
CREATE FUNCTION efface.unlink(p_tenant uuid, p_subject uuid, p_actor text) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, true);
    IF efface._get_aliases(p_subject) <@ efface._get_subject_forms(p_subject) THEN
        PERFORM efface._raise_invalid_input('This id is not linked to another');
    END IF;
    RETURN efface._append_and_apply_entry(
        'unlink', p_tenant, efface._get_subject_forms(p_subject), NULL, NULL, p_actor);
END $$;
