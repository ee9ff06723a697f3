-- The backlog: index and purge tasks, which have lower priority than forget requests.

CREATE FUNCTION efface._get_slot(p_scope bigint) RETURNS smallint LANGUAGE sql IMMUTABLE AS $$
    SELECT (p_scope >> 55)::smallint
$$;

-- Whether instances with `p_role` store generations of `p_kind`.
CREATE FUNCTION efface._role_stores_kind(p_role text, p_kind efface.generation_kind) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT p_role = 'index' AND p_kind <> 'reference' OR p_role = 'replica' AND p_kind = 'replica'
$$;

CREATE FUNCTION efface._enqueue_tasks(p_task efface.task_kind, p_generations bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_instances integer[];
    v_roles text[];
BEGIN
    SELECT array_agg(id), array_agg(role) INTO v_instances, v_roles FROM efface.instances
    WHERE id > 0;
    INSERT INTO efface.backlog (instance, task, scope, generation)
    SELECT assignment.instance, p_task, g.scope, g.id
    FROM efface.generations g, LATERAL (
        SELECT h.instance FROM efface.slot_assignments h
        WHERE h.slot = efface._get_slot(g.scope) AND (p_task = 'purge' OR h.state <> 'leaving')
            AND efface._role_stores_kind(v_roles[array_position(v_instances, h.instance)], g.kind)
        OFFSET 0
    ) assignment
    WHERE g.id = ANY (p_generations)
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION efface._has_new_tasks(p_instance integer, p_task efface.task_kind) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT scope FROM efface.backlog
        WHERE instance = p_instance AND task = p_task AND attempts = 0
        ORDER BY scope LIMIT 1) IS NOT NULL;
END $$;

CREATE FUNCTION efface._has_due_retries(p_instance integer, p_task efface.task_kind) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT true FROM efface.backlog
        WHERE instance = p_instance AND task = p_task AND attempts > 0 AND retry_at <= now()
        ORDER BY attempts > 1, retry_at LIMIT 1) IS NOT NULL;
END $$;

CREATE FUNCTION efface._is_task_queued(
    p_instance integer, p_task efface.task_kind, p_scope bigint, p_generation bigint
) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM efface.backlog
        WHERE (instance, task, scope, generation) = (p_instance, p_task, p_scope, p_generation));
END $$;

CREATE FUNCTION efface._get_retry_time(p_attempts integer) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT now() + make_interval(secs => least(3, 0.05 * 2 ^ least(p_attempts, 10)))
$$;

-- The next unattempted tasks after `p_after_scope`, a cursor that the caller cycles through the
-- scopes.
CREATE FUNCTION efface.get_new_tasks(
    p_instance integer, p_task efface.task_kind, p_after_scope bigint, p_limit integer
) RETURNS TABLE (scope bigint, generation bigint) LANGUAGE sql AS $$
    SELECT scope, generation FROM efface.backlog
    WHERE instance = p_instance AND task = p_task AND scope > p_after_scope AND attempts = 0
    ORDER BY scope, generation LIMIT p_limit
$$;

-- Tasks that are due for a retry. A first failure may have been caused by another task in the same
-- batch, so those come first. Later failures (`failed_alone`) are the task's own.
CREATE FUNCTION efface.get_failed_tasks(
    p_instance integer, p_task efface.task_kind, p_limit integer
) RETURNS TABLE (scope bigint, generation bigint, failed_alone boolean) LANGUAGE sql AS $$
    SELECT scope, generation, attempts > 1 FROM efface.backlog
    WHERE instance = p_instance AND task = p_task AND attempts > 0 AND retry_at <= now()
    ORDER BY attempts > 1, retry_at, scope, generation LIMIT p_limit
$$;

-- Counts up to `p_limit`. Failed tasks are excluded, so that they do not delay other slots.
CREATE FUNCTION efface.count_new_index_tasks(p_instance integer, p_limit integer) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM (
        SELECT FROM efface.backlog WHERE instance = p_instance AND task = 'index' AND attempts = 0
        LIMIT p_limit) new_tasks
$$;

-- A purge also cancels the pending index task. An index task in `p_abandoned` keeps its row while a
-- purge is queued: the row tells the purge that the store never had the entry.
CREATE FUNCTION efface.finish_tasks(
    p_instance integer, p_task efface.task_kind, p_scopes bigint[], p_generations bigint[],
    p_abandoned bigint[], p_change_sequence bigint
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    DELETE FROM efface.backlog WHERE ctid = ANY (ARRAY (
        SELECT (
            SELECT ctid FROM efface.backlog b
            WHERE (b.instance, b.task, b.scope, b.generation)
                = (p_instance, finished_task, completed.scope, completed.generation))
        FROM unnest(p_scopes, p_generations) completed (scope, generation),
            unnest(CASE p_task WHEN 'index' THEN ARRAY[p_task] ELSE ARRAY['index', p_task] END)
                finished_task
        WHERE completed.generation <> ALL (p_abandoned)
            OR NOT efface._is_task_queued(
                p_instance, 'purge', completed.scope, completed.generation)));
    UPDATE efface.instances SET change_sequence = p_change_sequence, seen_at = now()
    WHERE id = p_instance;
END $$;

CREATE FUNCTION efface.defer_tasks(
    p_instance integer, p_task efface.task_kind, p_scopes bigint[], p_generations bigint[]
) RETURNS void LANGUAGE sql AS $$
    UPDATE efface.backlog SET attempts = attempts + 1, retry_at = efface._get_retry_time(attempts)
    WHERE ctid = ANY (ARRAY (
        SELECT (
            SELECT ctid FROM efface.backlog b
            WHERE (b.instance, b.task, b.scope, b.generation)
                = (p_instance, p_task, failed.scope, failed.generation))
        FROM unnest(p_scopes, p_generations) failed (scope, generation)))
$$;
