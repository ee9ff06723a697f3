-- Dispatching requests to the connected stores that are purged by subject.

CREATE FUNCTION efface._has_subject_stores(p_tenant uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM efface._get_connected_stores(p_tenant) WHERE scope IS NULL);
END $$;

-- The subjects that `p_entry` forgets and that are under a hold.
CREATE FUNCTION efface._get_held_subjects(p_entry efface.ledger) RETURNS SETOF uuid
LANGUAGE sql STABLE AS $$
    SELECT digest FROM efface.holds
    WHERE p_entry.kind = 'forget_subject' AND digest = ANY (p_entry.digests)
    UNION
    SELECT digest FROM efface.holds h
    WHERE p_entry.kind = 'forget_tenant' AND digest IS NOT NULL
        AND (SELECT tenant FROM efface.ledger WHERE position = h.position) = p_entry.tenant
$$;

-- Whether the instance has acked the forget that currently fences `p_digest`.
CREATE FUNCTION efface._has_purged(p_instance integer, p_digest uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM efface.fences WHERE digest = p_digest AND reinstated IS NULL
            AND position > (SELECT joined_position FROM efface.instances WHERE id = p_instance)
    ) AND NOT EXISTS (
        SELECT FROM efface.outbox WHERE subjects @> ARRAY[p_digest] AND instance + 0 = p_instance);
END $$;

-- Whether releasing a hold will dispatch a purge of `p_digest`.
CREATE FUNCTION efface._is_purge_held(p_digest uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM efface.held_items WHERE subject = p_digest AND resumed_by IS NULL)
        OR EXISTS (
            SELECT FROM efface.generations g
            WHERE lineage_digests @> ARRAY[p_digest] AND scope = 0
                AND (SELECT state = 'held' FROM efface.tombstones WHERE generation = g.id));
END $$;

-- As `_dispatch_by_subject`. People without a fence or a hold, the usual case, take one statement.
CREATE FUNCTION efface._dispatch_to_subject_stores(p_entries efface.ledger[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_stores efface.connected_stores[] := ARRAY (
        SELECT c FROM efface._get_connected_stores((p_entries[1]).tenant) c WHERE scope IS NULL);
    v_others bigint[] := ARRAY (
        SELECT position FROM unnest(p_entries) e WHERE kind <> 'forget_subject'
            OR EXISTS (SELECT FROM efface.fences WHERE digest = ANY (e.digests) OFFSET 0)
            OR EXISTS (SELECT FROM efface.holds WHERE digest = ANY (e.digests) OFFSET 0));
BEGIN
    INSERT INTO efface.outbox (position, instance, subjects, error)
    SELECT e.position, store.instance, e.digests, store.notice
    FROM unnest(p_entries) e, unnest(v_stores) store WHERE e.position <> ALL (v_others);
    PERFORM efface._dispatch_by_subject(e) FROM unnest(p_entries) e WHERE position = ANY (v_others);
END $$;

-- Inserts a forget's outbox rows, before its fences are set. These stores have no keys or scopes,
-- so such forgets are not dispatched to them, and do not list them on the receipt.
CREATE FUNCTION efface._dispatch_by_subject(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_store efface.connected_stores;
    v_subjects uuid[];
    v_repeats uuid[] := '{}';
    v_is_resolvable boolean;
BEGIN
    IF p_entry.kind NOT IN ('forget_subject', 'forget_tenant') THEN
        RETURN;
    ELSIF p_entry.kind = 'forget_subject'
        AND efface._find_active_request(p_entry.digests) IS NOT NULL
    THEN
        -- A repeat without a plain id: it names a digest, or comes from the journal.
        v_repeats := coalesce(
            nullif(ARRAY[(p_entry.detail::json ->> 'repeats')::uuid], '{NULL}'), p_entry.digests);
    END IF;
    -- A held person is resolved too, to fence their emitted ids. The resolution defers the purge.
    v_is_resolvable := EXISTS (
        SELECT FROM efface._get_connected_stores(p_entry.tenant) WHERE emitted_types <> '{}'
    ) AND (SELECT every(efface._has_identifier(digest)) FROM unnest(p_entry.digests) digest);
    FOR v_store IN SELECT * FROM efface._get_connected_stores(p_entry.tenant) WHERE scope IS NULL
    LOOP
        v_subjects := ARRAY (
            SELECT digest FROM unnest(p_entry.digests) digest
            WHERE p_entry.kind = 'forget_subject'
                AND (v_is_resolvable OR NOT efface._is_held(ARRAY[digest]))
                AND (digest = ANY (v_repeats) OR NOT efface._has_purged(v_store.instance, digest)
                    OR efface._has_identifier(digest)));
        IF v_subjects <> '{}' OR p_entry.kind = 'forget_tenant' THEN
            INSERT INTO efface.outbox (position, instance, subjects, error)
            VALUES (p_entry.position, v_store.instance, nullif(v_subjects, '{}'), v_store.notice);
        END IF;
    END LOOP;
    -- A release dispatches the subjects whose plain ids it releases, and these. It must not
    -- dispatch a subject who is already purged and whose plain id is erased.
    INSERT INTO efface.held_items (position, subject)
    SELECT p_entry.position, digest FROM efface._get_held_subjects(p_entry) digest
    WHERE NOT efface._has_identifier(digest) AND (
        digest = ANY (v_repeats) OR efface._is_purge_held(digest) OR EXISTS (
            SELECT FROM efface._get_connected_stores(p_entry.tenant) c
            WHERE c.scope IS NULL AND NOT efface._has_purged(c.instance, digest)));
END $$;

-- Whether any of `p_subjects` has no active fence.
CREATE FUNCTION efface._is_reinstated(p_tenant uuid, p_subjects uuid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(p_subjects) subject WHERE NOT EXISTS (
            SELECT FROM efface.fences
            WHERE digest = ANY (ARRAY[subject, p_tenant]) AND reinstated IS NULL OFFSET 0));
END $$;

-- A store that is purged by subject cannot distinguish a reinstated person's old entries from new
-- ones. So a release does not purge it, and records the outcome `retained`.
CREATE FUNCTION efface._dispatch_after_release(p_entry efface.ledger, p_subjects uuid[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_subjects uuid[] := ARRAY (
        SELECT DISTINCT unnest(efface._get_identified_subjects(p_entry.position) || p_subjects));
BEGIN
    IF v_subjects = '{}' THEN
        RETURN;
    ELSIF efface._is_reinstated(p_entry.tenant, v_subjects) THEN
        INSERT INTO efface.acks (position, instance, at, removed, outcome)
        SELECT p_entry.position, instance, p_entry.at, 0, 'retained'
        FROM efface._get_connected_stores(p_entry.tenant) WHERE scope IS NULL;
    ELSE
        INSERT INTO efface.outbox (position, instance, subjects, error)
        SELECT p_entry.position, instance, v_subjects, notice
        FROM efface._get_connected_stores(p_entry.tenant) WHERE scope IS NULL;
    END IF;
END $$;

-- Likewise retains the entries of earlier requests that waited for this release, and the references
-- in `p_generations` that have been tracked for the person again.
CREATE FUNCTION efface._retain_reinstated_entries(p_entry efface.ledger, p_generations bigint[])
RETURNS void LANGUAGE sql AS $$
    SELECT efface._insert_acks(instance, ARRAY[position], NULL, 'retained')
    FROM efface.outbox
    WHERE subjects && p_entry.digests AND NOT efface._is_held(subjects)
        AND efface._is_reinstated(p_entry.tenant, subjects);
    SELECT efface._drop_references(ARRAY (
        SELECT id FROM efface.generations held
        WHERE id = ANY (p_generations) AND kind = 'reference' AND (
            SELECT lineage_digests && p_entry.digests FROM efface.generations
            WHERE id = (SELECT generation FROM efface.records WHERE key = held.key))));
$$;

-- A newly connected store may contain the subjects of open or held requests, so it receives those
-- too.
CREATE FUNCTION efface._backfill_outbox(p_instance integer, p_tenant uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_entry efface.ledger;
    v_subjects uuid[];
BEGIN
    FOR v_entry IN SELECT * FROM efface.ledger WHERE tenant = p_tenant AND position = ANY (ARRAY (
        SELECT position FROM efface.requests WHERE erased_at IS NULL ORDER BY position FOR UPDATE))
    LOOP
        v_subjects := ARRAY (
            SELECT digest FROM unnest(v_entry.digests) digest
            WHERE v_entry.kind IN ('forget_subject', 'release')
                AND NOT efface._is_held(ARRAY[digest])
                AND EXISTS (SELECT FROM efface.fences f WHERE f.digest = digest.digest));
        IF v_subjects <> '{}' OR v_entry.kind = 'forget_tenant' THEN
            INSERT INTO efface.outbox (position, instance, subjects)
            VALUES (v_entry.position, p_instance, nullif(v_subjects, '{}'));
        END IF;
    END LOOP;
    FOR v_entry IN SELECT * FROM efface.ledger WHERE tenant = p_tenant AND position = ANY (ARRAY (
        SELECT DISTINCT position FROM efface.held_items WHERE resumed_by IS NULL))
    LOOP
        INSERT INTO efface.held_items (position, subject)
        SELECT v_entry.position, digest FROM efface._get_held_subjects(v_entry) digest;
    END LOOP;
END $$;
