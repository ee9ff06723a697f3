-- Status for operators. No query's cost grows with the ledger.

CREATE FUNCTION efface._get_entry_age(p_position bigint) RETURNS double precision
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (SELECT extract(epoch FROM now() - at) FROM efface.ledger WHERE position = p_position), 0)
$$;

CREATE FUNCTION efface.get_overview() RETURNS TABLE (
    "position" bigint, watermark bigint, scrub_watermark bigint,
    unscrubbed_seconds double precision, holds bigint
) LANGUAGE sql STABLE AS $$
    SELECT w.*, efface._get_entry_age(w.scrub_watermark + 1),
        (SELECT count(DISTINCT h.position) FROM efface.holds h WHERE digest IS NOT NULL)
    FROM efface.get_watermarks() w
$$;

-- What keeps notifications from every worker: 'scheduler', 'broker' or null. A worker's heartbeat
-- is its reply to one, so its state is then unknown. A running scheduler notifies each instance
-- that has been silent for 2 seconds. The 6 s threshold precedes the workers' timeout of 10 s.
CREATE FUNCTION efface.get_outage() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN greatest(max(notified_at), max(seen_at) FILTER (WHERE role = 'primary'), '-infinity')
            < now() - interval '6 s' THEN 'scheduler'
        WHEN max(notification_failed_at) > now() - interval '4 s' THEN 'broker' END
    FROM efface.instances WHERE retired_at IS NULL
$$;

CREATE FUNCTION efface.record_broker_failure(p_instances text[]) RETURNS void LANGUAGE sql AS $$
    UPDATE efface.instances SET notification_failed_at = now() WHERE id = ANY (ARRAY (
        SELECT id FROM efface.instances WHERE name = ANY (p_instances)
            AND coalesce(notification_failed_at < now() - interval '1 s', true)
        FOR NO KEY UPDATE SKIP LOCKED))
$$;

CREATE FUNCTION efface._count_tasks(p_instance integer, p_task efface.task_kind) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM (
        SELECT FROM efface.backlog WHERE instance = p_instance AND task = p_task LIMIT 100000) b
$$;

-- More unfinished requests than this are too slow to count for each page view and scrape.
CREATE FUNCTION efface._get_max_live_count() RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT 2000
$$;

CREATE FUNCTION efface._count_pending(p_instance integer, p_limit integer) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM (
        SELECT FROM efface.outbox WHERE instance = p_instance ORDER BY attempts, bulk LIMIT p_limit
    ) pending
$$;

-- Reads the first row of each (attempts, bulk) in `outbox_by_priority`, and no other.
CREATE FUNCTION efface._get_outbox_head(p_instance integer)
RETURNS TABLE (oldest bigint, failing boolean) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE heads (attempts, bulk, position) AS (
        SELECT -1, false, NULL::bigint
        UNION ALL
        SELECT head.* FROM heads previous, LATERAL (
            SELECT attempts, bulk, position FROM efface.outbox
            WHERE instance = p_instance AND (attempts, bulk) > (previous.attempts, previous.bulk)
            ORDER BY attempts, bulk, position + 0 LIMIT 1) head
    )
    SELECT min(position), max(attempts) > 0 FROM heads
$$;

-- Counts a large backlog again, if that is due, or else invalidates the cache. A forget neither
-- writes nor locks these tables. Counting takes at most 5% of the time, or runs every 30 s.
CREATE FUNCTION efface.refresh_status_cache(p_clock_count integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (
            SELECT FROM efface.requests WHERE erased_at IS NULL OFFSET efface._get_max_live_count())
        AND NOT EXISTS (
            SELECT FROM efface.staged_rows WHERE due IS NOT NULL
            OFFSET efface._get_max_live_count())
    THEN
        UPDATE efface.status_cache SET counted_at = DEFAULT, refresh_at = DEFAULT
        WHERE singleton AND isfinite(counted_at);
        RETURN;
    END IF;
    PERFORM FROM efface.status_cache WHERE singleton AND refresh_at <= now() FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    DELETE FROM efface.cached_deadline_counts WHERE tenant IS NOT NULL;
    INSERT INTO efface.cached_deadline_counts SELECT * FROM efface._count_deadlines();
    DELETE FROM efface.cached_clocks WHERE tenant IS NOT NULL;
    INSERT INTO efface.cached_clocks
    SELECT * FROM (
        SELECT *,
            row_number() OVER (PARTITION BY tenant ORDER BY due, position, batch, "row") AS rank
        FROM efface._get_clocks_with_tenants()) ranked
    WHERE rank <= p_clock_count;
    UPDATE efface.status_cache SET counted_at = now(), pending_counts = (
        SELECT jsonb_object_agg(id, efface._count_pending(id, NULL)) FROM efface.instances
        WHERE retired_at IS NULL)
    WHERE singleton;
    UPDATE efface.status_cache
    SET refresh_at = now() + least(20 * (clock_timestamp() - now()), interval '30 s')
    WHERE singleton;
END $$;

-- The time of the cached counts, or null if there are none or no process refreshes them.
CREATE FUNCTION efface.get_status_cache_time() RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT counted_at FROM efface.status_cache
    WHERE singleton AND counted_at > now() - interval '60 s'
$$;

-- With `p_cached`, a large `pending` count is from the cache. All other columns are current.
CREATE FUNCTION efface.get_instance_states(p_cached boolean) RETURNS TABLE (
    name text, store text, role text, alive boolean, pending bigint, failing boolean,
    oldest_pending bigint, lag_seconds double precision, to_index bigint, to_purge bigint,
    epochs_to_scrub bigint, residue text[], last_ack timestamptz, last_error text,
    last_error_at timestamptz, audited_at timestamptz, findings jsonb
) LANGUAGE sql STABLE AS $$
    SELECT i.name, i.store, i.role, coalesce(i.seen_at > now() - interval '10 s', false),
        CASE WHEN p_cached AND pending.count = efface._get_max_live_count() THEN greatest(
            pending.count, (
                SELECT (pending_counts ->> i.id::text)::bigint FROM efface.status_cache
                WHERE singleton))
            ELSE pending.count END,
        outbox_stats.failing OR coalesce(i.error_at > now() - interval '5 s', false),
        outbox_stats.oldest, efface._get_entry_age(outbox_stats.oldest),
        efface._count_tasks(i.id, 'index'), efface._count_tasks(i.id, 'purge'),
        CASE WHEN i.scrubs THEN config.scrub_epoch - i.scrubbed_epoch ELSE 0 END,
        i.residue, i.acked_at, i.error, i.error_at, i.audited_at, i.findings
    FROM efface.installation config, efface.instances i, efface._get_outbox_head(i.id) outbox_stats,
        efface._count_pending(i.id, CASE WHEN p_cached THEN efface._get_max_live_count() END)
            pending (count)
    WHERE config.singleton AND i.retired_at IS NULL
    ORDER BY i.id
$$;
