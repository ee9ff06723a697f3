-- Slot migration. The new instance fills a slot from the primary and becomes its owner. The old one
-- is then leaving: it receives every purge until it has dropped its copy and scrubbed the bytes.
--
-- An assignment that changes the routing of writes is updated under the exclusive global lock, so
-- that no write in flight has seen the old state.

CREATE FUNCTION efface._get_slot_assignments(p_store text) RETURNS SETOF efface.slot_assignments
LANGUAGE sql STABLE AS $$
    SELECT h.* FROM efface.instances i JOIN efface.slot_assignments h ON h.instance = i.id
    WHERE i.store = p_store AND i.retired_at IS NULL
$$;

CREATE FUNCTION efface._assign_slot(p_slot smallint, p_instance integer, p_state text) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO efface.slot_assignments (slot, instance, state) VALUES (p_slot, p_instance, p_state)
    ON CONFLICT (slot, instance) DO UPDATE
    SET state = p_state, state_changed_at = clock_timestamp(), queued_generation = NULL,
        drop_epoch = NULL;
    UPDATE efface.instances SET moving = true WHERE id = p_instance AND NOT moving;
$$;

-- The fewest moves that give each non-retiring instance an equal number of slots.
CREATE FUNCTION efface._plan_slot_moves(p_store text)
RETURNS TABLE (slot smallint, instance integer) LANGUAGE sql STABLE AS $$
    WITH assigned AS (
        SELECT DISTINCT ON (slot) slot, instance FROM efface._get_slot_assignments(p_store)
        WHERE state <> 'leaving' ORDER BY slot, state = 'filling' DESC
    ), active AS (
        SELECT id, slot_count, 256 / count(*) OVER ()
            + (row_number() OVER (ORDER BY slot_count DESC, id) <= 256 % count(*) OVER ())::int
                AS quota
        FROM efface.instances i,
            LATERAL (SELECT count(*) AS slot_count FROM assigned WHERE instance = id) b
        WHERE i.store = p_store AND i.retired_at IS NULL AND i.retiring_reason IS NULL
    ), surplus AS (
        SELECT slot, row_number() OVER (ORDER BY slot) AS rank FROM (
            SELECT generate_series(0, 255)::smallint
            EXCEPT SELECT slot FROM active, LATERAL (
                SELECT slot FROM assigned WHERE instance = id ORDER BY slot LIMIT quota) retained
        ) unassigned (slot)
    ), vacancies AS (
        SELECT id, row_number() OVER (ORDER BY id) AS rank
        FROM active, generate_series(1, quota - slot_count)
    )
    SELECT slot, id FROM surplus JOIN vacancies USING (rank)
$$;

CREATE FUNCTION efface._rebalance_store(p_store text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    v_move record;
    v_move_count integer := 0;
BEGIN
    FOR v_move IN SELECT * FROM efface._plan_slot_moves(p_store) LOOP
        PERFORM efface._assign_slot(slot, instance, 'leaving')
        FROM efface._get_slot_assignments(p_store) WHERE slot = v_move.slot AND state = 'filling';
        PERFORM FROM efface.slot_assignments
        WHERE (slot, instance, state) = (v_move.slot, v_move.instance, 'owner');
        IF NOT FOUND THEN
            PERFORM efface._assign_slot(v_move.slot, v_move.instance, 'filling');
        END IF;
        v_move_count := v_move_count + 1;
    END LOOP;
    RETURN v_move_count;
END $$;

-- Rebalances `p_store`, or every store if it is null. Returns the number of slot moves started.
CREATE FUNCTION efface.rebalance_slots(p_store text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    RETURN (
        SELECT coalesce(sum(efface._rebalance_store(store)), 0) FROM (
            SELECT DISTINCT store FROM efface.instances
            WHERE retired_at IS NULL AND role IN ('index', 'replica')
                AND store = coalesce(p_store, store)) stores);
END $$;

CREATE FUNCTION efface._get_slot_scope_range(
    p_slot smallint, OUT min_scope bigint, OUT max_scope bigint
) LANGUAGE sql IMMUTABLE AS $$
    SELECT p_slot::bigint << 55, (p_slot::bigint << 55) | ((1::bigint << 55) - 1)
$$;

-- The slots to fill and to drop. A slot is dropped only after `p_grace_seconds`, when searches are
-- no longer routed to it.
CREATE FUNCTION efface.get_slot_moves(
    p_instance integer, p_grace_seconds double precision,
    OUT as_of timestamptz, OUT to_fill smallint[], OUT to_drop smallint[]
) LANGUAGE sql STABLE AS $$
    SELECT now(),
        ARRAY (SELECT slot FROM efface.slot_assignments
               WHERE instance = p_instance AND state = 'filling' AND queued_generation IS NULL),
        ARRAY (SELECT slot FROM efface.slot_assignments
               WHERE instance = p_instance AND state = 'leaving' AND drop_epoch IS NULL
                   AND state_changed_at < now() - make_interval(secs => p_grace_seconds))
$$;

-- `p_as_of` distinguishes the assignment from a later one in the same state.
CREATE FUNCTION efface.mark_slot_queued(p_instance integer, p_slot smallint, p_as_of timestamptz)
RETURNS void LANGUAGE sql AS $$
    UPDATE efface.slot_assignments
    SET queued_generation = (SELECT last_value FROM efface.generation_counter)
    WHERE (slot, instance, state) = (p_slot, p_instance, 'filling') AND state_changed_at < p_as_of
$$;

-- A repeatedly failing entry blocks the slot only if the current owner has indexed it.
CREATE FUNCTION efface._get_filled_slots(p_instance integer) RETURNS SETOF smallint
LANGUAGE sql STABLE AS $$
    SELECT slot FROM efface.slot_assignments h, efface._get_slot_scope_range(slot) scopes
    WHERE instance = p_instance AND state = 'filling' AND queued_generation IS NOT NULL
        AND NOT EXISTS (
            SELECT FROM efface.backlog b
            WHERE b.instance = p_instance AND b.task = 'index'
                AND b.scope BETWEEN scopes.min_scope AND scopes.max_scope
                AND b.generation <= h.queued_generation
                AND (b.attempts < 2 OR EXISTS (
                    SELECT FROM efface.slot_assignments o
                    WHERE o.slot = h.slot AND o.state = 'owner'
                        AND (SELECT store FROM efface.instances WHERE id = o.instance)
                            = (SELECT store FROM efface.instances WHERE id = p_instance)
                        AND NOT efface._is_task_queued(o.instance, 'index', b.scope, b.generation)))
            OFFSET 0)
$$;

-- Cancels indexing, and adds to the next scrub epoch every scope that may have left bytes without
-- being listed by the store: a purge's own epoch may open after this instance is retired.
CREATE FUNCTION efface.begin_leaving_slots(p_instance integer, p_slots smallint[]) RETURNS void
LANGUAGE sql AS $$
    WITH cancelled AS (
        DELETE FROM efface.backlog b USING efface.slot_assignments h,
            efface._get_slot_scope_range(h.slot) scopes
        WHERE h.instance = p_instance AND h.state = 'leaving' AND h.slot = ANY (p_slots)
            AND b.instance = p_instance AND b.task = 'index'
            AND b.scope BETWEEN scopes.min_scope AND scopes.max_scope
        RETURNING b.scope
    )
    SELECT efface.schedule_scope_scrub(ARRAY (
        SELECT scope FROM (
            SELECT scope FROM cancelled
            UNION SELECT unnest(scopes) FROM efface.targets
            WHERE scrub_epoch IS NULL AND position IS NOT NULL
            UNION SELECT scope FROM efface.tombstones JOIN efface.generations ON id = generation
                WHERE state = 'purging'
            -- A hold may have been placed between a purge and its scrub epoch.
            UNION SELECT scope FROM efface.generations
                WHERE lineage_digests && ARRAY (SELECT digest FROM efface.holds)
        ) dirty WHERE efface._get_slot(scope) = ANY (p_slots)))
$$;

CREATE FUNCTION efface.mark_slots_dropped(
    p_instance integer, p_slots smallint[], p_as_of timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_global(false);
    PERFORM efface.open_scrub_epoch(true);
    UPDATE efface.slot_assignments
    SET drop_epoch = (SELECT scrub_epoch FROM efface.installation WHERE singleton)
    WHERE instance = p_instance AND state = 'leaving' AND slot = ANY (p_slots)
        AND state_changed_at < p_as_of;
END $$;

-- Takes ownership of filled slots and unassigns scrubbed ones. Returns whether the instance is
-- draining and has no slots left.
CREATE FUNCTION efface.advance_slot_moves(p_instance integer) RETURNS boolean LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
DECLARE
    v_instance efface.instances;
    v_slot smallint;
BEGIN
    SELECT * INTO v_instance FROM efface.instances WHERE id = p_instance;
    IF EXISTS (SELECT FROM efface._get_filled_slots(v_instance.id)) THEN
        PERFORM efface._lock_global(true);
        FOR v_slot IN SELECT * FROM efface._get_filled_slots(v_instance.id) LOOP
            PERFORM efface._assign_slot(slot, instance, 'leaving')
            FROM efface._get_slot_assignments(v_instance.store)
            WHERE slot = v_slot AND state = 'owner';
            PERFORM efface._assign_slot(v_slot, v_instance.id, 'owner');
        END LOOP;
    END IF;
    PERFORM efface._lock_global(false);
    PERFORM efface._require_verified();
    DELETE FROM efface.slot_assignments
    WHERE instance = v_instance.id AND state = 'leaving'
        AND drop_epoch <= v_instance.scrubbed_epoch;
    UPDATE efface.instances SET moving = false WHERE id = v_instance.id AND retiring_reason IS NULL
        AND NOT EXISTS (SELECT FROM efface.slot_assignments
            WHERE instance = v_instance.id AND state <> 'owner');
    RETURN v_instance.retiring_reason IS NOT NULL
        AND NOT EXISTS (SELECT FROM efface.slot_assignments WHERE instance = v_instance.id);
EXCEPTION WHEN lock_not_available THEN
    RETURN false;  -- Waiting behind a long forget would block every other transaction.
END $$;

CREATE FUNCTION efface.is_slot_moving(p_instance integer, p_slot smallint) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM efface.slot_assignments
        WHERE slot = p_slot AND instance = p_instance AND state <> 'owner')
$$;

CREATE FUNCTION efface.get_slot_owners(p_store text) RETURNS TABLE (slot smallint, name text)
LANGUAGE sql STABLE AS $$
    SELECT slot, (SELECT name FROM efface.instances WHERE id = instance)
    FROM efface._get_slot_assignments(p_store) WHERE state = 'owner'
$$;
