-- Legal holds.

CREATE FUNCTION efface._apply_hold(
    p_digests uuid[], p_reason text, p_position bigint, p_source uuid DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO efface.holds SELECT unnest(p_digests), p_reason, p_position, p_source
    ON CONFLICT DO NOTHING;
    -- An expired or overwritten generation keeps its contents until it joins a scrub epoch.
    UPDATE efface.tombstones SET state = 'held'
    WHERE state = 'purging' AND generation = ANY (ARRAY (
        SELECT id FROM efface.generations WHERE lineage_digests && p_digests));
END $$;

CREATE FUNCTION efface._apply_hold_extension(p_digests uuid[]) RETURNS void LANGUAGE sql AS $$
    SELECT efface._apply_hold(p_digests, reason, position, source) FROM (
        SELECT DISTINCT ON (reason) reason, position, coalesce(source, digest) AS source
        FROM efface.holds WHERE digest = ANY (p_digests) ORDER BY reason, position, digest) earliest
$$;

-- `p_digests` are one person's ids. Extends each hold on any of them to all, until its release.
CREATE FUNCTION efface._extend_holds(p_tenant uuid, p_digests uuid[], p_actor text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_digests uuid[];
BEGIN
    IF efface._is_held(p_digests) THEN
        v_digests := efface._merge_aliases(p_digests);
        PERFORM efface._append_and_apply_entry(
            'extend_hold', p_tenant, v_digests, NULL, NULL, p_actor)
        WHERE EXISTS (
            SELECT FROM efface.holds WHERE digest = ANY (v_digests)
            GROUP BY reason HAVING count(*) < cardinality(v_digests));
    END IF;
END $$;

-- As `_extend_holds`. Returns the number of the person's held generations.
CREATE FUNCTION efface.extend_holds(p_tenant uuid, p_digests uuid[], p_actor text) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    PERFORM efface._extend_holds(p_tenant, p_digests, p_actor);
    RETURN efface._count_held_records(efface._merge_aliases(p_digests));
END $$;

-- It includes expired and overwritten generations.
CREATE FUNCTION efface._count_held_records(p_digests uuid[]) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM efface.generations
    WHERE lineage_digests && p_digests AND kind <> 'reference' AND (
        EXISTS (SELECT FROM efface.records WHERE generation = id OFFSET 0)
        OR (SELECT state = 'held' FROM efface.tombstones WHERE generation = id))
$$;

-- What was forgotten under the hold becomes a request at the release's position. The entry's
-- `opens_request` detail records this, since a restored database may lack those records.
CREATE FUNCTION efface._apply_release(p_entry efface.ledger) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_forgotten bigint[];
    v_backlog_purges bigint[];
    v_subjects uuid[];
BEGIN
    DELETE FROM efface.holds WHERE digest = ANY (p_entry.digests) AND reason = p_entry.reason;
    WITH released AS (
        UPDATE efface.tombstones
        SET via_backlog = via_backlog OR cause <> 'forgotten', state = CASE cause
            WHEN 'forgotten' THEN 'scrubbing' ELSE 'purging' END::efface.tombstone_state
        WHERE state = 'held' AND generation = ANY (ARRAY (
            SELECT id FROM efface.generations
            WHERE lineage_digests && p_entry.digests AND NOT efface._is_held(lineage_digests)))
        RETURNING generation, cause
    )
    SELECT array_agg(generation) FILTER (WHERE cause = 'forgotten'),
        array_agg(generation) FILTER (WHERE cause <> 'forgotten')
    INTO v_forgotten, v_backlog_purges FROM released;
    PERFORM efface._enqueue_tasks('purge', v_backlog_purges);
    PERFORM efface._retain_reinstated_entries(p_entry, v_forgotten);
    WITH resumed AS (
        UPDATE efface.held_items SET resumed_by = p_entry.position
        WHERE subject = ANY (p_entry.digests) AND resumed_by IS NULL
            AND NOT efface._is_held(ARRAY[subject])
        RETURNING subject
    )
    SELECT array_agg(subject) INTO v_subjects FROM resumed;
    IF v_forgotten IS NOT NULL OR v_subjects IS NOT NULL
        OR (p_entry.detail::json ->> 'opens_request')::boolean
    THEN
        UPDATE efface.held_items SET resumed_by = p_entry.position
        WHERE generation = ANY (v_forgotten) AND resumed_by IS NULL;
        PERFORM efface._add_targets(p_entry.position, v_forgotten);
        PERFORM efface._dispatch_after_release(p_entry, v_subjects);
        INSERT INTO efface.requests (position, records, held, reason)
        SELECT p_entry.position, count(*), 0, CASE WHEN count(*) > 0 THEN 'live' ELSE 'absent' END
        FROM efface.generations WHERE id = ANY (v_forgotten) AND kind <> 'reference';
    END IF;
END $$;

CREATE FUNCTION efface.hold(
    p_tenant uuid, p_subject uuid, p_reason text, p_actor text,
    OUT "position" bigint, OUT reason text, OUT at timestamptz, OUT actor text, OUT records bigint
) LANGUAGE plpgsql AS $$
DECLARE
    v_aliases uuid[];
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    v_aliases := efface._get_aliases(p_subject);
    "position" :=
        efface._append_and_apply_entry('hold', p_tenant, v_aliases, NULL, p_reason, p_actor);
    SELECT l.reason, l.at, l.actor INTO reason, at, actor FROM efface.ledger l
    WHERE l.position = hold.position;
    records := efface._count_held_records(v_aliases);
END $$;

-- Ends the hold that has the reason `p_reason`, and no other, on every id that it was extended to.
CREATE FUNCTION efface.release(p_tenant uuid, p_subject uuid, p_reason text, p_actor text)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_aliases uuid[];
    v_reasons text[];
    v_opens_request boolean;
    v_position bigint;
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    v_reasons := ARRAY (SELECT reason FROM efface.holds WHERE digest = p_subject ORDER BY reason);
    IF v_reasons = '{}' THEN
        PERFORM efface._raise_invalid_input('There is no hold on this subject');
    ELSIF p_reason <> ALL (v_reasons) THEN
        PERFORM efface._raise_invalid_input(
            'This subject has no hold with that reason, so nothing was '
            || 'released. Its holds are: ' || array_to_string(v_reasons, ', '));
    END IF;
    v_aliases := efface._merge_aliases(p_subject || ARRAY (
        SELECT source FROM efface.holds
        WHERE digest = ANY (efface._get_aliases(p_subject)) AND reason = p_reason
            AND source IS NOT NULL));
    v_aliases := efface._merge_aliases(v_aliases || ARRAY (
        SELECT digest FROM efface.holds WHERE source = ANY (v_aliases) AND reason = p_reason));
    DELETE FROM efface.holds WHERE digest = ANY (v_aliases) AND reason = p_reason;
    v_opens_request := EXISTS (
        SELECT FROM efface.generations
        WHERE lineage_digests && v_aliases AND NOT efface._is_held(lineage_digests) AND (
            SELECT state = 'held' AND cause = 'forgotten' FROM efface.tombstones
            WHERE generation = id)
    ) OR EXISTS (
        SELECT FROM efface.held_items
        WHERE subject = ANY (v_aliases) AND resumed_by IS NULL
            AND NOT efface._is_held(ARRAY[subject]));
    v_position := efface._append_and_apply_entry(
        'release', p_tenant, v_aliases, NULL, p_reason, p_actor,
        json_build_object('opens_request', v_opens_request));
    PERFORM efface._dispatch_requests(ARRAY[v_position]);
    RETURN v_position;
END $$;

CREATE FUNCTION efface.find_holds(p_tenant uuid, p_before bigint, p_limit integer)
RETURNS TABLE ("position" bigint, reason text, at timestamptz, actor text) LANGUAGE sql STABLE AS $$
    SELECT l.position, l.reason, l.at, l.actor
    FROM (SELECT DISTINCT position FROM efface.holds WHERE position < p_before) h,
        LATERAL (SELECT * FROM efface.ledger WHERE position = h.position OFFSET 0) l
    WHERE l.tenant = p_tenant ORDER BY l.position DESC LIMIT p_limit
$$;

-- The members of `p_subjects` that are under a hold.
CREATE FUNCTION efface.find_held_subjects(p_subjects uuid[]) RETURNS SETOF text
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT replace(digest::text, '-', '') FROM efface.holds WHERE digest = ANY (p_subjects)
$$;
