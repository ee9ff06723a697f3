-- Routing searches, validating their hits, and reporting index lag.

CREATE FUNCTION efface._hash_route(p_instance text, p_url text, p_dimension integer, p_model text)
RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(concat_ws(' ', p_instance, p_url, p_dimension, p_model), 0)
$$;

CREATE FUNCTION efface.get_search_routes() RETURNS TABLE (
    store text, instance text, url text, dimension integer, model text, route_hash bigint,
    slots smallint[]
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT i.store, i.name, i.search_url, config.dimension, config.model,
        efface._hash_route(i.name, i.search_url, config.dimension, config.model),
        ARRAY (SELECT h.slot FROM efface.slot_assignments h
               WHERE h.instance = i.id AND h.state = 'owner')
    FROM efface.installation config, efface.instances i
    WHERE config.singleton AND i.role = 'index'
    ORDER BY i.id;
END $$;

-- Whether each of `p_slots` still has an owner with the corresponding one of `p_route_hashes`.
CREATE FUNCTION efface._are_routes_current(p_slots smallint[], p_route_hashes bigint[])
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM generate_subscripts(p_slots, 1) n
        WHERE NOT EXISTS (
            SELECT FROM efface.installation config, efface.slot_assignments h, efface.instances i
            WHERE config.singleton AND h.slot = p_slots[n] AND h.state = 'owner'
                AND i.id = h.instance AND p_route_hashes[n]
                    = efface._hash_route(i.name, i.search_url, config.dimension, config.model)
            OFFSET 0));
END $$;

-- The first `p_limit` of `p_generations` that are live, in that order. A store's results are
-- untrusted, so each one's tenant is checked, and its scope unless `p_scopes` is null.
CREATE FUNCTION efface._get_candidates(
    p_tenant uuid, p_scopes bigint[], p_generations bigint[], p_limit integer
) RETURNS TABLE (generation bigint, key_id bigint, digest bytea, ciphertext bytea, rank bigint)
LANGUAGE sql STABLE AS $$
    SELECT c.generation, c.key_id, uuid_send(c.digest), c.ciphertext, requested.rank
    FROM unnest(p_generations) WITH ORDINALITY requested (id, rank),
        LATERAL (SELECT * FROM efface.records r WHERE r.generation = requested.id OFFSET 0) r,
        LATERAL (SELECT * FROM efface.contents c WHERE c.generation = r.generation OFFSET 0) c
    WHERE r.tenant = p_tenant AND (p_scopes IS NULL OR r.scope = ANY (p_scopes))
        AND (r.expires_at IS NULL OR r.expires_at > statement_timestamp())
    ORDER BY requested.rank LIMIT p_limit
$$;

-- Returns one row of nulls if the search used an outdated route. Raises before it reads any value
-- if the hits total more than `p_max_bytes`, unless that is null.
CREATE FUNCTION efface.get_hits(
    p_tenant uuid, p_scopes bigint[], p_slots smallint[], p_route_hashes bigint[],
    p_generations bigint[], p_limit integer, p_max_bytes bigint
) RETURNS TABLE (generation bigint, key_id bigint, digest bytea, ciphertext bytea)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    IF NOT efface._are_routes_current(p_slots, p_route_hashes) THEN
        RETURN NEXT;
        RETURN;
    END IF;
    IF p_max_bytes IS NOT NULL THEN
        IF (SELECT sum(octet_length(c.ciphertext))
            FROM efface._get_candidates(p_tenant, p_scopes, p_generations, p_limit) c) > p_max_bytes
        THEN
            PERFORM efface._raise_invalid_input(format(
                'The hits total more than %s bytes: lower limit',
                to_char(p_max_bytes, 'FM999,999,999')));
        END IF;
    END IF;
    RETURN QUERY SELECT c.generation, c.key_id, c.digest, c.ciphertext
    FROM efface._get_candidates(p_tenant, p_scopes, p_generations, p_limit) c ORDER BY c.rank;
END $$;

-- The live ones of `p_generations`, in that order, until their ciphertexts total `p_page_bytes`.
CREATE FUNCTION efface.get_candidate_page(
    p_tenant uuid, p_generations bigint[], p_page_bytes bigint
) RETURNS TABLE (generation bigint, key_id bigint, digest bytea, ciphertext bytea)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY SELECT c.generation, c.key_id, c.digest, c.ciphertext
    FROM (
        SELECT *, sum(octet_length(c.ciphertext)) OVER (ORDER BY c.rank) AS total_bytes
        FROM efface._get_candidates(p_tenant, NULL, p_generations, NULL) c
    ) c
    WHERE c.total_bytes - octet_length(c.ciphertext) < p_page_bytes
    ORDER BY c.rank;
END $$;

-- The instances that have not indexed every write up to `p_generation`, with any recent error.
-- With `p_scopes`, only writes to those scopes count. Without, another tenant's repeatedly failing
-- write is ignored.
CREATE FUNCTION efface.find_lagging_instances(p_generation bigint, p_tenant uuid, p_scopes bigint[])
RETURNS TABLE (name text, error text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT i.name, CASE WHEN i.error_at > now() - interval '5 s' THEN i.error END
    FROM efface.instances i
    WHERE i.retired_at IS NULL AND (i.rebuild OR CASE WHEN p_scopes IS NULL
        THEN EXISTS (
            SELECT FROM efface.backlog b
            WHERE instance = i.id AND task = 'index' AND generation <= p_generation AND (
                attempts < 2
                OR p_tenant = (SELECT tenant FROM efface.records WHERE generation = b.generation))
            OFFSET 0)
        ELSE EXISTS (
            SELECT FROM efface.backlog
            WHERE instance = i.id AND task = 'index' AND scope = ANY (p_scopes)
                AND generation <= p_generation OFFSET 0)
        END);
END $$;
