-- Idempotency keys of HTTP calls, and their stored results.

-- `claimed` means that the caller must make the call, reusing `statements`. An unfinished call is
-- taken over once it was released, its lease has expired, or its attempt is p_failed_attempt.
CREATE FUNCTION efface.claim_idempotency_key(
    p_key uuid, p_call uuid, p_attempt uuid, p_failed_attempt uuid,
    p_lease_seconds double precision, p_retention_seconds double precision,
    OUT claimed boolean, OUT same_call boolean, OUT result jsonb, OUT id uuid, OUT statements jsonb
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    DELETE FROM efface.idempotency_keys WHERE key = ANY (ARRAY (
        SELECT key FROM efface.idempotency_keys WHERE expires_at < now()
        ORDER BY expires_at LIMIT 10 FOR UPDATE SKIP LOCKED));
    DELETE FROM efface.idempotency_keys WHERE key = p_key AND expires_at < now();
    INSERT INTO efface.idempotency_keys AS existing (key, call, attempt, running_until, expires_at)
    VALUES (
        p_key, p_call, p_attempt, now() + make_interval(secs => p_lease_seconds),
        now() + make_interval(secs => p_retention_seconds))
    ON CONFLICT (key) DO UPDATE SET call = p_call, attempt = p_attempt,
        running_until = excluded.running_until, expires_at = excluded.expires_at
    WHERE existing.result IS NULL AND (existing.call = p_call OR existing.statements = '{}')
        AND (existing.running_until < now() OR existing.attempt = p_failed_attempt);
    claimed := FOUND;
    SELECT existing.call = p_call, existing.result, existing.id, existing.statements
    INTO same_call, result, id, statements
    FROM efface.idempotency_keys existing WHERE key = p_key;
END $$;

-- Runs in the transaction of the statement that it records. False if p_attempt has lost the key,
-- and the caller must then roll back.
CREATE FUNCTION efface.record_statement(p_key uuid, p_attempt uuid, p_name text, p_rows text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_call efface.idempotency_keys;
BEGIN
    UPDATE efface.idempotency_keys SET statements = statements || jsonb_build_object(p_name, p_rows)
    WHERE key = p_key AND attempt = p_attempt RETURNING * INTO v_call;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- A restore replays what this transaction added to the ledger, so it must replay the key too.
    PERFORM efface._append_entry((NULL, NULL, NULL, 'record_call', NULL, ARRAY[p_key], NULL, NULL,
        NULL, NULL, to_json(v_call)::text))
    FROM efface.ledger
    WHERE position = efface._get_ledger_head()
        -- Not pg_current_xact_id(): under a pinned lease, the statement runs in a subtransaction.
        AND xmin = (SELECT xmin FROM efface.idempotency_keys WHERE key = p_key);
    RETURN true;
END $$;

CREATE FUNCTION efface._replay_call(p_detail json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_call efface.idempotency_keys := json_populate_record(NULL::efface.idempotency_keys, p_detail);
BEGIN
    v_call.running_until := '-infinity';
    DELETE FROM efface.idempotency_keys WHERE key = v_call.key;
    INSERT INTO efface.idempotency_keys VALUES (v_call.*);
END $$;

CREATE FUNCTION efface.store_idempotent_result(
    p_key uuid, p_attempt uuid, p_result jsonb, p_retention_seconds double precision
) RETURNS void LANGUAGE sql AS $$
    UPDATE efface.idempotency_keys
    SET result = p_result, statements = '{}',
        expires_at = now() + make_interval(secs => p_retention_seconds)
    WHERE key = p_key AND attempt = p_attempt
$$;

-- Ends an attempt that failed. With p_refused it had no effect, so its statements are dropped.
CREATE FUNCTION efface.release_idempotency_key(p_key uuid, p_attempt uuid, p_refused boolean)
RETURNS void LANGUAGE sql AS $$
    UPDATE efface.idempotency_keys
    SET attempt = NULL, running_until = '-infinity',
        statements = CASE WHEN p_refused THEN '{}' ELSE statements END
    WHERE key = p_key AND attempt = p_attempt
$$;

-- Whether a target of the tenant's requests at these positions has been reinstated since.
CREATE FUNCTION efface.is_reinstated_since(p_tenant uuid, p_positions bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN EXISTS (
        WITH reinstatement AS MATERIALIZED (
            SELECT position, digests FROM efface.ledger
            WHERE tenant = p_tenant AND kind = 'reinstate'
                AND position > (
                    SELECT min(request_position) FROM unnest(p_positions) request_position)
        )
        SELECT FROM efface.ledger request, reinstatement
        WHERE request.position = ANY (p_positions) AND reinstatement.position > request.position
            -- The fence of a key is replaced by a later fence of its scope or tenant.
            AND reinstatement.digests && (request.digests
                || CASE WHEN request.parent IS NOT NULL THEN ARRAY[request.parent, p_tenant] END));
END $$;
