-- Retiring generations by overwrite, delete or expiry, and collecting their tombstones.

CREATE FUNCTION efface._is_held(p_digests uuid[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM efface.holds WHERE digest = ANY (p_digests));
END $$;

-- Takes generations, never keys, so that a delayed call cannot remove a newer write or a fence.
-- A record that predates a possible restore keeps its key when it expires, as a deleted one does:
-- its expiry may have been extended at a later recovery point.
CREATE FUNCTION efface._retire_generations(p_generations bigint[], p_cause efface.cause)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_restored_at timestamptz := (
        SELECT key_epoch_at FROM efface.installation
        WHERE singleton AND (SELECT max(end_key_id) FROM efface.unknown_keys) IS NOT NULL);
    v_purging bigint[];
    v_count integer;
BEGIN
    WITH deleted_records AS (
        DELETE FROM efface.records WHERE generation = ANY (p_generations)
        RETURNING generation, expires_at, coalesce(written_at < v_restored_at, false) AS restored,
            efface._is_held((SELECT lineage_digests FROM efface.generations WHERE id = generation))
                AS held
    ), new_tombstones AS (
        INSERT INTO efface.tombstones (
            generation, retired_at, cause, state, via_backlog, retains_key)
        SELECT generation, greatest(least(expires_at, v_now), v_restored_at),
            CASE WHEN expires_at <= v_now THEN 'expired' ELSE p_cause END,
            CASE WHEN held THEN 'held' ELSE 'purging' END::efface.tombstone_state, NOT held,
            restored
        FROM deleted_records
        RETURNING generation, state, cause
    )
    SELECT array_agg(generation) FILTER (WHERE state = 'purging'),
        count(*) FILTER (WHERE cause = p_cause)
    INTO v_purging, v_count FROM new_tombstones;
    PERFORM efface._enqueue_tasks('purge', v_purging);
    RETURN v_count;
END $$;

-- Returns 'live', or the cause of the generation's retirement.
CREATE FUNCTION efface._get_generation_state(p_generation bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT CASE WHEN expires_at <= clock_timestamp() THEN 'expired' ELSE 'live' END
         FROM efface.records WHERE generation = p_generation),
        (SELECT cause::text FROM efface.tombstones WHERE generation = p_generation),
        'forgotten');
END $$;

CREATE FUNCTION efface.delete_key(p_tenant uuid, p_key uuid) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    PERFORM efface._lock_keys(ARRAY[p_key]);
    RETURN efface._retire_generations(
        ARRAY (SELECT generation FROM efface.records WHERE key = p_key), 'deleted');
END $$;

CREATE FUNCTION efface.delete_scope(p_tenant uuid, p_scope bigint) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, true);
    RETURN efface._retire_generations(
        ARRAY (SELECT generation FROM efface.records WHERE tenant = p_tenant AND scope = p_scope),
        'deleted');
END $$;

CREATE FUNCTION efface.sweep_expired(p_limit integer) RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_global(false);
    PERFORM efface._require_verified();
    RETURN efface._retire_generations(ARRAY (
        SELECT generation FROM efface.records WHERE expires_at <= now()
        ORDER BY expires_at LIMIT p_limit FOR UPDATE SKIP LOCKED), 'expired');
END $$;

-- Deletes cleared tombstones with their generations and keys. Fences are stored separately.
CREATE FUNCTION efface.collect_tombstones(p_retention_seconds double precision, p_limit integer)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_generations bigint[] := ARRAY (
        SELECT generation FROM efface.tombstones
        WHERE state = 'cleared' AND retired_at < now() - make_interval(secs => p_retention_seconds)
        ORDER BY retired_at LIMIT p_limit FOR UPDATE SKIP LOCKED);
BEGIN
    PERFORM efface._save_lost_digests(v_generations);
    PERFORM efface._schedule_key_destruction(NULL, ARRAY (
        SELECT generation FROM efface.tombstones t
        WHERE generation = ANY (v_generations) AND NOT efface._ends_key(t)));
    DELETE FROM efface.tombstones WHERE generation = ANY (v_generations);
    DELETE FROM efface.generations WHERE id = ANY (v_generations);
    UPDATE efface.lineage_index_stats
    SET collected_count = collected_count + cardinality(v_generations)
    WHERE singleton AND v_generations <> '{}';
    RETURN cardinality(v_generations);
END $$;
