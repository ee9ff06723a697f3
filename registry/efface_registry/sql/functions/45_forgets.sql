-- Forgets. Each fences its digests and retires every generation that has one in its lineage.

-- The request that already covers `p_digests`. Null if connected stores have more to purge: one has
-- joined since, or a plain id has been stored since. Also null for ids that were forgotten
-- separately and linked later, because neither receipt covers both.
CREATE FUNCTION efface._find_active_request(p_digests uuid[]) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_position bigint;
BEGIN
    SELECT max(position) INTO v_position FROM efface.fences
    WHERE digest = ANY (p_digests) AND reinstated IS NULL
    HAVING count(*) = cardinality(p_digests) AND min(position) = max(position);
    IF v_position IS NULL OR (SELECT max(instance) FROM efface.connected_stores) IS NULL THEN
        RETURN v_position;
    ELSIF efface._has_identifier(VARIADIC p_digests) THEN
        RETURN NULL;
    END IF;
    PERFORM FROM efface._get_connected_stores(
        (SELECT tenant FROM efface.ledger WHERE position = v_position))
    WHERE (SELECT joined_position FROM efface.instances WHERE id = instance) >= v_position;
    RETURN CASE WHEN NOT FOUND THEN v_position END;
END $$;

-- Whether the entry erases only the ids that `stores reapply` found for a forgotten person.
CREATE FUNCTION efface._is_reapplied(p_entry efface.ledger) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT p_entry.detail::json ->> 'reapplied_to' IS NOT NULL
$$;

-- `p_entries` have the same tenant and kind, and no digest in common. `p_candidates` is as for
-- `_open_requests`.
CREATE FUNCTION efface._apply_forgets(
    p_entries efface.ledger[], p_candidates bigint[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_first_entry efface.ledger := p_entries[1];
    v_purges_by_subject boolean := efface._has_subject_stores(v_first_entry.tenant);
    v_repeated bigint[];
    v_previous bigint[];  -- the fence's position for each of v_repeated
BEGIN
    IF v_purges_by_subject THEN
        PERFORM efface._dispatch_to_subject_stores(p_entries);
        SELECT array_agg(e.position), array_agg(fence.position) INTO v_repeated, v_previous
        FROM unnest(p_entries) e, LATERAL (
            SELECT position FROM efface.fences WHERE digest = ANY (e.digests) AND reinstated IS NULL
            ORDER BY position + 0 DESC LIMIT 1) fence;
    END IF;
    INSERT INTO efface.fences
    SELECT unnest(digests), tenant, parent, position FROM unnest(p_entries)
    ON CONFLICT (digest) DO UPDATE SET position = excluded.position, reinstated = NULL,
        source = CASE WHEN efface._is_reapplied(v_first_entry) THEN fences.source END;
    -- A scope or tenant fence supersedes the fences of its keys.
    IF v_first_entry.kind = 'forget_scope' THEN
        DELETE FROM efface.fences WHERE tenant = v_first_entry.tenant
            AND parent = ANY (ARRAY (SELECT digests[1] FROM unnest(p_entries)));
    ELSIF v_first_entry.kind = 'forget_tenant' THEN
        DELETE FROM efface.fences WHERE tenant = v_first_entry.tenant AND parent IS NOT NULL;
    END IF;
    PERFORM efface._retire_matches(p_entries, p_candidates);
    FOR i IN 1..coalesce(cardinality(v_repeated), 0) LOOP
        UPDATE efface.requests SET previous_position = v_previous[i]
        WHERE position = v_repeated[i] AND position > v_previous[i];
    END LOOP;
    IF v_purges_by_subject THEN
        PERFORM efface._count_held_items(ARRAY (SELECT position FROM unnest(p_entries)));
    END IF;
END $$;

CREATE FUNCTION efface._count_held_items(p_positions bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE efface.requests r
    SET held = (SELECT count(*) FROM efface.held_items WHERE position = r.position)
    WHERE position = ANY (ARRAY (
        SELECT position FROM efface.held_items WHERE position = ANY (p_positions)));
END $$;

-- Inserts the outbox rows of new requests, except those that `_dispatch_to_subject_stores` inserts,
-- and deletes their contents unless they await the person's other ids.
CREATE FUNCTION efface._dispatch_requests(p_positions bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_instances integer[] := ARRAY (
        SELECT id FROM efface.instances WHERE retired_at IS NULL AND role IN ('index', 'replica'));
    v_awaiting bigint[] := efface._await_ids(p_positions);
BEGIN
    PERFORM efface._delete_target_contents(
        ARRAY (SELECT unnest(p_positions) EXCEPT SELECT unnest(v_awaiting)));
    INSERT INTO efface.outbox (position, instance, bulk, awaits_ids, retry_at)
    SELECT position, unnest(v_instances), cardinality(p_positions) > 1, position = ANY (v_awaiting),
        efface._get_first_attempt_time(position = ANY (v_awaiting))
    FROM efface.requests WHERE position = ANY (p_positions);
    INSERT INTO efface.outbox (position, instance, error, awaits_ids)
    SELECT r.position, store.instance, store.notice, r.position = ANY (v_awaiting)
    FROM efface.requests r, LATERAL (
        SELECT tenant FROM efface.ledger WHERE position = r.position OFFSET 0
    ) entry, efface._get_connected_stores(entry.tenant) store
    WHERE r.position = ANY (p_positions) AND store.scope IS NOT NULL;
    PERFORM efface._check_lost_instances(p_positions);
END $$;

-- Appends and applies `p_entries`, which have consecutive negative positions. Returns the offset
-- from those to their ledger positions.
CREATE FUNCTION efface._append_forgets(p_entries efface.ledger[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_first bigint := (p_entries[1]).position;
    v_last bigint := v_first + cardinality(p_entries) - 1;
    v_references bigint[];
    v_previous efface.ledger;
    v_entry efface.ledger;
    v_offset bigint;
BEGIN
    IF (p_entries[1]).kind IN ('forget_scope', 'forget_tenant') THEN
        v_references := efface._retire_provisionally(p_entries);
    END IF;
    v_previous := efface._lock_last_entry();
    FOR i IN 1..cardinality(p_entries) LOOP
        v_entry := p_entries[i];
        v_entry.at := NULL;
        v_previous := efface._chain_entry(v_previous, v_entry);
        p_entries[i] := v_previous;
    END LOOP;
    v_offset := v_previous.position - v_last;
    INSERT INTO efface.ledger SELECT * FROM unnest(p_entries);
    IF v_references IS NOT NULL THEN
        UPDATE efface.requests SET position = position + v_offset
        WHERE position BETWEEN v_first AND v_last;
        UPDATE efface.held_items SET position = position + v_offset
        WHERE position BETWEEN v_first AND v_last;
        UPDATE efface.key_destructions SET position = position + v_offset
        WHERE position BETWEEN v_first AND v_last AND scrub_epoch IS NULL;
    END IF;
    PERFORM efface._apply_forgets(p_entries, v_references);
    PERFORM efface._dispatch_requests(ARRAY (SELECT position FROM unnest(p_entries)));
    -- Last, so that `_dispatch_requests` does not delete their contents a second time.
    IF v_references IS NOT NULL THEN
        UPDATE efface.targets SET position = position + v_offset
        WHERE position BETWEEN v_first AND v_last AND scrub_epoch IS NULL;
    END IF;
    RETURN v_offset;
END $$;

-- Forgets each digest in order, with its aliases. `p_encrypted_ids` has two encryptions of each
-- subject's id, since a key belongs to one generation. It and `p_parents` may be null, as
-- may `p_tenant_named` if the tenant has been checked. A digest in `p_repeats` opens a new request
-- even if one covers it.
CREATE FUNCTION efface.forget(
    p_tenant uuid, p_tenant_named boolean, p_kind text,
    p_digests uuid[], p_parents uuid[], p_encrypted_ids text[], p_reason text, p_actor text,
    p_repeats uuid[] DEFAULT '{}'
) RETURNS TABLE ("position" bigint, replayed boolean) LANGUAGE plpgsql AS $$
DECLARE
    v_aliases uuid[];
    v_purges_by_subject boolean;
    v_has_history boolean;
    v_provisional_position bigint := -(pg_backend_pid()::bigint << 32);  -- unique to this session
    v_position bigint;
    v_offset bigint;
    v_entries efface.ledger[];
    v_fenced_digests uuid[] := '{}';  -- the digests of v_entries
    v_positions bigint[] := '{}';  -- the position for each of v_fenced_digests
    v_results bigint[];  -- the position for each of p_digests
    v_replays boolean[];
BEGIN
    PERFORM efface._lock_tenant(p_tenant, true);
    IF p_tenant_named IS NOT NULL THEN
        PERFORM efface.require_tenant(p_tenant, p_tenant_named);
        PERFORM efface._refuse_unapproved_forget();
    END IF;
    v_purges_by_subject := efface._has_subject_stores(p_tenant);
    -- Usually no digest has an alias or a fence, and the loop then needs no look-ups.
    v_has_history := EXISTS (SELECT FROM efface.aliases WHERE digest = ANY (p_digests))
        OR EXISTS (SELECT FROM efface.fences WHERE digest = ANY (p_digests));
    FOR i IN 1..cardinality(p_digests) LOOP
        IF v_purges_by_subject AND p_encrypted_ids[2 * i] IS NOT NULL THEN
            -- An earlier request may be waiting for the plain id, even if a new one opens.
            PERFORM efface._supply_identifier(
                p_tenant, p_digests[i], p_encrypted_ids[2 * i - 1], true);
            IF efface._opens_request(p_tenant, p_digests[i]) THEN
                PERFORM efface._store_identifier(p_tenant, p_digests[i], p_encrypted_ids[2 * i]);
            END IF;
        END IF;
        v_aliases := CASE WHEN v_has_history
            THEN efface._get_aliases(p_digests[i]) ELSE ARRAY[p_digests[i]] END;
        v_position := coalesce(
            v_positions[array_position(v_fenced_digests, p_digests[i])],
            CASE WHEN v_has_history AND p_digests[i] <> ALL (p_repeats)
                THEN efface._find_active_request(v_aliases) END);
        v_replays[i] := v_position IS NOT NULL;
        IF v_position IS NULL THEN
            v_provisional_position := v_provisional_position + 1;
            v_position := v_provisional_position;
            v_entries := v_entries || (
                v_position, NULL, clock_timestamp(), p_kind, p_tenant, v_aliases, p_parents[i],
                p_reason, p_actor, NULL, CASE WHEN p_digests[i] = ANY (p_repeats)
                    THEN json_build_object('repeats', p_digests[i])::text END)::efface.ledger;
            v_fenced_digests := v_fenced_digests || v_aliases;
            v_positions := v_positions || array_fill(v_position, ARRAY[cardinality(v_aliases)]);
        END IF;
        v_results[i] := v_position;
    END LOOP;
    IF v_entries IS NOT NULL THEN
        v_offset := efface._append_forgets(v_entries);
    END IF;
    FOR i IN 1..cardinality(p_digests) LOOP
        "position" := v_results[i] + CASE WHEN v_results[i] < 0 THEN v_offset ELSE 0 END;
        replayed := v_replays[i];
        RETURN NEXT;
    END LOOP;
END $$;

CREATE FUNCTION efface.reinstate(
    p_tenant uuid, p_digest uuid, p_covering uuid[], p_reason text, p_actor text
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_aliases uuid[];
BEGIN
    PERFORM efface._lock_tenant(p_tenant, true);
    v_aliases := efface._get_aliases(p_digest);
    IF NOT EXISTS (SELECT FROM efface.fences WHERE digest = ANY (v_aliases) AND reinstated IS NULL)
    THEN
        PERFORM FROM efface.fences WHERE digest = ANY (p_covering) AND reinstated IS NULL;
        PERFORM efface._raise_invalid_input(CASE WHEN FOUND
            THEN 'This was forgotten with its scope, subject or tenant: reinstate that instead'
            ELSE 'There is nothing to reinstate: this is not forgotten' END);
    END IF;
    -- The ids that were emitted for the person follow. An emitted id lifts only its own fence,
    -- since it may now be someone else's.
    v_aliases := v_aliases || ARRAY (
        SELECT digest FROM efface.fences
        WHERE source = ANY (v_aliases) AND reinstated IS NULL AND digest <> ALL (v_aliases)
        ORDER BY digest);
    RETURN efface._append_and_apply_entry(
        'reinstate', p_tenant, v_aliases, NULL, p_reason, p_actor);
END $$;
