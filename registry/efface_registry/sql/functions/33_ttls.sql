-- Scope TTLs, and extending the expiry of records.

-- `p_ttl` is {"seconds": N}, {"seconds": null} for never, or {} for the TTL of the scope's kind.
CREATE FUNCTION efface.set_ttl(p_tenant uuid, p_scope uuid, p_ttl jsonb, p_actor text)
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    PERFORM efface._lock_keys(ARRAY[p_scope]);
    IF p_ttl = coalesce(
        (SELECT jsonb_build_object('seconds', seconds) FROM efface.scope_ttls
            WHERE scope = p_scope),
        '{}')
    THEN
        RETURN efface._get_ledger_head();
    END IF;
    RETURN efface._append_and_apply_entry(
        'set_ttl', p_tenant, ARRAY[p_scope], NULL, NULL, p_actor, p_ttl::json);
END $$;

CREATE FUNCTION efface._apply_ttl(p_scope uuid, p_ttl jsonb) RETURNS void LANGUAGE sql AS $$
    DELETE FROM efface.scope_ttls WHERE scope = p_scope;
    INSERT INTO efface.scope_ttls
    SELECT p_scope, (p_ttl ->> 'seconds')::double precision WHERE p_ttl ? 'seconds';
$$;

-- Moves `expires_at` later. It takes generations and writes no contents, so it cannot restore a
-- record that has expired, been overwritten or been forgotten.
CREATE FUNCTION efface.extend_expiry(
    p_tenant uuid, p_generations bigint[], p_seconds double precision[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    UPDATE efface.records
    SET expires_at = greatest(expires_at, clock_timestamp()
        + make_interval(secs => p_seconds[array_position(p_generations, generation)]))
    WHERE generation = ANY (p_generations) AND tenant = p_tenant
        AND expires_at > clock_timestamp();
END $$;
