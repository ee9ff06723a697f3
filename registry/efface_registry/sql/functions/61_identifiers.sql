-- The subject ids that connected stores need for a purge.
--
-- Each is a generation of kind 'reference' with scope 0, whose first lineage digest is the
-- subject's. It is stored until its request's scrub epoch.

-- Stores subjects' ids as references, which become targets of their forgets. Each of
-- `p_encrypted_ids` is a key id, a colon and base64 ciphertext. An empty one means that the caller
-- has the id and has not encrypted it, and raises EF005.
CREATE FUNCTION efface._store_identifiers(p_tenant uuid, p_digests uuid[], p_encrypted_ids text[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_ids bigint[];
    v_key_ids bigint[];
BEGIN
    IF '' = ANY (p_encrypted_ids) THEN
        RAISE 'a connected store needs the encrypted id' USING ERRCODE = 'EF005';
    END IF;
    SELECT array_agg(nextval('efface.generation_counter')),
        array_agg(split_part(encrypted_id, ':', 1)::bigint)
    INTO v_ids, v_key_ids FROM unnest(p_encrypted_ids) encrypted_id;
    PERFORM efface._require_open_lease(min(key_id)) FROM unnest(v_key_ids) key_id;
    WITH inserted AS (
        INSERT INTO efface.generations
        SELECT id, 0, 'reference', gen_random_uuid(), NULL, 2, ARRAY[digest, p_tenant], key_id
        FROM unnest(v_ids, p_digests, v_key_ids) identifier (id, digest, key_id)
        RETURNING id, key
    )
    INSERT INTO efface.records SELECT id, 0, now(), NULL, 'reference', key, p_tenant FROM inserted;
    INSERT INTO efface.contents
    SELECT id, key_id, digest, decode(split_part(encrypted_id, ':', 2), 'base64')
    FROM unnest(v_ids, v_key_ids, p_digests, p_encrypted_ids)
        identifier (id, key_id, digest, encrypted_id);
    RETURN v_ids;
END $$;

CREATE FUNCTION efface._store_identifier(p_tenant uuid, p_digest uuid, p_encrypted_id text)
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (efface._store_identifiers(p_tenant, ARRAY[p_digest], ARRAY[p_encrypted_id]))[1];
END $$;

CREATE FUNCTION efface._has_identifier(VARIADIC p_digests uuid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM efface.generations g
        WHERE lineage_digests && p_digests AND scope = 0
            AND (SELECT true FROM efface.records WHERE generation = g.id));
END $$;

-- Whether a forget of `p_digest` repeats one that a store has acked, and so opens a new request:
-- no fence blocks an application's writes to its own stores. Under a hold, that is deferred if the
-- release will dispatch the purge.
CREATE FUNCTION efface._is_repeat(p_tenant uuid, p_digest uuid) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN efface._find_active_request(efface._get_aliases(p_digest)) IS NOT NULL AND EXISTS (
        SELECT FROM efface._get_connected_stores(p_tenant)
        WHERE scope IS NULL AND efface._has_purged(instance, p_digest)
    ) AND NOT efface._is_purge_held(p_digest);
END $$;

-- Whether a forget of `p_digest` opens a request, for which it must store the plain id.
CREATE FUNCTION efface._opens_request(p_tenant uuid, p_digest uuid) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM efface.fences WHERE digest = p_digest) THEN
        RETURN true;
    END IF;
    RETURN efface._find_active_request(efface._get_aliases(p_digest)) IS NULL
        OR efface._is_repeat(p_tenant, p_digest);
END $$;

-- The subjects whose plain ids are among the request's targets.
CREATE FUNCTION efface._get_identified_subjects(p_position bigint) RETURNS uuid[]
LANGUAGE sql STABLE AS $$
    SELECT array_agg(
        DISTINCT (SELECT lineage_digests[1] FROM efface.generations WHERE id = generation))
    FROM efface.targets, unnest(generations) generation
    WHERE position = p_position AND scrub_epoch IS NULL AND scope = 0
$$;

-- Gives an id to the open and held requests that need one for `p_digest` and lack it: they
-- came from the journal, from an alias whose id was erased, or from before a store was connected.
-- A purge that was acked before a restore is repeated only with `p_may_repeat`.
CREATE FUNCTION efface._supply_identifier(
    p_tenant uuid, p_digest uuid, p_encrypted_id text, p_may_repeat boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_stored bigint[] := ARRAY (
        SELECT id FROM efface.generations g WHERE lineage_digests @> ARRAY[p_digest] AND scope = 0
            AND (SELECT true FROM efface.contents WHERE generation = g.id));
    v_open_positions bigint[];
    v_held_positions bigint[];
    v_id bigint;
BEGIN
    -- The lock orders the last ack, and thus the scrub that deletes the id, after this insert.
    v_open_positions := ARRAY (
        SELECT position FROM efface.requests WHERE erased_at IS NULL AND position = ANY (ARRAY (
            SELECT position FROM efface.outbox o
            WHERE subjects @> ARRAY[p_digest] AND (p_may_repeat OR NOT was_acked) AND NOT EXISTS (
                SELECT FROM efface.targets
                WHERE position = o.position AND scrub_epoch IS NULL AND generations && v_stored
                OFFSET 0)))
        ORDER BY position FOR UPDATE);
    v_held_positions := ARRAY (
        SELECT DISTINCT position FROM efface.held_items
        WHERE subject = p_digest AND resumed_by IS NULL AND NOT EXISTS (
            SELECT FROM efface.tombstones WHERE generation = ANY (v_stored) AND state = 'held'));
    IF v_open_positions = '{}' AND v_held_positions = '{}' THEN
        RETURN;
    END IF;
    v_id := efface._store_identifier(p_tenant, p_digest, p_encrypted_id);
    DELETE FROM efface.records WHERE generation = v_id;
    PERFORM efface._add_targets(position, ARRAY[v_id]) FROM unnest(v_open_positions) position;
    UPDATE efface.outbox SET retry_at = '-infinity'
    WHERE position = ANY (v_open_positions) AND subjects IS NOT NULL;
    INSERT INTO efface.tombstones (generation, retired_at, cause, state)
    SELECT v_id, now(), 'forgotten', 'held' WHERE v_held_positions <> '{}';
END $$;

-- Takes the plain ids that an open request still needs out of the scrub epoch `p_epoch`. They are
-- targets of that request too, and are scrubbed with it.
CREATE FUNCTION efface._defer_shared_identifiers(p_epoch bigint) RETURNS void LANGUAGE sql AS $$
    UPDATE efface.targets t SET generations = ARRAY (
        SELECT id FROM efface.generations g WHERE id = ANY (t.generations) AND NOT EXISTS (
            SELECT FROM efface.outbox o, LATERAL (
                SELECT FROM efface.targets
                WHERE position = o.position AND scrub_epoch IS NULL AND g.id = ANY (generations)
                OFFSET 0) shared
            WHERE o.subjects @> g.lineage_digests[1:1] OFFSET 0))
    WHERE scrub_epoch = p_epoch AND scope = 0 AND EXISTS (
        SELECT FROM efface.connected_stores c, LATERAL (
            SELECT FROM efface.outbox WHERE instance = c.instance LIMIT 1) pending
        WHERE c.instance > 0 AND c.scope IS NULL)
$$;
