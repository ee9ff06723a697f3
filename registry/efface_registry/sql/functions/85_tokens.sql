-- The HTTP service's tokens, sign-in links and sessions.

CREATE FUNCTION efface.add_token(
    p_id text, p_hash bytea, p_kind text, p_tenant uuid, p_role text, p_name text, p_parent text,
    p_seconds double precision
) RETURNS TABLE (created_at timestamptz, expires_at timestamptz) LANGUAGE sql AS $$
    DELETE FROM efface.tokens WHERE kind <> 'token' AND expires_at < now();
    INSERT INTO efface.tokens (id, hash, kind, tenant, role, name, parent, expires_at)
    VALUES (
        p_id, p_hash, p_kind, p_tenant, p_role, p_name, p_parent,
        now() + make_interval(secs => p_seconds))
    RETURNING created_at, expires_at;
$$;

-- Revocation is a ledger entry, so that a restore does not undo it. Returns a position at or after
-- that entry, or null if the tenant has no such token.
CREATE FUNCTION efface.revoke_token(p_tenant uuid, p_id text, p_actor text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_token efface.tokens;
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    SELECT * INTO v_token FROM efface.tokens WHERE id = p_id AND tenant = p_tenant;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF v_token.revoked_at IS NOT NULL THEN
        RETURN efface._get_ledger_head();
    END IF;
    RETURN efface._append_and_apply_entry('revoke_token', p_tenant, '{}', NULL, p_id, p_actor);
END $$;

CREATE FUNCTION efface._is_token_valid(p_token efface.tokens) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT p_token.revoked_at IS NULL AND (p_token.expires_at IS NULL OR p_token.expires_at > now())
$$;

CREATE FUNCTION efface.authenticate_token(p_hash bytea, p_kind text)
RETURNS TABLE (actor text, role text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY
    SELECT origin.id, t.role
    FROM efface.tokens t JOIN efface.tokens origin ON origin.id = coalesce(t.parent, t.id)
    WHERE t.hash = p_hash AND t.kind = p_kind
        AND efface._is_token_valid(t) AND efface._is_token_valid(origin);
END $$;

CREATE FUNCTION efface.redeem_link(p_link bytea, p_session bytea, p_seconds double precision)
RETURNS SETOF text LANGUAGE sql AS $$
    UPDATE efface.tokens t
    SET kind = 'session', hash = p_session, expires_at = now() + make_interval(secs => p_seconds)
    WHERE hash = p_link AND kind = 'link' AND efface._is_token_valid(t)
    RETURNING id
$$;
