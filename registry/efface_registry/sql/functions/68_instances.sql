-- Adding and retiring instances. Both are ledger entries, so that a restored database neither omits
-- an instance that has data nor waits for a retired one.
--
--   add_store      `reason` is the instance's name
--   drain_store    it has migrated its slots and scrubbed its files
--   retire_store   it was retired as dead; the digests after the first encode its slots
--   destroy_store  an operator has declared the dead instance's disk destroyed

-- The first instance of a store owns every slot. Its worker fills it by reconciliation.
CREATE FUNCTION efface.register_instance(p_name text, p_store text, p_role text, p_scrubs boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_id integer;
BEGIN
    IF EXISTS (SELECT FROM efface.instances WHERE name = p_name) THEN
        RETURN;
    END IF;
    PERFORM efface._lock_global(true);
    PERFORM efface._lock_scrub_epochs();
    INSERT INTO efface.instances (
        name, store, role, scrubs, method, joined_position, attempted_epoch, rewritten_epoch,
        scrubbed_epoch, audit_number)
    SELECT p_name, p_store, p_role, p_scrubs,
        CASE WHEN p_role IN ('keyring', 'replica') THEN 'key_destroyed' END,
        efface._get_ledger_head(), scrub_epoch, scrub_epoch, scrub_epoch, audit_number
    FROM efface.installation WHERE singleton
    ON CONFLICT DO NOTHING RETURNING id INTO v_id;
    IF FOUND AND p_role = 'keyring' THEN
        -- Its copy may come from the instance that is furthest behind.
        UPDATE efface.instances SET (attempted_epoch, rewritten_epoch, scrubbed_epoch) = (
            SELECT min(rewritten_epoch), min(rewritten_epoch), min(rewritten_epoch)
            FROM efface.instances WHERE retired_at IS NULL AND scrubs AND role <> 'connected')
        WHERE id = v_id;
    ELSIF FOUND AND p_role IN ('index', 'replica') AND NOT EXISTS (
        SELECT FROM efface.instances WHERE retired_at IS NULL AND store = p_store AND id <> v_id)
    THEN
        INSERT INTO efface.slot_assignments SELECT generate_series(0, 255), v_id, 'owner';
    END IF;
END $$;

CREATE FUNCTION efface._get_instance_digest(p_name text) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT left(encode(sha256(convert_to(p_name, 'UTF8')), 'hex'), 32)::uuid
$$;

CREATE FUNCTION efface._lock_and_get_instance(p_name text) RETURNS efface.instances
LANGUAGE plpgsql AS $$
DECLARE
    v_instance efface.instances;
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    SELECT * INTO v_instance FROM efface.instances WHERE name = p_name AND role <> 'primary';
    IF NOT FOUND THEN
        PERFORM efface._raise_invalid_input('name is not an instance in `efface stores`');
    END IF;
    RETURN v_instance;
END $$;

-- The name is `p_store`, a hyphen and `p_label`, which defaults to the next number.
CREATE FUNCTION efface.add_instance(p_store text, p_label text, p_actor text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    v_name text;
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    IF 256 <= (SELECT count(*) FROM efface.instances WHERE store = p_store AND retired_at IS NULL)
    THEN
        PERFORM efface._raise_invalid_input('A store has 256 slots, and so at most 256 instances');
    END IF;
    v_name := p_store || '-' || coalesce(p_label, (
        SELECT coalesce(max(substring(name FROM '-([0-9]+)$')::numeric), 1) + 1
        FROM efface.instances WHERE store = p_store)::text);
    IF EXISTS (SELECT FROM efface.instances WHERE name = v_name) THEN
        PERFORM efface._raise_invalid_input(
            'label is taken: a name is never used again, even once retired');
    END IF;
    PERFORM efface._append_and_apply_entry(
        'add_store', NULL, ARRAY[efface._get_instance_digest(v_name)], NULL, v_name, p_actor);
    RETURN v_name;
END $$;

-- A keyring instance's change sequence is 1 while its copy is verified, and otherwise 0.
CREATE FUNCTION efface.has_other_keyring(p_instance integer) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM efface.instances
        WHERE retired_at IS NULL AND retiring_reason IS NULL AND role = 'keyring'
            AND id <> p_instance AND change_sequence > 0 AND seen_at > now() - interval '10 s')
$$;

CREATE FUNCTION efface._require_successor(p_instance efface.instances) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF p_instance.retired_at IS NOT NULL THEN
        PERFORM efface._raise_invalid_input(p_instance.name || ' is retired already');
    ELSIF p_instance.role = 'keyring' AND NOT efface.has_other_keyring(p_instance.id) THEN
        PERFORM efface._raise_invalid_input('No other keyring instance is running with a verified '
            || 'copy: first run `efface stores add keyring`, and start its worker');
    ELSIF p_instance.store IN ('embedding_cache', 'inverted_index', 'scope_replica')
        AND NOT EXISTS (
            SELECT FROM efface.instances
            WHERE retired_at IS NULL AND retiring_reason IS NULL AND store = p_instance.store
                AND id <> p_instance.id)
    THEN
        PERFORM efface._raise_invalid_input(format(
            'No other instance could take its slots: first run `efface stores add %s`',
            p_instance.store));
    END IF;
END $$;

CREATE FUNCTION efface.drain_instance(p_name text, p_reason text, p_actor text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_instance efface.instances := efface._lock_and_get_instance(p_name);
BEGIN
    PERFORM efface._require_successor(v_instance);
    IF v_instance.store NOT IN ('embedding_cache', 'inverted_index', 'scope_replica', 'keyring')
    THEN
        PERFORM efface._raise_invalid_input(
            'A store from the settings has no slots to hand over: take it out '
            || 'of them, stop its worker and retire it as dead');
    END IF;
    UPDATE efface.instances SET moving = true, retiring_reason = p_reason, retiring_actor = p_actor
    WHERE id = v_instance.id;
    PERFORM efface._rebalance_store(v_instance.store) WHERE v_instance.role <> 'keyring';
END $$;

-- Called by the instance's worker after listing its store. `p_orphan_slots` have entries but no
-- assignment, and must be dropped first. Returns whether the instance is now retired.
CREATE FUNCTION efface.finish_draining(p_name text, p_orphan_slots smallint[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_instance efface.instances := efface._lock_and_get_instance(p_name);
BEGIN
    PERFORM efface._assign_slot(slot, v_instance.id, 'leaving') FROM unnest(p_orphan_slots) slot;
    IF v_instance.retired_at IS NULL
        AND NOT EXISTS (SELECT FROM efface.slot_assignments WHERE instance = v_instance.id)
    THEN
        PERFORM efface._append_and_apply_entry(
            'drain_store', NULL, ARRAY[efface._get_instance_digest(p_name)], NULL,
            v_instance.retiring_reason, v_instance.retiring_actor);
        RETURN true;
    END IF;
    RETURN false;
END $$;

CREATE FUNCTION efface.retire_dead_instance(p_name text, p_reason text, p_actor text)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_instance efface.instances := efface._lock_and_get_instance(p_name);
BEGIN
    PERFORM efface._require_successor(v_instance);
    -- A running worker holds this lock.
    IF v_instance.seen_at > now() - interval '10 s'
        AND NOT pg_try_advisory_xact_lock(1162233348, hashtext(p_name))
    THEN
        PERFORM efface._raise_invalid_input(p_name || ' is not dead: its worker is answering');
    END IF;
    RETURN efface._append_and_apply_entry(
        'retire_store', NULL, efface._get_instance_digest(p_name) || ARRAY (
            SELECT lpad(slot::text, 32, '0')::uuid FROM efface.slot_assignments
            WHERE instance = v_instance.id ORDER BY slot),
        NULL, p_reason, p_actor);
END $$;

CREATE FUNCTION efface.declare_disk_destroyed(p_name text, p_reason text, p_actor text)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_instance efface.instances := efface._lock_and_get_instance(p_name);
BEGIN
    IF NOT EXISTS (
        SELECT FROM efface.lost_instances WHERE instance = v_instance.id AND destroyed_at IS NULL)
    THEN
        PERFORM efface._raise_invalid_input(
            p_name || ' has no lost disk: it must first be retired as dead');
    END IF;
    RETURN efface._append_and_apply_entry(
        'destroy_store', NULL, ARRAY[efface._get_instance_digest(p_name)], NULL, p_reason, p_actor);
END $$;

CREATE FUNCTION efface._apply_store_change(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_instance efface.instances;
    v_pending bigint[];
BEGIN
    IF p_entry.kind = 'add_store' THEN
        PERFORM efface.register_instance(p_entry.reason, store, role, scrubs)
        FROM efface.instances WHERE name = split_part(p_entry.reason, '-', 1);
        RETURN;
    END IF;
    SELECT * INTO v_instance FROM efface.instances
    WHERE efface._get_instance_digest(name) = p_entry.digests[1];
    IF NOT FOUND THEN
        RETURN;  -- A store that was connected after the backup was taken.
    END IF;
    PERFORM efface._lock_scrub_epochs();
    IF p_entry.kind = 'destroy_store' THEN
        UPDATE efface.lost_instances SET destroyed_at = p_entry.at WHERE instance = v_instance.id;
        DELETE FROM efface.lost_digests WHERE instance = v_instance.id;
    ELSE
        v_pending := ARRAY (SELECT position FROM efface.outbox WHERE instance = v_instance.id);
        IF p_entry.kind = 'retire_store' THEN
            PERFORM efface._record_lost_instance(v_instance, p_entry, v_pending);
        END IF;
        UPDATE efface.instances
        SET retired_at = p_entry.at, moving = false, retiring_reason = p_entry.reason
        WHERE id = v_instance.id;
        PERFORM efface._insert_acks(
            v_instance.id, v_pending, NULL,
            CASE p_entry.kind WHEN 'drain_store' THEN 'skipped' ELSE 'retired' END);
        DELETE FROM efface.backlog WHERE instance = v_instance.id;
        DELETE FROM efface.slot_assignments WHERE instance = v_instance.id;
        PERFORM efface._rebalance_store(v_instance.store)
        WHERE v_instance.role IN ('index', 'replica');
    END IF;
    PERFORM efface._mark_scrubbed_requests();
END $$;

CREATE FUNCTION efface.list_instances() RETURNS TABLE (
    name text, store text, state text, alive boolean, moving boolean,
    slots bigint, filling bigint, leaving bigint, search_url text, reason text,
    retired_at timestamptz, unreached bigint
) LANGUAGE sql STABLE AS $$
    SELECT i.name, i.store,
        CASE WHEN lost.destroyed_at IS NOT NULL THEN 'destroyed'
            WHEN lost.instance IS NOT NULL THEN 'lost'
            WHEN i.retired_at IS NOT NULL THEN 'drained'
            WHEN i.retiring_reason IS NOT NULL THEN 'draining' ELSE 'active' END,
        i.retired_at IS NULL AND coalesce(i.seen_at > now() - interval '10 s', false), i.moving,
        slot_counts.*, CASE WHEN i.role IN ('index', 'keyring') THEN i.search_url END,
        i.retiring_reason, i.retired_at,
        (SELECT count(*) FROM efface.lost_disk_requests
            WHERE lost.instance IS NOT NULL AND instance = i.id)
    FROM efface.instances i LEFT JOIN efface.lost_instances lost ON lost.instance = i.id, LATERAL (
        SELECT count(*) FILTER (WHERE state = 'owner'), count(*) FILTER (WHERE state = 'filling'),
            count(*) FILTER (WHERE state = 'leaving')
        FROM efface.slot_assignments WHERE instance = i.id
    ) slot_counts
    WHERE i.role <> 'primary' ORDER BY i.store, i.id
$$;
