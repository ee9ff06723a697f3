-- Scrub epochs. An epoch includes every request that is erased when it opens. Each instance reports
-- the latest epoch that it has finished, and a request is scrubbed when all have finished its
-- epoch. A connected store counts only for the requests that it acked.

-- The instances that have not scrubbed the requests `p_positions`, which are in epoch `p_epoch`.
CREATE FUNCTION efface._get_unscrubbed_instances(p_positions bigint[], p_epoch bigint)
RETURNS SETOF efface.instances LANGUAGE sql STABLE AS $$
    SELECT * FROM efface.instances i
    WHERE retired_at IS NULL AND scrubs AND scrubbed_epoch < p_epoch AND (
        role <> 'connected' OR EXISTS (
            SELECT FROM efface.acks
            WHERE position = ANY (p_positions) AND instance = i.id
                AND scrubs IS NOT false OFFSET 0))
$$;

CREATE FUNCTION efface._is_scrub_needed() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT min(position) FROM efface.requests
        WHERE erased_at IS NOT NULL AND scrub_epoch IS NULL
    ) IS NOT NULL OR EXISTS (
        SELECT FROM efface.targets WHERE position IS NULL AND scrub_epoch IS NULL
    ) OR EXISTS (
        SELECT FROM efface.key_destructions WHERE position IS NULL AND scrub_epoch IS NULL);
END $$;

-- Returns the instances to notify. Without `p_force`, does nothing unless a scrub is needed.
CREATE FUNCTION efface.open_scrub_epoch(p_force boolean) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    v_epoch bigint;
    v_positions bigint[];
BEGIN
    PERFORM efface._require_verified();
    PERFORM efface._lock_scrub_epochs();
    IF NOT p_force AND NOT efface._is_scrub_needed() THEN
        RETURN;
    END IF;
    UPDATE efface.installation SET scrub_epoch = scrub_epoch + 1, scrub_epoch_opened_at = now()
    WHERE singleton
    RETURNING scrub_epoch INTO v_epoch;
    WITH included AS (
        UPDATE efface.requests SET scrub_epoch = v_epoch
        WHERE erased_at IS NOT NULL AND scrub_epoch IS NULL
        RETURNING position
    )
    SELECT array_agg(position) INTO v_positions FROM included;
    UPDATE efface.targets SET scrub_epoch = v_epoch
    WHERE position = ANY (v_positions) AND scrub_epoch IS NULL;
    UPDATE efface.targets SET scrub_epoch = v_epoch WHERE position IS NULL AND scrub_epoch IS NULL;
    UPDATE efface.key_destructions SET scrub_epoch = v_epoch
    WHERE (position = ANY (v_positions) OR position IS NULL) AND scrub_epoch IS NULL;
    PERFORM efface._defer_shared_identifiers(v_epoch);
    RETURN QUERY SELECT name FROM efface.instances WHERE retired_at IS NULL AND scrubs;
END $$;

CREATE FUNCTION efface.get_scrub_state(
    OUT is_needed boolean,
    OUT wait_seconds double precision,           -- since the oldest waiting request was fenced
    OUT is_running boolean,                      -- an instance is scrubbing
    OUT last_duration_seconds double precision,  -- of the last epoch
    OUT idle_seconds double precision,           -- since the last epoch ended
    OUT activity_counter bigint                  -- changes with every write and ledger entry
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    is_needed := efface._is_scrub_needed();
    SELECT extract(epoch FROM now() - at) INTO wait_seconds FROM efface.ledger WHERE position = (
        SELECT min(position) FROM efface.requests
        WHERE erased_at IS NOT NULL AND scrub_epoch IS NULL);
    SELECT bool_or(i.attempted_epoch < config.scrub_epoch), max(i.scrub_seconds),
        extract(epoch FROM now() - greatest(max(i.scrubbed_at), max(config.scrub_epoch_opened_at)))
    INTO is_running, last_duration_seconds, idle_seconds
    FROM efface.instances i, efface.installation config
    WHERE config.singleton AND i.retired_at IS NULL AND i.scrubs AND i.role <> 'connected';
    activity_counter :=
        efface._get_ledger_head() + (SELECT last_value FROM efface.generation_counter);
END $$;

-- Adds expired, overwritten and deleted generations to the next epoch, once every store has purged
-- them. Returns the last generation scanned, or null at the end.
CREATE FUNCTION efface.collect_purged_generations(p_after bigint, p_limit integer) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_instances integer[] := ARRAY (SELECT id FROM efface.instances WHERE retired_at IS NULL);
    v_scanned bigint[];
    v_purged bigint[];
BEGIN
    PERFORM efface._lock_global(false);
    v_scanned := ARRAY (
        SELECT generation FROM efface.tombstones WHERE state = 'purging' AND generation > p_after
        ORDER BY generation LIMIT p_limit FOR UPDATE SKIP LOCKED);
    v_purged := ARRAY (
        SELECT g.id FROM efface.generations g
        WHERE g.id = ANY (v_scanned) AND NOT EXISTS (
            SELECT FROM efface.backlog b
            WHERE b.instance = ANY (v_instances) AND b.task = 'purge'
                AND b.scope = g.scope AND b.generation = g.id OFFSET 0));
    UPDATE efface.tombstones SET state = 'scrubbing' WHERE generation = ANY (v_purged);
    PERFORM efface._add_targets(NULL, v_purged);
    RETURN v_scanned[cardinality(v_scanned)];
END $$;

-- The generations of the epochs in (`p_after`, `p_epoch`] that may still have contents. A forget
-- has already deleted those of its records.
CREATE FUNCTION efface.list_undeleted_generations(p_after bigint, p_epoch bigint) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY (
        SELECT unnest(generations) FROM efface.targets
        WHERE scrub_epoch > p_after AND scrub_epoch <= p_epoch
            AND (position IS NULL OR kind = 'reference'))
$$;

-- Notifies the waiting clients if it marks any request, or with `p_always_notifies`.
CREATE FUNCTION efface._mark_scrubbed_requests(p_always_notifies boolean DEFAULT true) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_epoch bigint;
    v_common_epoch bigint;
BEGIN
    PERFORM efface._lock_scrub_epochs();
    SELECT min(scrubbed_epoch) FILTER (WHERE role <> 'connected'), min(scrubbed_epoch)
    INTO v_epoch, v_common_epoch FROM efface.instances WHERE retired_at IS NULL AND scrubs;
    UPDATE efface.requests SET scrubbed_at = clock_timestamp()
    WHERE scrub_epoch <= v_epoch AND scrubbed_at IS NULL AND (scrub_epoch <= v_common_epoch
            OR NOT EXISTS (
                SELECT FROM efface._get_unscrubbed_instances(ARRAY[position], scrub_epoch)))
        AND NOT EXISTS (SELECT FROM efface._find_blocking_lost_instances(ARRAY[position]));
    IF FOUND OR p_always_notifies THEN
        NOTIFY efface_progress;
    END IF;
END $$;

-- A complete pass has rewritten the files. If `p_residue` is empty, it has also scrubbed the epoch.
CREATE FUNCTION efface.report_scrub(
    p_instance integer, p_epoch bigint, p_is_complete boolean, p_residue text[],
    p_is_permanent boolean, p_seconds double precision
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    PERFORM efface._lock_scrub_epochs();
    UPDATE efface.instances SET
        attempted_epoch = greatest(attempted_epoch, p_epoch),
        rewritten_epoch = greatest(rewritten_epoch, CASE WHEN p_is_complete THEN p_epoch END),
        scrubbed_epoch =
            greatest(scrubbed_epoch, CASE WHEN p_is_complete AND p_residue = '{}' THEN p_epoch END),
        residue = p_residue, is_residue_permanent = p_is_permanent,
        scrub_seconds = p_seconds, scrubbed_at = now()
    WHERE id = p_instance;
    -- A request that is not marked may be stalled, but only once every instance has reported.
    PERFORM efface._mark_scrubbed_requests(NOT EXISTS (
        SELECT FROM efface.instances
        WHERE retired_at IS NULL AND scrubs AND role <> 'connected' AND attempted_epoch < p_epoch));
END $$;

-- Withdraws the instance's reports of the epochs that still have an unscrubbed request, so that
-- those requests wait for its next report.
CREATE FUNCTION efface.withdraw_scrub_reports(p_instance integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_scrub_epochs();
    UPDATE efface.instances SET scrubbed_epoch = least(scrubbed_epoch, (
        SELECT min(scrub_epoch) - 1 FROM efface.requests
        WHERE scrub_epoch IS NOT NULL AND scrubbed_at IS NULL))
    WHERE id = p_instance;
END $$;

-- Deletes the targets that every instance has rewritten, and marks their tombstones as cleared.
CREATE FUNCTION efface.clear_targets(p_limit integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_epoch bigint := (
        SELECT min(rewritten_epoch) FROM efface.instances
        WHERE retired_at IS NULL AND scrubs AND role <> 'connected');
    v_target record;
    v_rows tid[];
    v_generations bigint[] := '{}';
BEGIN
    DELETE FROM efface.key_destructions WHERE scrub_epoch <= v_epoch;
    FOR v_target IN
        SELECT ctid, generations FROM efface.targets WHERE scrub_epoch <= v_epoch
        ORDER BY scrub_epoch LIMIT p_limit
    LOOP
        v_rows := v_rows || v_target.ctid;
        v_generations := v_generations || v_target.generations;
        EXIT WHEN cardinality(v_generations) >= p_limit;
    END LOOP;
    IF v_rows IS NULL THEN
        RETURN false;
    END IF;
    -- Forgets update the same tombstones, in another order: under the ledger's lock, or under that
    -- of `_retire_provisionally`.
    PERFORM efface._lock_global(false);
    PERFORM efface._lock_ledger();
    IF NOT pg_try_advisory_xact_lock(1162233345, 5) THEN
        RETURN false;
    END IF;
    DELETE FROM efface.targets WHERE ctid = ANY (v_rows) AND scrub_epoch <= v_epoch;
    INSERT INTO efface.tombstones (generation, retired_at, cause, state)
    SELECT id, now(), 'forgotten', 'cleared' FROM efface.generations WHERE id = ANY (v_generations)
    ON CONFLICT (generation) DO UPDATE SET state = 'cleared';
    RETURN true;
END $$;
