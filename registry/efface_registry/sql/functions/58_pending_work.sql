-- An instance's pending work.

-- The last element is whether instances with `p_role` store the target's kind of generation.
CREATE FUNCTION efface._format_target(p_target efface.targets, p_role text) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_build_array(p_target.position, p_target.scopes, p_target.generations,
        efface._role_stores_kind(p_role, p_target.kind))
$$;

-- Everything that a worker needs to choose its next step, in one round trip. Requests that have
-- failed come last. A request with many targets is only named, as `large_position`: the worker
-- reads them with `get_target_page`, between the other requests.
CREATE FUNCTION efface.get_pending_work(p_instance text, p_limit integer) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    c_max_targets CONSTANT integer := 50000;
    c_max_target_rows CONSTANT integer := 8;
    c_large_request_allowance CONSTANT integer := 16;
    v_instance efface.instances;
    v_large_position bigint;
    v_position bigint;
    v_positions bigint[] := '{}';
    v_target_count bigint := 0;
    v_attempts integer;
    v_record_count integer;
    v_is_large boolean;
    v_has_new_requests boolean := false;
BEGIN
    PERFORM efface._require_verified();
    SELECT * INTO v_instance FROM efface.instances WHERE name = p_instance AND retired_at IS NULL;
    IF NOT FOUND THEN
        RAISE 'The store instance % is retired or unknown', p_instance USING ERRCODE = 'EF003';
    END IF;
    IF v_instance.seen_at IS NULL OR v_instance.seen_at < now() - interval '1 second' THEN
        PERFORM set_config('synchronous_commit', 'off', true);
        UPDATE efface.instances SET seen_at = now() WHERE id = v_instance.id;
    END IF;
    FOR v_position, v_attempts, v_record_count, v_is_large IN
        SELECT position, attempts,
            (SELECT records FROM efface.requests WHERE position = o.position),
            v_instance.role <> 'connected' AND EXISTS (
                SELECT FROM efface.targets WHERE position = o.position AND scrub_epoch IS NULL
                OFFSET c_max_target_rows)
        FROM efface.outbox o WHERE instance = v_instance.id AND retry_at <= now()
        ORDER BY attempts, bulk, position + 0 LIMIT p_limit + c_large_request_allowance
    LOOP
        IF v_is_large THEN
            v_large_position := coalesce(v_large_position, v_position);
            CONTINUE;
        END IF;
        v_positions := v_positions || v_position;
        v_has_new_requests := v_has_new_requests OR v_attempts = 0;
        v_target_count := v_target_count + v_record_count;
        EXIT WHEN v_target_count > c_max_targets OR cardinality(v_positions) = p_limit;
    END LOOP;
    RETURN (
        SELECT json_build_object(
            'instance_id', v_instance.id, 'change_sequence', v_instance.change_sequence,
            'needs_rebuild', v_instance.rebuild, 'has_moving_slots', v_instance.moving,
            'dimension', config.dimension, 'swept_key_id', v_instance.swept_key_id,
            'scrub_epoch', config.scrub_epoch, 'rewritten_epoch', v_instance.rewritten_epoch,
            'scrubbed_epoch', CASE WHEN v_instance.scrubs THEN v_instance.scrubbed_epoch
                ELSE config.scrub_epoch END,
            'audit_number', CASE WHEN config.audit_number > v_instance.audit_number
                THEN config.audit_number END,
            'should_repair', config.repair_audit_number > v_instance.audit_number,
            'database_epoch', config.verified_epoch,
            'task_kinds', ARRAY (
                SELECT candidate_task
                FROM unnest('{purge,index}'::efface.task_kind[]) candidate_task
                WHERE NOT v_has_new_requests
                    AND efface._has_new_tasks(v_instance.id, candidate_task)),
            'retry_kinds', ARRAY (
                SELECT candidate_task
                FROM unnest('{purge,index}'::efface.task_kind[]) candidate_task
                WHERE NOT v_has_new_requests
                    AND efface._has_due_retries(v_instance.id, candidate_task)),
            'positions', v_positions, 'large_position', v_large_position,
            'targets', ARRAY (
                SELECT efface._format_target(t, v_instance.role) FROM efface.targets t
                WHERE position = ANY (v_positions) AND scrub_epoch IS NULL AND kind <> 'reference'
                    AND v_instance.role <> 'connected'))
        FROM efface.installation config WHERE singleton);
END $$;

-- The next rows of a request's targets after the cursor `p_after`. `cursor` is null at the end.
CREATE FUNCTION efface.get_target_page(p_instance integer, p_position bigint, p_after bigint)
RETURNS json LANGUAGE sql STABLE AS $$
    SELECT efface._require_verified();
    SELECT json_build_object('cursor', max(id), 'targets', coalesce(json_agg(target), '[]')) FROM (
        SELECT id, efface._format_target(
            t, (SELECT role FROM efface.instances WHERE id = p_instance)) AS target
        FROM efface.targets t
        WHERE position = p_position AND scrub_epoch IS NULL AND id > p_after AND kind <> 'reference'
        ORDER BY id LIMIT 4) page
$$;

CREATE FUNCTION efface.get_index_entries(p_generations bigint[], p_vectors boolean)
RETURNS SETOF efface.contents LANGUAGE sql STABLE AS $$
    SELECT * FROM efface.get_contents(ARRAY (
        SELECT generation FROM efface.records WHERE generation = ANY (p_generations)), p_vectors)
$$;
