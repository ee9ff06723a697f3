-- Scanning a tenant for mentions. The client decrypts and matches, so no search term is sent here.

-- A generation such that every write of `p_tenant` up to it has committed or rolled back.
CREATE FUNCTION efface.get_scan_horizon(p_tenant uuid) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, true);
    RETURN (SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM efface.generation_counter);
END $$;

-- The tenant's generations above `p_after` and up to `p_horizon`, 8 bytes each, in no order.
CREATE FUNCTION efface.list_scan_generations(p_tenant uuid, p_after bigint, p_horizon bigint)
RETURNS bytea LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- `OFFSET 0` selects the index: by tenant for a whole scan, and by id for an incremental one.
    IF p_after = 0 THEN
        RETURN (
            SELECT string_agg(int8send(id), '') FROM (
                SELECT id, kind FROM efface.generations WHERE lineage_digests @> ARRAY[p_tenant]
                OFFSET 0) g
            WHERE id <= p_horizon AND kind <> 'reference');
    END IF;
    RETURN (
        SELECT string_agg(int8send(id), '') FROM (
            SELECT id, kind, lineage_digests FROM efface.generations
            WHERE id > p_after AND id <= p_horizon OFFSET 0) g
        WHERE p_tenant = ANY (lineage_digests) AND kind <> 'reference');
END $$;

-- The contents of the first of the sorted `p_generations`, up to about `p_max_bytes`. They are
-- concatenated, since a row each costs the client more than decryption does. A header is the
-- generation, the key id, the digest and the length of the ciphertext.
CREATE FUNCTION efface.get_scan_page(
    p_generations bigint[], p_max_bytes integer, OUT headers bytea, OUT ciphertexts bytea
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    SELECT string_agg(
            int8send(generation) || int8send(key_id) || uuid_send(digest) || int4send(byte_count),
            ''),
        string_agg(ciphertext, '')
    INTO headers, ciphertexts
    FROM (
        SELECT generation, key_id, digest, ciphertext, octet_length(ciphertext) AS byte_count,
            sum(octet_length(ciphertext)) OVER (ORDER BY generation ROWS UNBOUNDED PRECEDING)
                AS end_offset
        FROM efface.contents WHERE generation = ANY (p_generations)
    ) c
    WHERE end_offset - byte_count < p_max_bytes;
END $$;

-- Each other id of `p_subjects`, with a generation whose contents may hold its text.
CREATE FUNCTION efface.find_alias_generations(p_subjects uuid[])
RETURNS TABLE (index bigint, alias text, generation bigint) LANGUAGE sql STABLE AS $$
    SELECT subject.index, replace(other.digest::text, '-', ''), (
        SELECT id FROM (
            SELECT * FROM efface.generations WHERE lineage_digests @> ARRAY[other.digest] OFFSET 0
        ) g
        WHERE other.digest = ANY (lineage_digests[:own_digest_count])
            AND (kind = 'record' OR scope = 0)
            AND EXISTS (SELECT FROM efface.contents WHERE generation = g.id OFFSET 0)
        LIMIT 1)
    FROM unnest(p_subjects) WITH ORDINALITY subject (digest, index),
        unnest(efface._get_aliases(subject.digest)) other (digest)
    WHERE (SELECT true FROM efface.aliases WHERE digest = subject.digest)
        AND other.digest <> subject.digest
        AND NOT EXISTS (SELECT FROM efface.legacy_subjects WHERE digest = other.digest OFFSET 0)
$$;

-- The pairs whose generation is neither forgotten nor already about the subject.
CREATE FUNCTION efface.filter_untagged_mentions(p_subjects uuid[], p_generations bigint[])
RETURNS TABLE (index bigint, is_live boolean, is_held boolean) LANGUAGE sql STABLE AS $$
    SELECT pair.index, g.state = 'live', efface._is_held(g.lineage_digests || g.aliases)
    FROM unnest(p_subjects, p_generations) WITH ORDINALITY pair (subject, generation, index),
        LATERAL (
            SELECT lineage_digests, efface._get_aliases(pair.subject) AS aliases,
                efface._get_generation_state(id) AS state
            FROM efface.generations WHERE id = pair.generation OFFSET 0) g
    WHERE g.state <> 'forgotten' AND NOT g.lineage_digests && g.aliases
$$;

-- The live records that tagging these mentions would add to the forgets of `p_subjects`, which
-- exclude the records of `p_all_subjects`.
CREATE FUNCTION efface.preview_mentions(
    p_all_subjects uuid[], p_subjects uuid[], p_keys uuid[], p_generations bigint[],
    OUT records bigint, OUT derived bigint, OUT shared bigint, OUT held bigint
) LANGUAGE sql STABLE AS $$
    WITH affected AS (
        SELECT g.id, bool_or(g.id = mention.generation) AS is_direct,
            bool_or(efface._is_held(g.lineage_digests || efface._get_aliases(mention.subject)))
                AS is_held
        FROM unnest(p_subjects, p_keys, p_generations) mention (subject, key, generation),
            efface._find_mention_lineage(mention.key, mention.generation) g
        WHERE g.kind <> 'reference' AND efface._get_generation_state(g.id) = 'live'
        GROUP BY g.id
    ), subjects AS (
        SELECT a.id, digest FROM affected a, LATERAL (
            SELECT unnest(lineage_digests) FROM efface.generations WHERE id = a.id OFFSET 0
        ) lineage (digest)
        WHERE get_byte(uuid_send(digest), 15) = 4  -- the last byte of a subject's digest
    ), added AS (
        SELECT *, id IN (SELECT id FROM subjects) AS is_shared FROM affected
        WHERE id NOT IN (
            SELECT id FROM subjects
            WHERE (digest IN (SELECT unnest(efface._merge_aliases(p_all_subjects)))) IS true)
    )
    SELECT count(*) FILTER (WHERE is_direct), count(*) FILTER (WHERE NOT is_direct),
        count(*) FILTER (WHERE is_shared), count(*) FILTER (WHERE is_held)
    FROM added
$$;
