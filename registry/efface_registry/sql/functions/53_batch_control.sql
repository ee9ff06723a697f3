-- Grace periods, approval and cancellation. Each change takes the tenant's exclusive lock, as a
-- chunk of forgets does, so it happens wholly before or after any fence.

-- It is inlined, and must equal the expression of the index batches_by_runnable_time.
CREATE FUNCTION efface._get_runnable_time(p_batch efface.batches) RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_batch.cancelled_at IS NOT NULL OR NOT p_batch.is_accepted THEN '-infinity'
        WHEN p_batch.needs_approval AND p_batch.approved_at IS NULL THEN 'infinity'
        ELSE coalesce(p_batch.starts_at, '-infinity') END
$$;

-- Why no row of the batch may be fenced yet, or null.
CREATE FUNCTION efface._get_waiting_status(p_batch efface.batches) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN p_batch.processed_count > 0 THEN NULL
        WHEN p_batch.needs_approval AND p_batch.approved_at IS NULL THEN 'awaiting_approval'
        WHEN p_batch.starts_at > now() THEN 'scheduled' END
$$;

CREATE FUNCTION efface._is_approval_required() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT requires_approval FROM efface.installation WHERE singleton
$$;

-- Guards each forget that is not a row of a batch.
CREATE FUNCTION efface._refuse_unapproved_forget() RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF efface._is_approval_required() THEN
        PERFORM efface._raise_invalid_input(
            'Nothing was erased: require_approval is set, so an erasure must be a batch that '
            || 'another actor approves. Use submit_forget, `efface forget` or '
            || 'POST /v1/batches/single');
    END IF;
END $$;

CREATE FUNCTION efface.set_approval_required(p_is_required boolean, p_actor text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    IF efface._is_approval_required() <> p_is_required THEN
        PERFORM efface._lock_global(true);
        PERFORM efface._append_and_apply_entry('set_approval', NULL, '{}', NULL, NULL, p_actor,
            json_build_object('is_required', p_is_required));
    END IF;
END $$;

-- Deletes those of the plain ids `p_generations` that no forget has taken. The next scrub epoch
-- destroys their keys. A hold does not keep them: they are the request's, not the person's data.
CREATE FUNCTION efface._discard_identifiers(p_generations bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH deleted AS (
        DELETE FROM efface.records WHERE generation = ANY (p_generations) RETURNING generation
    )
    SELECT coalesce(array_agg(generation), '{}') INTO p_generations FROM deleted;
    INSERT INTO efface.tombstones (generation, retired_at, cause, state)
    SELECT unnest(p_generations), now(), 'forgotten', 'scrubbing';
    PERFORM efface.delete_contents(p_generations);
    PERFORM efface._add_targets(NULL, p_generations);
END $$;

CREATE FUNCTION efface._apply_cancellation(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_number bigint := (SELECT number FROM efface.batches WHERE id = p_entry.digests[1]);
    v_identifiers bigint[];
BEGIN
    WITH deleted AS (
        DELETE FROM efface.staged_rows WHERE batch = v_number RETURNING "row", identifier
    ), cancelled AS (
        INSERT INTO efface.cancelled_rows SELECT v_number, "row" FROM deleted
    )
    SELECT array_agg(identifier) FILTER (WHERE identifier IS NOT NULL) INTO v_identifiers
    FROM deleted;
    PERFORM efface._discard_identifiers(v_identifiers);
    DELETE FROM efface.staged_mentions WHERE batch = p_entry.digests[1];
    UPDATE efface.batches SET cancelled_at = p_entry.at, cancelled_by = p_entry.actor,
        cancelled_count = size - processed_count, processed_count = size
    WHERE number = v_number;
END $$;

CREATE FUNCTION efface._apply_batch_control(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF p_entry.kind = 'set_approval' THEN
        UPDATE efface.installation
        SET requires_approval = (p_entry.detail::json ->> 'is_required')::boolean WHERE singleton;
    ELSIF p_entry.kind = 'cancel_batch' THEN
        PERFORM efface._apply_cancellation(p_entry);
    ELSIF p_entry.kind = 'approve_batch' THEN
        UPDATE efface.batches
        SET approved_at = p_entry.at, approved_by = p_entry.actor, processed_at = '-infinity'
        WHERE id = p_entry.digests[1];
    ELSE
        UPDATE efface.batches SET starts_at = p_entry.at, processed_at = '-infinity'
        WHERE id = p_entry.digests[1];
    END IF;
END $$;

-- `p_kind` is cancel_batch, approve_batch or start_batch. A call that would change nothing appends
-- no entry. Returns the ledger's head, or null if there is no such batch.
CREATE FUNCTION efface.control_batch(p_batch bigint, p_kind text, p_actor text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    v_batch efface.batches;
    v_has_effect boolean;
BEGIN
    PERFORM efface._lock_tenant(tenant, true) FROM efface.batches WHERE number = p_batch;
    WHILE NOT efface.accept_batch(p_batch) LOOP END LOOP;
    SELECT * INTO v_batch FROM efface.batches WHERE number = p_batch;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF v_batch.refusal IS NOT NULL THEN
        PERFORM efface._raise_invalid_input('This job was refused, so it has no requests');
    ELSIF p_kind = 'cancel_batch' THEN
        v_has_effect := v_batch.processed_count < v_batch.size;
    ELSIF v_batch.cancelled_at IS NOT NULL THEN
        PERFORM efface._raise_invalid_input('This batch was cancelled: submit it again');
    ELSIF p_kind = 'start_batch' THEN
        v_has_effect := v_batch.starts_at > clock_timestamp();
    ELSE
        v_has_effect := v_batch.needs_approval AND v_batch.approved_at IS NULL;
        IF v_has_effect AND (p_actor IS NULL OR lower(p_actor) = lower(v_batch.actor)) THEN
            PERFORM efface._raise_invalid_input(
                'A batch must be approved by another actor than the one that submitted it');
        END IF;
    END IF;
    IF v_has_effect THEN
        PERFORM efface._append_and_apply_entry(
            p_kind, v_batch.tenant, ARRAY[v_batch.id], NULL, NULL, p_actor);
    END IF;
    RETURN efface._get_ledger_head();
END $$;

-- The stored rows of the plain ids `p_generations`, for the ledger. A batch that waits must keep
-- them through a restore. They are ciphertext, whose keys its forgets or its cancellation destroy.
CREATE FUNCTION efface._dump_identifiers(p_generations bigint[]) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_agg(json_build_object('generation', g, 'record', r, 'contents', c))
    FROM efface.generations g, efface.records r, efface.contents c
    WHERE g.id = ANY (p_generations) AND r.generation = g.id AND c.generation = g.id
$$;

CREATE FUNCTION efface._restore_identifiers(p_dump json) RETURNS void LANGUAGE sql AS $$
    WITH missing AS MATERIALIZED (
        SELECT item FROM json_array_elements(p_dump) item WHERE NOT EXISTS (
            SELECT FROM efface.generations WHERE id = (item -> 'generation' ->> 'id')::bigint)
    ), new_generations AS (
        INSERT INTO efface.generations
        SELECT g.*
        FROM missing, json_populate_record(NULL::efface.generations, item -> 'generation') g
    ), new_records AS (
        INSERT INTO efface.records
        SELECT r.* FROM missing, json_populate_record(NULL::efface.records, item -> 'record') r
    )
    INSERT INTO efface.contents
    SELECT c.* FROM missing, json_populate_record(NULL::efface.contents, item -> 'contents') c
$$;

-- A batch that waited did not give its plain ids to the earlier requests that lack them. This
-- does so, before the forgets of `p_rows`.
CREATE FUNCTION efface._share_identifiers(p_rows efface.staged_rows[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_row efface.staged_rows;
    v_positions bigint[];
BEGIN
    FOR v_row IN SELECT * FROM unnest(p_rows) staged WHERE (
        SELECT true FROM efface.records WHERE generation = staged.identifier)
    LOOP
        v_positions := ARRAY (
            SELECT position FROM efface.requests WHERE erased_at IS NULL AND position = ANY (ARRAY (
                SELECT position FROM efface.outbox WHERE subjects @> ARRAY[v_row.digest]))
            ORDER BY position FOR UPDATE);
        PERFORM efface._add_targets(position, ARRAY[v_row.identifier])
        FROM unnest(v_positions) position;
        UPDATE efface.outbox SET retry_at = '-infinity'
        WHERE position = ANY (v_positions) AND subjects IS NOT NULL;
    END LOOP;
END $$;
