-- Reads. Each uses one snapshot, and returns only generations that have a row in efface.records.

DROP TYPE IF EXISTS efface.stored_record;
CREATE TYPE efface.stored_record AS (
    generation bigint, key_id bigint, digest uuid, ciphertext bytea, vector bytea,
    written_at timestamptz, expires_at timestamptz, replica boolean
);

-- The contents of those of `p_generations` that have any, in that order.
CREATE FUNCTION efface.get_contents(p_generations bigint[], p_vectors boolean)
RETURNS SETOF efface.contents LANGUAGE sql STABLE AS $$
    SELECT c.generation, c.key_id, c.digest, c.ciphertext, CASE WHEN p_vectors THEN c.vector END
    FROM unnest(p_generations) id, LATERAL (
        SELECT * FROM efface.contents WHERE generation = id OFFSET 0) c
$$;

CREATE FUNCTION efface.delete_contents(p_generations bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM efface.contents WHERE generation = ANY (p_generations);
END $$;

-- The first `p_limit` live generations of `p_generations`, in that order, without their vectors.
CREATE FUNCTION efface._get_live_records(p_generations bigint[], p_limit integer)
RETURNS SETOF efface.stored_record LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT c.generation, c.key_id, c.digest, c.ciphertext, NULL::bytea, r.written_at, r.expires_at,
        r.kind = 'replica'
    FROM unnest(p_generations) WITH ORDINALITY requested (id, rank),
        LATERAL (SELECT * FROM efface.records WHERE generation = requested.id OFFSET 0) r,
        LATERAL (SELECT * FROM efface.contents WHERE generation = r.generation OFFSET 0) c
    WHERE r.expires_at IS NULL OR r.expires_at > statement_timestamp()
    ORDER BY rank LIMIT p_limit;
END $$;

CREATE FUNCTION efface.get_records_by_key(p_keys uuid[]) RETURNS SETOF efface.stored_record
LANGUAGE sql STABLE AS $$
    SELECT * FROM efface._get_live_records(
        ARRAY (SELECT generation FROM efface.records WHERE key = ANY (p_keys)), NULL)
$$;

-- With `p_omit_replica`, a replica's ciphertext is null: the replica store serves it.
CREATE FUNCTION efface.read(
    p_key uuid, p_digests uuid[], p_vector boolean, p_omit_replica boolean,
    OUT outcome text, OUT generation bigint, OUT key_id bigint, OUT ciphertext bytea,
    OUT vector bytea, OUT written_at timestamptz, OUT expires_at timestamptz, OUT replica boolean
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    SELECT 'live', r.generation, c.key_id,
        CASE WHEN NOT (p_omit_replica AND r.kind = 'replica') THEN c.ciphertext END,
        CASE WHEN p_vector THEN c.vector END, r.written_at, r.expires_at, r.kind = 'replica'
    INTO outcome, generation, key_id, ciphertext, vector, written_at, expires_at, replica
    FROM efface.records r, LATERAL (
        SELECT * FROM efface.contents WHERE contents.generation = r.generation OFFSET 0) c
    WHERE r.key = p_key AND (r.expires_at IS NULL OR r.expires_at > statement_timestamp());
    IF FOUND THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM efface.fences WHERE digest = ANY (p_digests) AND reinstated IS NULL)
    THEN
        outcome := 'forgotten';
    ELSE
        SELECT CASE WHEN efface._get_generation_state(id) = 'expired' THEN 'expired' END
        INTO outcome FROM efface.generations WHERE key = p_key ORDER BY id DESC LIMIT 1;
        outcome := coalesce(outcome, 'absent');
    END IF;
END $$;

CREATE FUNCTION efface.get_record_page(
    p_tenant uuid, p_scope bigint, p_after bigint, p_limit integer
) RETURNS SETOF efface.stored_record LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY SELECT * FROM efface._get_live_records(ARRAY (
        SELECT generation FROM efface.records
        WHERE scope = p_scope AND generation > p_after AND tenant = p_tenant
            AND (expires_at IS NULL OR expires_at > statement_timestamp())
        ORDER BY generation LIMIT p_limit), p_limit);
END $$;

CREATE FUNCTION efface.get_newest_records(
    p_tenant uuid, p_scopes bigint[], p_before bigint, p_limit integer
) RETURNS SETOF efface.stored_record LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY SELECT * FROM efface._get_live_records(ARRAY (
        SELECT r.generation FROM unnest(p_scopes) requested (number), LATERAL (
            SELECT generation FROM efface.records
            WHERE scope = requested.number AND generation < p_before AND tenant = p_tenant
                AND (expires_at IS NULL OR expires_at > statement_timestamp())
            ORDER BY generation DESC LIMIT p_limit) r
        ORDER BY r.generation DESC LIMIT p_limit), p_limit);
END $$;

-- A scope's name is stored only in its records, so that it is erased with them. Returns one
-- record of each scope.
CREATE FUNCTION efface.list_scopes(p_tenant uuid, p_after bigint, p_limit integer)
RETURNS TABLE (number bigint, generation bigint, key_id bigint, digest uuid, ciphertext bytea)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_record efface.records;
BEGIN
    PERFORM efface._require_verified();
    number := p_after;
    FOR i IN 1..p_limit LOOP
        SELECT * INTO v_record FROM efface.records
        WHERE tenant = p_tenant AND scope > number AND kind <> 'reference'
            AND (expires_at IS NULL OR expires_at > statement_timestamp())
        ORDER BY scope LIMIT 1;
        EXIT WHEN NOT FOUND;
        SELECT v_record.scope, c.generation, c.key_id, c.digest, c.ciphertext
        INTO number, generation, key_id, digest, ciphertext
        FROM efface.contents c WHERE c.generation = v_record.generation;
        RETURN NEXT;
    END LOOP;
END $$;

-- One live record with `p_digest` in its lineage, for each scope that has any.
CREATE FUNCTION efface.find_scopes_by_digest(p_digest uuid) RETURNS SETOF efface.contents
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY SELECT * FROM efface.get_contents(ARRAY (
        SELECT DISTINCT ON (g.scope) g.id FROM efface.generations g
        WHERE g.lineage_digests && ARRAY[p_digest] AND g.kind <> 'reference' AND (
            SELECT expires_at IS NULL OR expires_at > statement_timestamp()
            FROM efface.records WHERE generation = g.id)), false);
END $$;
