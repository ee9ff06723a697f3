-- Acks: an instance's report that it has purged a request's targets.

-- Replaces the instance's outbox rows with acks, which also count the entries that earlier attempts
-- removed. Returns whether any request became erased.
CREATE FUNCTION efface._insert_acks(
    p_instance integer, p_positions bigint[], p_removed integer[], p_outcome text,
    p_methods text[] DEFAULT NULL, p_tables text[] DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_acked bigint[];
    v_unresolved bigint[];
BEGIN
    -- Without this lock, the last two stores could each see the other as still pending.
    PERFORM FROM efface.requests WHERE position = ANY (p_positions) ORDER BY position FOR UPDATE;
    WITH pending AS MATERIALIZED (
        SELECT ack.position, coalesce(ack.removed, 0) + o.removed AS removed, method, tables,
            awaits_ids, has_new_targets AND p_outcome IS NULL AS is_outdated
        FROM unnest(p_positions, p_removed, p_methods, p_tables)
            ack (position, removed, method, tables), LATERAL (
            SELECT * FROM efface.outbox
            WHERE position = ack.position AND instance + 0 = p_instance OFFSET 0) o
    ), repeated AS (
        INSERT INTO efface.outbox (position, instance, removed)
        SELECT position, p_instance, removed FROM pending WHERE is_outdated
        ON CONFLICT (position, instance)
        DO UPDATE SET removed = excluded.removed, has_new_targets = false
    ), acked AS (
        INSERT INTO efface.acks (position, instance, at, removed, outcome, method, tables)
        SELECT position, p_instance, clock_timestamp(), removed, coalesce(p_outcome,
                CASE WHEN method = 'not_asked' THEN method
                    WHEN removed > 0 OR method IS NOT NULL THEN 'purged' ELSE 'skipped' END),
            nullif(method, 'not_asked'), tables::json
        FROM pending WHERE NOT is_outdated
        ON CONFLICT DO NOTHING
    )
    SELECT array_agg(position), array_agg(position) FILTER (WHERE awaits_ids)
    INTO v_acked, v_unresolved FROM pending WHERE NOT is_outdated;
    DELETE FROM efface.outbox WHERE position = ANY (v_acked) AND instance + 0 = p_instance;
    IF v_unresolved IS NOT NULL THEN
        PERFORM efface._reassign_resolution(v_unresolved);
    END IF;
    RETURN efface._mark_erased_requests(v_acked);
END $$;

-- Marks those of `p_positions` that have no outbox row as erased. Returns whether there were any.
CREATE FUNCTION efface._mark_erased_requests(p_positions bigint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_erased bigint[];
BEGIN
    WITH erased AS (
        UPDATE efface.requests r SET erased_at = clock_timestamp()
        WHERE position = ANY (p_positions) AND erased_at IS NULL
            AND (SELECT true FROM efface.outbox o WHERE o.position = r.position LIMIT 1) IS NULL
        RETURNING position
    )
    SELECT array_agg(position) INTO v_erased FROM erased;
    IF v_erased IS NULL THEN
        RETURN false;
    END IF;
    PERFORM efface._drop_erased_references(v_erased);
    NOTIFY efface_progress;
    RETURN true;
END $$;

CREATE FUNCTION efface.ack_requests(
    p_instance integer, p_positions bigint[], p_removed integer[], p_change_sequence bigint,
    p_methods text[] DEFAULT NULL, p_tables text[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    UPDATE efface.instances
    SET change_sequence = p_change_sequence, acked_at = now(), seen_at = now()
    WHERE id = p_instance;
    IF NOT efface._insert_acks(p_instance, p_positions, p_removed, NULL, p_methods, p_tables) THEN
        -- An ack lost in a crash is sent again, and a request's last ack flushes the earlier ones.
        PERFORM set_config('synchronous_commit', 'off', true);
    END IF;
END $$;

CREATE FUNCTION efface.defer_request(p_instance integer, p_position bigint) RETURNS void
LANGUAGE sql AS $$
    UPDATE efface.outbox SET attempts = attempts + 1, retry_at = efface._get_retry_time(attempts)
    WHERE position = p_position AND instance + 0 = p_instance
$$;
