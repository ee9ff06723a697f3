-- Emitted ids: a person's other ids, which a connected store finds in its rows.
--
-- In a tenant with an emitting store, a request's outbox rows start with `awaits_ids`, and nothing
-- is removed until one worker has resolved the person: any of those ids may be under a hold.
-- Emitted ids belong to one request. They are not aliases, since an application may reuse them.

CREATE FUNCTION efface._get_emitters() RETURNS integer[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY (
        SELECT instance FROM efface.connected_stores
        WHERE instance > 0 AND emitted_types <> '{}'
            AND (SELECT retired_at IS NULL FROM efface.instances WHERE id = instance));
END $$;

-- Suspends the subject rows of those of `p_positions` that an emitting store has yet to purge, and
-- returns those positions.
CREATE FUNCTION efface._await_ids(p_positions bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_emitters integer[] := efface._get_emitters();
    v_positions bigint[];
BEGIN
    IF v_emitters = '{}' THEN
        RETURN '{}';
    END IF;
    v_positions := ARRAY (
        SELECT DISTINCT position FROM efface.outbox
        WHERE position = ANY (p_positions) AND instance + 0 = ANY (v_emitters)
            AND cardinality(subjects) > 0);
    UPDATE efface.outbox SET awaits_ids = true,
        retry_at = efface._get_first_attempt_time(instance <> ALL (v_emitters))
    WHERE position = ANY (v_positions) AND cardinality(subjects) >= 0;
    RETURN v_positions;
END $$;

CREATE FUNCTION efface._get_first_attempt_time(p_is_suspended boolean) RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_is_suspended THEN timestamptz 'infinity' ELSE timestamptz '-infinity' END
$$;

-- Moves the held generations that still have contents from a request's targets to its held items.
CREATE FUNCTION efface._withhold_targets(p_position bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_held bigint[] := ARRAY (
        SELECT id FROM efface.generations g
        WHERE id = ANY (ARRAY (
                SELECT unnest(generations) FROM efface.targets
                WHERE position = p_position AND scrub_epoch IS NULL))
            AND efface._is_held(lineage_digests)
            AND (SELECT true FROM efface.contents WHERE generation = g.id));
BEGIN
    IF v_held = '{}' THEN
        RETURN;
    END IF;
    INSERT INTO efface.tombstones (generation, retired_at, cause, state)
    SELECT unnest(v_held), now(), 'forgotten', 'held'
    ON CONFLICT (generation) DO UPDATE SET cause = 'forgotten', state = 'held';
    UPDATE efface.targets t SET (scopes, generations) = (
        SELECT array_agg(scope) FILTER (WHERE t.kind <> 'reference'), coalesce(array_agg(id), '{}')
        FROM unnest(t.scopes, t.generations) target (scope, id) WHERE id <> ALL (v_held))
    WHERE position = p_position AND scrub_epoch IS NULL;
    DELETE FROM efface.targets
    WHERE position = p_position AND scrub_epoch IS NULL AND generations = '{}';
    INSERT INTO efface.held_items (position, generation) SELECT p_position, unnest(v_held);
    PERFORM efface._count_held_items(ARRAY[p_position]);
END $$;

-- Starts the removal of the requests' records and references, except those under a hold.
CREATE FUNCTION efface._dispatch_targets(p_positions bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM efface.holds WHERE digest IS NOT NULL) THEN
        PERFORM efface._withhold_targets(position) FROM unnest(p_positions) position;
    END IF;
    PERFORM efface._delete_target_contents(p_positions);
    UPDATE efface.outbox SET awaits_ids = false, retry_at = '-infinity', error = NULL
    WHERE position = ANY (p_positions) AND awaits_ids AND subjects IS NULL;
END $$;

-- Resumes every store, with only the ids that the requests already have.
CREATE FUNCTION efface._resume_purges(p_positions bigint[], p_resolved_types text[]) RETURNS void
LANGUAGE sql AS $$
    UPDATE efface.outbox o
    SET awaits_ids = false, retry_at = '-infinity', resolved_types = p_resolved_types,
        error = (SELECT notice FROM efface.connected_stores WHERE instance = o.instance)
    WHERE position = ANY (p_positions) AND awaits_ids
$$;

-- After an emitting store was confirmed, retired or reconfigured: the next one resolves the
-- requests, or else they continue without emitted ids.
CREATE FUNCTION efface._reassign_resolution(p_positions bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_abandoned bigint[] := ARRAY (
        SELECT unnest(p_positions) EXCEPT SELECT unnest(efface._await_ids(p_positions)));
BEGIN
    PERFORM efface._dispatch_targets(v_abandoned);
    PERFORM efface._resume_purges(v_abandoned, NULL);
END $$;

-- `p_instance` failed to resolve the requests. If the tenant has no hold, no id can protect the
-- person, so the stores that need no emitted id proceed.
CREATE FUNCTION efface._report_unresolved(p_instance integer, p_positions bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_tenant uuid := (SELECT tenant FROM efface.connected_stores WHERE instance = p_instance);
    v_types text[] := '*'::text || ARRAY (
        SELECT unnest(emitted_types) FROM efface._get_connected_stores(v_tenant));
BEGIN
    IF NOT EXISTS (
        SELECT FROM efface.holds h WHERE digest IS NOT NULL
            AND (SELECT tenant FROM efface.ledger WHERE position = h.position) = v_tenant)
    THEN
        PERFORM efface._dispatch_targets(p_positions);
        UPDATE efface.outbox SET awaits_ids = false, retry_at = '-infinity', error = NULL
        WHERE position = ANY (p_positions) AND awaits_ids AND instance + 0 = ANY (ARRAY (
            SELECT instance FROM efface._get_connected_stores(v_tenant)
            WHERE NOT (matched_types || emitted_types) && v_types));
    END IF;
    UPDATE efface.outbox SET error = format(
        'it waits for the store %s to find the person''s other ids',
        (SELECT name FROM efface.instances WHERE id = p_instance))
    WHERE position = ANY (p_positions) AND awaits_ids AND instance + 0 <> p_instance
        AND error IS NULL;
END $$;

-- Adds the generations of the emitted ids in `p_entries` to the targets of their requests.
CREATE FUNCTION efface._add_emitted_targets(p_entries efface.ledger[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_positions bigint[] := ARRAY (SELECT position FROM unnest(p_entries));
    v_remaining record;
    v_started bigint[];
BEGIN
    FOR v_remaining IN SELECT * FROM efface._open_requests(p_entries) LOOP
        PERFORM efface._add_retired_targets(v_remaining.request, ARRAY (
            SELECT unnest(v_remaining.generations)
            EXCEPT SELECT unnest(generations) FROM efface.targets
                WHERE position = v_remaining.request AND scrub_epoch IS NULL
            EXCEPT SELECT generation FROM efface.held_items WHERE position = v_remaining.request
        ), true);
    END LOOP;
    -- A store that started before the resolution must purge the new targets too.
    v_started := ARRAY (
        SELECT position FROM unnest(v_positions) request (position)
        WHERE NOT EXISTS (
                SELECT FROM efface.outbox
                WHERE position = request.position AND awaits_ids AND subjects IS NULL OFFSET 0)
            AND EXISTS (
                SELECT FROM efface.targets
                WHERE position = request.position AND scrub_epoch IS NULL
                    AND scope IS DISTINCT FROM 0 OFFSET 0));
    UPDATE efface.outbox SET has_new_targets = true
    WHERE position = ANY (v_started) AND subjects IS NULL;
    WITH reopened AS (
        DELETE FROM efface.acks a WHERE position = ANY (v_started) AND (
            SELECT retired_at IS NULL AND (role IN ('index', 'replica') OR (
                SELECT scope IS NOT NULL FROM efface.connected_stores WHERE instance = i.id))
            FROM efface.instances i WHERE id = a.instance)
        RETURNING position, instance, removed
    )
    INSERT INTO efface.outbox (position, instance, removed) SELECT * FROM reopened;
END $$;

-- Defers the purge of a person who proved to be under a hold, until its release.
CREATE FUNCTION efface._withhold_subjects(p_positions bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_held bigint[];
BEGIN
    WITH deferred AS (
        DELETE FROM efface.outbox
        WHERE position = ANY (p_positions) AND efface._is_held(subjects)
        RETURNING position, subjects, emitted_ids
    ), unnamed AS (
        INSERT INTO efface.held_items (position, subject)
        SELECT DISTINCT position, subject FROM deferred, unnest(subjects) subject
        WHERE (emitted_ids ? subject::text) IS NOT true AND NOT efface._is_purge_held(subject)
    )
    SELECT array_agg(DISTINCT position) INTO v_held FROM deferred;
    PERFORM efface._count_held_items(p_positions);
    PERFORM efface._mark_erased_requests(v_held);
END $$;

-- `detail` has the resolved `positions`, and `ids`: the position, digest and type of each new id.
-- The type is null for an emitted id's alias, and for a given id under another type. The rows of
-- subject stores remain suspended, so after a restore the person is resolved again.
CREATE FUNCTION efface._apply_resolution(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_detail json := p_entry.detail::json;
    v_positions bigint[] := ARRAY (SELECT json_array_elements_text(v_detail -> 'positions'));
    v_entries efface.ledger[];
BEGIN
    WITH emitted AS MATERIALIZED (
        SELECT position, array_agg(digest) AS digests,
            jsonb_object_agg(digest, type) FILTER (WHERE type IS NOT NULL) AS types,
            (SELECT coalesce(CASE WHEN kind = 'release' THEN (
                    SELECT subjects[1] FROM efface.outbox o
                    WHERE o.position = l.position AND cardinality(subjects) > 0 LIMIT 1) END,
                digests[1])
             FROM efface.ledger l WHERE l.position = ids.position) AS source
        FROM json_to_recordset(v_detail -> 'ids') ids (position bigint, digest uuid, type text)
        GROUP BY position
    ), fenced AS (
        INSERT INTO efface.fences AS f (digest, tenant, position, source)
        SELECT DISTINCT ON (digest) digest, p_entry.tenant, position, source
        FROM emitted, unnest(digests) digest ORDER BY digest, position DESC
        ON CONFLICT (digest) DO UPDATE
        SET position = excluded.position, reinstated = NULL, source = excluded.source
        WHERE f.reinstated IS NOT NULL OR f.source IS NOT NULL
    ), extended AS (
        UPDATE efface.outbox o
        SET subjects = subjects || digests,
            emitted_ids = coalesce(emitted_ids, '{}') || coalesce(types, '{}')
        FROM (
            SELECT pending.ctid, digests, types FROM emitted, LATERAL (
                SELECT ctid FROM efface.outbox
                WHERE position = emitted.position AND cardinality(subjects) >= 0 OFFSET 0) pending
        ) matched WHERE o.ctid = matched.ctid
    )
    SELECT array_agg((position, NULL, p_entry.at, 'forget_subject', p_entry.tenant, digests,
        NULL, NULL, NULL, NULL, NULL)::efface.ledger)
    INTO v_entries FROM emitted;
    IF v_entries IS NOT NULL THEN
        PERFORM efface._add_emitted_targets(v_entries);
    END IF;
    PERFORM efface._dispatch_targets(v_positions);
    IF EXISTS (SELECT FROM efface.holds WHERE digest IS NOT NULL) THEN
        PERFORM efface._withhold_subjects(v_positions);
    END IF;
END $$;

-- Records what the emitting stores found, and resumes the other stores. Each of `p_requests` has a
-- `position`, the `types` that were asked for, the `related` digests of the person, and the
-- `emitted` ids. Returns the position of the ledger entry, or null if no request awaited its ids.
CREATE FUNCTION efface.record_resolutions(p_instance integer, p_requests json) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_tenant uuid := (SELECT tenant FROM efface.connected_stores WHERE instance = p_instance);
    v_positions bigint[];
    v_ids json;
    v_incomplete bigint[];
    v_digests uuid[];
    v_encrypted_ids text[];
    v_position bigint;
BEGIN
    PERFORM efface._lock_tenant(v_tenant, true);
    PERFORM FROM efface.requests WHERE position = ANY (ARRAY (
        SELECT position FROM json_to_recordset(p_requests) r (position bigint)))
    ORDER BY position FOR UPDATE;
    IF EXISTS (SELECT FROM efface.holds WHERE digest IS NOT NULL) THEN
        PERFORM efface._extend_holds(v_tenant, related, NULL)
        FROM json_to_recordset(p_requests) r (related uuid[]);
    END IF;
    WITH awaiting AS MATERIALIZED (
        SELECT r.*, o.subjects
        FROM json_to_recordset(p_requests) r (position bigint, emitted json), LATERAL (
            SELECT subjects FROM efface.outbox
            WHERE position = r.position AND instance + 0 = p_instance AND awaits_ids OFFSET 0) o
        -- The first test avoids a function call for a person whose ids are all fenced.
        WHERE CASE WHEN cardinality(o.subjects) > (
            SELECT count(*) FROM efface.fences
            WHERE digest = ANY (o.subjects) AND reinstated IS NULL
        ) THEN NOT efface._is_reinstated(v_tenant, o.subjects) ELSE true END
    ), emitted AS MATERIALIZED (
        SELECT position, subjects, id.* FROM awaiting,
            json_to_recordset(emitted) id (digest uuid, type text, encrypted_id text)
    ), new_ids AS (
        SELECT position, digest, max(type) AS type FROM (
            SELECT position, digest, CASE WHEN digest <> ALL (subjects) THEN type END FROM emitted
            UNION ALL
            SELECT position, alias, NULL FROM emitted, LATERAL (
                SELECT unnest(efface._get_aliases(digest)) AS alias FROM efface.aliases
                WHERE digest = emitted.digest) linked
            WHERE alias <> emitted.digest AND alias <> ALL (subjects)
                AND (SELECT reinstated IS NULL FROM efface.fences WHERE digest = alias) IS NOT true
        ) ids (position, digest, type) GROUP BY position, digest
    )
    SELECT ARRAY (SELECT position FROM awaiting), coalesce(json_agg(new_ids), '[]'),
        coalesce(array_agg(position) FILTER (WHERE type IS NULL), '{}'),
        ARRAY (SELECT digest FROM emitted), ARRAY (SELECT encrypted_id FROM emitted)
    INTO v_positions, v_ids, v_incomplete, v_digests, v_encrypted_ids FROM new_ids;
    IF v_positions = '{}' THEN
        RETURN NULL;
    ELSIF v_digests <> '{}' THEN
        PERFORM efface._store_identifiers(v_tenant, v_digests, v_encrypted_ids);
    END IF;
    v_position := efface._append_and_apply_entry(
        'resolve', v_tenant, '{}', NULL, NULL, NULL,
        json_build_object('positions', v_positions, 'ids', v_ids));
    -- A request that gained an alias is resolved again, from that id too.
    PERFORM efface._resume_purges(array_agg(position), types)
    FROM json_to_recordset(p_requests) r (position bigint, types text[])
    WHERE position = ANY (v_positions) AND position <> ALL (v_incomplete) GROUP BY types;
    RETURN v_position;
END $$;
