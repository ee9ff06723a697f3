-- A connected store's pending purges, and its acks.

-- For each request, what the store must purge, or why it is blocked. The references' contents are
-- fetched separately.
CREATE FUNCTION efface.get_pending_purges(p_instance integer, p_positions bigint[])
RETURNS SETOF json LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_store efface.connected_stores;
    v_has_holds boolean := EXISTS (SELECT FROM efface.holds WHERE digest IS NOT NULL);
    v_emitters integer[] := efface._get_emitters();
    v_preceding_members integer[];
BEGIN
    PERFORM efface._require_verified();
    SELECT * INTO STRICT v_store FROM efface.connected_stores WHERE instance = p_instance;
    v_preceding_members := ARRAY (
        SELECT instance FROM efface._get_connected_stores(v_store.tenant)
        WHERE group_name = v_store.group_name AND instance < p_instance);
    RETURN QUERY
    SELECT json_build_array(
        o.position, entry.id,
        -- A legacy digest needs no plain id of its own beside its canonical digest.
        ARRAY (
            SELECT subject FROM unnest(o.subjects) subject WHERE (
                SELECT canonical = ANY (o.subjects) FROM efface.legacy_subjects
                WHERE digest = subject
            ) IS NOT true),
        coalesce(refs.rows, '[]'),
        CASE
            WHEN v_store.scope IS NULL AND o.subjects IS NULL THEN 'tenant'
            WHEN v_has_holds AND (refs.held OR efface._is_held(o.subjects)) THEN 'held'
            -- The first test avoids a function call for a person whose ids are all fenced.
            WHEN cardinality(o.subjects) > (
                SELECT count(*) FROM efface.fences
                WHERE digest = ANY (o.subjects) AND reinstated IS NULL
            ) AND efface._is_reinstated(v_store.tenant, o.subjects) THEN 'reinstated'
            WHEN refs.is_lost THEN 'lost'
        END,
        CASE
            WHEN o.awaits_ids AND p_instance = (
                SELECT min(instance + 0) FROM efface.outbox
                WHERE position = o.position AND instance + 0 = ANY (v_emitters)) THEN 'resolution'
            WHEN o.awaits_ids THEN 'ids'
            -- A repeat cannot find the ids of rows that are gone, and so waits for their purge.
            WHEN v_emitters <> '{}' AND o.emitted_ids IS NULL AND EXISTS (
                SELECT FROM efface.outbox
                WHERE subjects && o.subjects AND instance + 0 = p_instance
                    AND position + 0 < o.position AND emitted_ids IS NOT NULL) THEN 'request'
            WHEN v_preceding_members <> '{}' AND EXISTS (
                SELECT FROM efface.outbox
                WHERE position = o.position AND instance + 0 = ANY (v_preceding_members))
            THEN 'group'
        END,
        coalesce(o.resolved_types, '{}'), coalesce(o.emitted_ids, '{}'), o.was_acked,
        entry.kind = 'forget_subject'
            AND (entry.is_reapplied OR coalesce(NOT o.subjects @> entry.digests, false)))
    FROM unnest(p_positions) requested_position, LATERAL (
        SELECT * FROM efface.outbox
        WHERE position = requested_position AND instance + 0 = p_instance OFFSET 0
    ) o, LATERAL (
        SELECT id, kind, digests, efface._is_reapplied(l) AS is_reapplied FROM efface.ledger l
        WHERE position = o.position OFFSET 0
    ) entry, LATERAL (
        SELECT json_agg(json_build_array(g.id, g.lineage_digests[1])) AS rows,
            bool_or((SELECT true FROM efface.lost_references WHERE generation = g.id)) AS is_lost,
            bool_or(CASE WHEN v_has_holds AND v_store.scope IS NOT NULL
                AND efface._is_held(g.lineage_digests)
                -- A reference without text is already purged, so a hold does not apply.
                THEN EXISTS (SELECT FROM efface.contents WHERE generation = g.id OFFSET 0)
                ELSE false END) AS held
        FROM efface.targets t, LATERAL (
            SELECT * FROM efface.generations WHERE id = ANY (t.generations) OFFSET 0) g
        WHERE t.position = o.position AND t.scrub_epoch IS NULL
            AND t.scope = coalesce(v_store.scope, 0)
    ) refs;
END $$;

-- The other stores that `p_instance` erases with its own, for the requests that it has pending.
CREATE FUNCTION efface.list_group_members(p_instance integer)
RETURNS TABLE (name text, instance integer) LANGUAGE sql STABLE AS $$
    SELECT (SELECT name FROM efface.instances WHERE id = member.instance), member.instance
    FROM efface.connected_stores own, efface._get_connected_stores(own.tenant) member
    WHERE own.instance = p_instance AND member.group_name = own.group_name
        AND member.instance > p_instance
$$;

-- Postpones requests that wait for another worker or request. It is not a failure.
CREATE FUNCTION efface.postpone_purges(p_instance integer, p_positions bigint[]) RETURNS void
LANGUAGE sql AS $$
    SELECT FROM efface.requests WHERE position = ANY (p_positions) ORDER BY position FOR UPDATE;
    UPDATE efface.outbox SET retry_at = CASE
        WHEN awaits_ids AND p_instance <> ALL (efface._get_emitters()) THEN 'infinity'
        ELSE now() + interval '1 s' END
    WHERE position = ANY (p_positions) AND instance + 0 = p_instance;
$$;

-- Deletes restored ids whose keys are destroyed, so that `_supply_identifier` replaces them.
CREATE FUNCTION efface.drop_unreadable_identifiers(p_generations bigint[]) RETURNS void
LANGUAGE sql AS $$
    SELECT efface._drop_references(ARRAY (
        SELECT id FROM efface.generations WHERE id = ANY (p_generations) AND scope + 0 = 0))
$$;

-- Records that the store is about to purge. Each of `p_groups` has `positions`, and their `tables`
-- if the store has reported its row counts.
CREATE FUNCTION efface.record_purge_attempt(p_instance integer, p_attempt uuid, p_groups json)
RETURNS void LANGUAGE sql AS $$
    INSERT INTO efface.purge_attempts
    SELECT p_instance, p_attempt, positions, tables
    FROM json_to_recordset(p_groups) g (positions bigint[], tables json)
$$;

CREATE FUNCTION efface.list_purge_attempts(p_instance integer) RETURNS SETOF json
LANGUAGE sql STABLE AS $$
    SELECT json_build_object('positions', positions, 'tables', tables)
    FROM efface.purge_attempts WHERE instance = p_instance
$$;

-- Acks the requests without an error and defers the others: by `p_delays` seconds if not null,
-- otherwise with backoff. `p_purged` are the subjects that were purged after `p_head` was the
-- ledger's head. `p_attempt` has ended, so only its row counts remain of interest.
CREATE FUNCTION efface.report_purge_results(
    p_instance integer, p_positions bigint[], p_removed integer[], p_errors text[],
    p_delays double precision[], p_purged uuid[], p_head bigint, p_methods text[], p_tables text[],
    p_attempt uuid
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_failure record;
    v_positions bigint[];
    v_removed integer[];
    v_unresolved bigint[];
BEGIN
    PERFORM FROM efface.requests WHERE position = ANY (p_positions) ORDER BY position FOR UPDATE;
    FOR v_failure IN
        SELECT * FROM unnest(p_positions, p_removed, p_errors, p_delays)
            a (request_position, removed, error, delay)
        WHERE error IS NOT NULL
    LOOP
        UPDATE efface.outbox SET error = v_failure.error, removed = removed + v_failure.removed,
            attempts = attempts + (v_failure.delay IS NULL)::integer,
            retry_at = now() + make_interval(
                secs => coalesce(v_failure.delay, least(30, 0.1 * 1.5 ^ least(attempts, 20))))
        WHERE position = v_failure.request_position AND instance + 0 = p_instance;
    END LOOP;
    SELECT array_agg(position), array_agg(removed), array_agg(method), array_agg(tables)
    INTO v_positions, v_removed, p_methods, p_tables
    FROM unnest(p_positions, p_removed, p_errors, p_methods, p_tables)
        a (position, removed, error, method, tables)
    WHERE error IS NULL;
    IF v_positions IS NOT NULL THEN
        PERFORM efface.ack_requests(p_instance, v_positions, v_removed, 0, p_methods, p_tables);
        PERFORM efface._record_acks(p_instance, v_positions);
    END IF;
    DELETE FROM efface.purge_attempts a WHERE instance = p_instance AND CASE
        WHEN attempt = p_attempt AND (tables IS NULL OR v_positions = p_positions) THEN true
        ELSE NOT EXISTS (
            SELECT FROM efface.outbox
            WHERE position = ANY (a.positions) AND instance + 0 = p_instance) END;
    v_unresolved := ARRAY (
        SELECT position FROM efface.outbox WHERE instance + 0 = p_instance AND awaits_ids
            AND position = ANY (ARRAY (
                SELECT unnest(p_positions) EXCEPT SELECT unnest(v_positions))));
    PERFORM efface._report_unresolved(p_instance, v_unresolved) WHERE v_unresolved <> '{}';
    PERFORM efface._remove_purged_subjects(p_instance, p_purged, p_head);
END $$;

-- Records a connected store's acks in the ledger, so that a replay does not repeat their purges. A
-- request without references in a store that is purged by reference is omitted.
CREATE FUNCTION efface._record_acks(
    p_instance integer, p_positions bigint[], p_actor text DEFAULT NULL
) RETURNS void LANGUAGE sql AS $$
    SELECT efface._record_entry(
        'ack', store.tenant, array_agg((SELECT id FROM efface.ledger WHERE position = a.position)),
        p_actor, json_build_object(
            'store', (SELECT name FROM efface.instances WHERE id = p_instance),
            'removed', array_agg(a.removed), 'confirmed', bool_or(a.outcome = 'confirmed')))
    FROM efface.connected_stores store, efface.acks a
    WHERE store.instance = p_instance AND a.position = ANY (p_positions)
        AND a.instance + 0 = p_instance
        AND (store.scope IS NULL OR EXISTS (
            SELECT FROM efface.targets
            WHERE position = a.position AND scrub_epoch IS NULL AND scope = store.scope OFFSET 0))
    GROUP BY store.tenant;
    SELECT set_config('synchronous_commit', 'on', true);
$$;

-- A store that is purged by subject may have been restored too, or may have new entries under the
-- same id. So its ack is not replayed and its purge is not repeated: the request loses its plain
-- ids, and stays open until the person is forgotten again.
CREATE FUNCTION efface._replay_acks(p_entry efface.ledger) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_detail json := p_entry.detail::json;
    v_outcome text := CASE WHEN (v_detail ->> 'confirmed')::boolean THEN 'confirmed' END;
    v_ack record;
BEGIN
    FOR v_ack IN
        SELECT o.position, o.instance, o.subjects,
            (v_detail -> 'removed' ->> index::integer - 1)::integer AS removed
        FROM unnest(p_entry.digests) WITH ORDINALITY request (id, index), LATERAL (
            SELECT * FROM efface.outbox
            WHERE position = (SELECT position FROM efface.ledger WHERE id = request.id)
                AND instance + 0 = (
                    SELECT id FROM efface.instances WHERE name = v_detail ->> 'store')
            OFFSET 0) o
    LOOP
        IF v_ack.subjects IS NULL OR v_outcome IS NOT NULL THEN
            PERFORM efface._insert_acks(
                v_ack.instance, ARRAY[v_ack.position], ARRAY[v_ack.removed], v_outcome);
        ELSE
            UPDATE efface.outbox SET was_acked = true, removed = v_ack.removed
            WHERE position = v_ack.position AND instance + 0 = v_ack.instance;
            PERFORM efface._drop_references(generations) FROM efface.targets
            WHERE position = v_ack.position AND scrub_epoch IS NULL AND scope = 0;
        END IF;
    END LOOP;
END $$;

-- A reinstated person's entries must remain, so an ack from before a restore is accepted.
CREATE FUNCTION efface._restore_acks(p_subjects uuid[]) RETURNS void LANGUAGE sql AS $$
    SELECT efface._insert_acks(instance, ARRAY[position], NULL, NULL) FROM efface.outbox
    WHERE subjects && p_subjects AND was_acked
$$;

-- Removes `p_subjects` from the outbox rows up to `p_max_position`, which no longer need their
-- plain ids. A newer request may then erase those ids.
CREATE FUNCTION efface._remove_purged_subjects(
    p_instance integer, p_subjects uuid[], p_max_position bigint
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_subject uuid;
    v_position bigint;
BEGIN
    IF EXISTS (SELECT FROM efface.outbox WHERE instance = p_instance AND position <= p_max_position)
    THEN
        FOR v_subject, v_position IN
            SELECT subject, position FROM unnest(p_subjects) subject, LATERAL (
                SELECT position FROM efface.outbox
                WHERE subjects @> ARRAY[subject] AND instance + 0 = p_instance
                    AND position + 0 <= p_max_position AND NOT awaits_ids OFFSET 0) pending
        LOOP
            UPDATE efface.outbox SET subjects = array_remove(subjects, v_subject)
            WHERE position = v_position AND instance + 0 = p_instance;
        END LOOP;
    END IF;
END $$;

-- Records an external confirmation that a connected store is purged. Returns the request's
-- position.
CREATE FUNCTION efface.confirm_purge(
    p_tenant uuid, p_store text, p_id uuid, p_removed integer, p_actor text
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_position bigint := (SELECT position FROM efface.ledger WHERE id = p_id AND tenant = p_tenant);
    v_instance integer := (
        SELECT instance FROM efface.connected_stores
        WHERE instance = (SELECT id FROM efface.instances WHERE name = p_store)
            AND tenant = p_tenant);
    v_subjects uuid[];
BEGIN
    PERFORM efface._require_verified();
    IF v_instance IS NULL THEN
        PERFORM efface._raise_invalid_input('store is not one of this tenant''s connected stores');
    END IF;
    PERFORM FROM efface.requests WHERE position = v_position FOR UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT coalesce(subjects, '{}') INTO v_subjects FROM efface.outbox
    WHERE position = v_position AND instance + 0 = v_instance;
    IF FOUND THEN
        PERFORM efface._insert_acks(v_instance, ARRAY[v_position], ARRAY[p_removed], 'confirmed');
        PERFORM efface._record_acks(v_instance, ARRAY[v_position], p_actor);
        PERFORM efface._remove_purged_subjects(v_instance, v_subjects, v_position);
    ELSIF NOT EXISTS (SELECT FROM efface.acks WHERE (position, instance) = (v_position, v_instance))
    THEN
        PERFORM efface._raise_invalid_input('That request was not put to this store');
    END IF;
    RETURN v_position;
END $$;

-- Whether the instance has acked an unscrubbed request in the epochs (`p_after`, `p_epoch`].
CREATE FUNCTION efface.has_acks_in_epochs(p_instance integer, p_after bigint, p_epoch bigint)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM efface.requests r
        WHERE scrub_epoch > p_after AND scrub_epoch <= p_epoch AND scrubbed_at IS NULL AND EXISTS (
            SELECT FROM efface.acks WHERE (position, instance) = (r.position, p_instance) OFFSET 0))
$$;
