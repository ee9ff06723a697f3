-- The ledger. Fences, holds and aliases change only by applying an entry, so a journal replay after
-- a restore runs the same code as the original operation.

CREATE FUNCTION efface._get_ledger_head() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(max(position), 0) FROM efface.ledger);
END $$;

CREATE FUNCTION efface.get_ticket() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN efface._get_ledger_head();
END $$;

-- Blocks other appends until commit, and returns the last entry (null if the ledger is empty).
CREATE FUNCTION efface._lock_last_entry() RETURNS efface.ledger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_ledger();
    RETURN (SELECT l FROM efface.ledger l ORDER BY position DESC LIMIT 1);
END $$;

-- Sets `p_entry`'s position and hash. repositories/ledger.py verifies the same formula
-- independently.
CREATE FUNCTION efface._chain_entry(p_previous efface.ledger, p_entry efface.ledger)
RETURNS efface.ledger LANGUAGE plpgsql AS $$
BEGIN
    p_entry.position := coalesce(p_previous.position, 0) + 1;
    p_entry.id := coalesce(p_entry.id, gen_random_uuid());
    p_entry.at := coalesce(p_entry.at, clock_timestamp());
    p_entry.hash := sha256(coalesce(p_previous.hash, '') || convert_to(format(
        '%s|%s|%s|%s|%s|%s|%s|%s|%s',
        p_entry.position, p_entry.id, (extract(epoch FROM p_entry.at) * 1e6)::bigint,
        p_entry.kind, p_entry.tenant, array_to_string(p_entry.digests, ','), p_entry.parent,
        p_entry.reason, p_entry.actor)
        || coalesce('|' || p_entry.detail, ''), 'UTF8'));
    RETURN p_entry;
END $$;

CREATE FUNCTION efface._append_entry(p_entry efface.ledger) RETURNS efface.ledger
LANGUAGE plpgsql AS $$
BEGIN
    p_entry := efface._chain_entry(efface._lock_last_entry(), p_entry);
    INSERT INTO efface.ledger VALUES (p_entry.*);
    RETURN p_entry;
END $$;

CREATE FUNCTION efface._apply_entry(p_entry efface.ledger) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF p_entry.kind = 'forget_subject' AND p_entry.detail::jsonb ? 'reapplied_to' THEN
        PERFORM efface._apply_reapplied_forget(p_entry);
    ELSIF p_entry.kind LIKE 'forget%' THEN
        PERFORM efface._apply_forgets(ARRAY[p_entry]);
    ELSIF p_entry.kind = 'reinstate' THEN
        UPDATE efface.fences SET reinstated = p_entry.position
        WHERE digest = ANY (p_entry.digests) AND reinstated IS NULL;
        PERFORM efface._restore_acks(p_entry.digests);
    ELSIF p_entry.kind = 'hold' THEN
        PERFORM efface._apply_hold(p_entry.digests, p_entry.reason, p_entry.position);
    ELSIF p_entry.kind = 'extend_hold' THEN
        PERFORM efface._apply_hold_extension(p_entry.digests);
    ELSIF p_entry.kind = 'resolve' THEN
        PERFORM efface._apply_resolution(p_entry);
    ELSIF p_entry.kind = 'release' THEN
        PERFORM efface._apply_release(p_entry);
    ELSIF p_entry.kind = 'link' THEN
        PERFORM efface._apply_link(p_entry);
    ELSIF p_entry.kind = 'unlink' THEN
        DELETE FROM efface.aliases WHERE digest = ANY (p_entry.digests);
    ELSIF p_entry.kind = 'revoke_token' THEN
        UPDATE efface.tokens SET revoked_at = p_entry.at
        WHERE id = p_entry.reason AND revoked_at IS NULL;
    ELSIF p_entry.kind LIKE '%store' THEN
        PERFORM efface._apply_store_change(p_entry);
    ELSIF p_entry.kind LIKE '%copy' THEN
        PERFORM efface._apply_copy_change(p_entry);
    ELSIF p_entry.kind = 'set_ttl' THEN
        PERFORM efface._apply_ttl(p_entry.digests[1], p_entry.detail::jsonb);
    ELSIF p_entry.kind = 'set_clock' THEN
        PERFORM efface._replay_clock(p_entry);
    ELSIF p_entry.kind = 'accept_batch' THEN
        PERFORM efface._replay_batch_acceptance(p_entry.detail::json);
    ELSIF p_entry.kind = 'process_batch' THEN
        PERFORM efface._replay_batch_chunk(p_entry);
    ELSIF p_entry.kind LIKE '%mentions' THEN
        PERFORM efface._apply_mention_entry(p_entry);
    ELSIF p_entry.kind IN ('cancel_batch', 'approve_batch', 'start_batch', 'set_approval') THEN
        PERFORM efface._apply_batch_control(p_entry);
    ELSIF p_entry.kind = 'track' THEN
        PERFORM efface._replay_tracking(p_entry);
    ELSIF p_entry.kind = 'untrack' THEN
        PERFORM efface._apply_untracking(p_entry.digests);
    ELSIF p_entry.kind = 'record_call' THEN
        PERFORM efface._replay_call(p_entry.detail::json);
    ELSIF p_entry.kind = 'ack' THEN
        PERFORM efface._replay_acks(p_entry);
    END IF;
END $$;

CREATE FUNCTION efface._append_and_apply_entry(
    p_kind text, p_tenant uuid, p_digests uuid[], p_parent uuid, p_reason text, p_actor text,
    p_detail json DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_entry efface.ledger := efface._append_entry(
        (NULL, NULL, NULL, p_kind, p_tenant, p_digests, p_parent, p_reason, p_actor, NULL,
            p_detail::text));
BEGIN
    PERFORM efface._apply_entry(v_entry);
    RETURN v_entry.position;
END $$;

-- Appends an entry for a change that the caller has already made. Only a replay applies it.
CREATE FUNCTION efface._record_entry(
    p_kind text, p_tenant uuid, p_digests uuid[], p_actor text, p_detail json
) RETURNS void LANGUAGE sql AS $$
    SELECT efface._append_entry(
        (NULL, NULL, NULL, p_kind, p_tenant, p_digests, NULL, NULL, p_actor, NULL, p_detail::text))
$$;
