-- Comparing a store's actual entries with the expected ones.

-- The scopes in which the instance should have contained one of the missing `p_generations`.
CREATE FUNCTION efface.find_inconsistent_scopes(
    p_instance integer, p_scopes bigint[], p_generations bigint[]
) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT DISTINCT scope FROM unnest(p_scopes, p_generations) missing (scope, generation)
    WHERE (SELECT true FROM efface.slot_assignments
           WHERE slot = efface._get_slot(scope) AND instance = p_instance)
        AND NOT efface._is_task_queued(p_instance, 'index', scope, generation)
        -- A completed backlog purge has already passed this check.
        AND (efface._is_task_queued(p_instance, 'purge', scope, generation) OR (
            SELECT via_backlog FROM efface.tombstones t WHERE t.generation = missing.generation
        ) IS NOT true)
$$;

-- The generations that the instance should contain, and those queued for indexing, in a range of
-- scopes within one slot.
CREATE FUNCTION efface.get_expected_generations(
    p_instance integer, p_min_scope bigint, p_max_scope bigint
) RETURNS TABLE (scope bigint, generations bigint[], queued bigint[]) LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_role text := (SELECT role FROM efface.instances WHERE id = p_instance);
BEGIN
    PERFORM efface._require_verified();
    PERFORM FROM efface.slot_assignments
    WHERE slot = efface._get_slot(p_min_scope) AND instance = p_instance AND state <> 'leaving';
    IF FOUND THEN
        RETURN QUERY
        SELECT r.scope, array_agg(r.generation), ARRAY (
            SELECT b.generation FROM efface.backlog b
            WHERE b.instance = p_instance AND b.task = 'index' AND b.scope = r.scope)
        FROM efface.records r
        WHERE r.scope BETWEEN p_min_scope AND p_max_scope
            AND efface._role_stores_kind(v_role, r.kind)
        GROUP BY r.scope;
    END IF;
END $$;

-- The orphans that may remain for now: they are held, or their purge is pending.
CREATE FUNCTION efface.filter_expected_orphans(
    p_instance integer, p_scope bigint, p_generations bigint[]
) RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT id FROM unnest(p_generations) id
    WHERE efface._is_task_queued(p_instance, 'purge', p_scope, id)
        OR (SELECT state = 'held' FROM efface.tombstones WHERE generation = id)
            AND (SELECT scope = p_scope FROM efface.generations g WHERE g.id = id.id)
            AND (SELECT state <> 'leaving' FROM efface.slot_assignments
                 WHERE slot = efface._get_slot(p_scope) AND instance = p_instance)
    UNION
    SELECT target.generation FROM efface.outbox o, LATERAL (
        SELECT scopes, generations FROM efface.targets
        WHERE position = o.position AND scrub_epoch IS NULL AND p_scope = ANY (scopes) OFFSET 0
    ) t, unnest(t.scopes, t.generations) target (scope, generation)
    WHERE o.instance = p_instance AND target.scope = p_scope
$$;

CREATE FUNCTION efface.reindex_generations(p_instance integer, p_generations bigint[]) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO efface.backlog (instance, task, scope, generation)
    SELECT p_instance, 'index', scope, generation FROM efface.records
    WHERE generation = ANY (p_generations)
    ON CONFLICT DO NOTHING
$$;

-- Adds `p_scopes` to the next scrub epoch, although they have no target generations.
CREATE FUNCTION efface.schedule_scope_scrub(p_scopes bigint[]) RETURNS void LANGUAGE sql AS $$
    INSERT INTO efface.targets (scopes, kind, generations)
    SELECT p_scopes, 'record', '{}' WHERE p_scopes <> '{}'
$$;

-- Each instance audits itself when the installation's `audit_number` exceeds its own.
CREATE FUNCTION efface.open_audit(p_repair boolean) RETURNS bigint LANGUAGE sql AS $$
    UPDATE efface.installation SET audit_number = audit_number + 1, audit_opened_at = now(),
        repair_audit_number = CASE WHEN p_repair THEN audit_number + 1 ELSE repair_audit_number END
    WHERE singleton RETURNING audit_number
$$;

CREATE FUNCTION efface.schedule_audit(p_seconds double precision) RETURNS void LANGUAGE sql AS $$
    SELECT efface.open_audit(false) FROM efface.installation
    WHERE singleton AND audit_opened_at < now() - make_interval(secs => p_seconds)
$$;
