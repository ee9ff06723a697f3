-- Which record keys a keyring instance must destroy.

-- An overwritten or deleted generation keeps its key until its tombstone is collected, so that a
-- restore brings it back.
CREATE FUNCTION efface._ends_key(p_tombstone efface.tombstones) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT p_tombstone.cause = 'forgotten'
        OR p_tombstone.cause = 'expired' AND NOT p_tombstone.retains_key
$$;

CREATE FUNCTION efface._to_key_range(p_key_id bigint) RETURNS int8range LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_key_id IS NOT NULL THEN int8range(p_key_id, p_key_id + 1) END
$$;

-- Schedules the keys of `p_generations` for the scrub of the request `p_position`, or for the next.
-- `key_count` omits those that an earlier forget or an expiry has already claimed.
CREATE FUNCTION efface._schedule_key_destruction(p_position bigint, p_generations bigint[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO efface.key_destructions (position, key_ids, key_count)
    SELECT p_position, range_agg(efface._to_key_range(key_id)),
        count(*) FILTER (WHERE kind <> 'reference' AND NOT (
            SELECT efface._ends_key(tombstones) FROM efface.tombstones WHERE generation = id))
    FROM efface.generations WHERE id = ANY (p_generations) AND key_id + 0 IS NOT NULL
    HAVING count(*) > 0;
END $$;

-- The keys of the scrub epochs in (`p_after`, `p_epoch`], as ranges.
CREATE FUNCTION efface.list_epoch_keys(p_after bigint, p_epoch bigint)
RETURNS TABLE (first_key_id bigint, end_key_id bigint) LANGUAGE sql STABLE AS $$
    SELECT efface._require_verified();
    SELECT g.key_id, g.key_id + 1 FROM efface.targets t, LATERAL (
        SELECT id, key_id FROM efface.generations WHERE id = ANY (t.generations) OFFSET 0) g
    WHERE t.scrub_epoch > p_after AND t.scrub_epoch <= p_epoch AND g.key_id IS NOT NULL AND (
        t.position IS NOT NULL
        OR (SELECT efface._ends_key(tombstones) FROM efface.tombstones WHERE generation = g.id))
    UNION ALL
    SELECT lower(key_range), upper(key_range)
    FROM efface.key_destructions, unnest(key_ids) key_range
    WHERE scrub_epoch > p_after AND scrub_epoch <= p_epoch
$$;

-- The key ids from `p_first` that are not needed: no write can commit with them, and either their
-- generations are scrubbed, or they have none and are not unknown. It examines up to `p_limit`
-- generations, and `next_key_id` is where to continue.
CREATE FUNCTION efface.find_dead_keys(
    p_first bigint, p_limit integer,
    OUT first_key_ids bigint[], OUT end_key_ids bigint[], OUT next_key_id bigint,
    OUT is_last_page boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_closed bigint := (SELECT closed_key_id FROM efface.installation WHERE singleton);
    v_needed int8multirange;
    v_scrubbed int8multirange;
BEGIN
    PERFORM efface._require_verified();
    SELECT count(*) < p_limit, max(key_id) + 1,
        coalesce(range_agg(efface._to_key_range(key_id)) FILTER (WHERE is_dead IS NOT true), '{}'),
        coalesce(range_agg(efface._to_key_range(key_id)) FILTER (WHERE is_dead), '{}')
    INTO is_last_page, next_key_id, v_needed, v_scrubbed FROM (
        SELECT key_id, (
            SELECT state = 'cleared' AND efface._ends_key(tombstones) FROM efface.tombstones
            WHERE generation = id) AS is_dead
        FROM efface.generations WHERE key_id >= p_first AND key_id < v_closed
        ORDER BY key_id LIMIT p_limit) page;
    next_key_id := CASE WHEN is_last_page THEN greatest(p_first, v_closed) ELSE next_key_id END;
    SELECT coalesce(array_agg(lower(dead)), '{}'), coalesce(array_agg(upper(dead)), '{}')
    INTO first_key_ids, end_key_ids
    FROM unnest(int8multirange(int8range(p_first, next_key_id)) - v_needed - (
        SELECT coalesce(range_agg(int8range(first_key_id, end_key_id)), '{}')
        FROM efface.unknown_keys WHERE end_key_id > p_first) + v_scrubbed) dead;
END $$;

-- Schedules the unknown keys that no generation has, once no restore can need them.
CREATE FUNCTION efface.expire_unknown_keys(p_retention_seconds double precision) RETURNS void
LANGUAGE sql AS $$
    WITH expired AS (
        DELETE FROM efface.unknown_keys
        WHERE end_key_id > 0 AND found_at < now() - make_interval(secs => p_retention_seconds)
        RETURNING *
    )
    INSERT INTO efface.key_destructions (key_ids)
    SELECT int8multirange(int8range(first_key_id, end_key_id)) - (
        SELECT coalesce(range_agg(efface._to_key_range(key_id)), '{}') FROM efface.generations
        WHERE key_id >= first_key_id AND key_id < end_key_id)
    FROM expired
$$;

-- Acks the unscrubbed requests up to `p_epoch`, with the number of record keys of each, and
-- records that the instance has also destroyed the unused ids below `p_swept_key_id`.
CREATE FUNCTION efface.ack_key_destruction(
    p_instance integer, p_after bigint, p_epoch bigint, p_swept_key_id bigint
) RETURNS void LANGUAGE sql AS $$
    INSERT INTO efface.acks (position, instance, at, removed, outcome)
    SELECT position, p_instance, clock_timestamp(), sum(key_count),
        CASE WHEN sum(key_count) > 0 THEN 'purged' ELSE 'skipped' END
    FROM (
        SELECT position, 0 FROM efface.requests
        WHERE scrub_epoch > p_after AND scrub_epoch <= p_epoch AND scrubbed_at IS NULL
        UNION ALL
        SELECT position, cardinality(generations) FROM efface.targets
        WHERE scrub_epoch > p_after AND scrub_epoch <= p_epoch AND kind <> 'reference'
        UNION ALL
        SELECT position, key_count FROM efface.key_destructions
        WHERE scrub_epoch > p_after AND scrub_epoch <= p_epoch
    ) counts (position, key_count)
    WHERE position IS NOT NULL GROUP BY position
    ON CONFLICT DO NOTHING;
    UPDATE efface.instances SET swept_key_id = p_swept_key_id, acked_at = now()
    WHERE id = p_instance;
$$;

-- The key ids of live records, in ascending pages, for an audit.
CREATE FUNCTION efface.list_live_key_ids(p_after bigint, p_limit integer) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY (
        SELECT key_id FROM efface.generations
        WHERE key_id > p_after AND (SELECT true FROM efface.records WHERE generation = id)
        ORDER BY key_id LIMIT p_limit)
$$;
