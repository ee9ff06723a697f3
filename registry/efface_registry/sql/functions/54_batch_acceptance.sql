-- Accepting a batch: staging its rows, and copying them to the ledger so that they survive a
-- restore.

-- The fence of the earlier request that covers a row of a request file, if there is one. A row is a
-- new request if it was received after the reinstatement, or else after that request.
CREATE FUNCTION efface._find_covering_fence(p_digest uuid, p_received date) RETURNS efface.fences
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_fence efface.fences;
    v_earlier_received date;
    v_event_date date;
BEGIN
    SELECT * INTO v_fence FROM efface.fences
    WHERE digest = ANY (efface._get_subject_forms(p_digest)) ORDER BY position DESC LIMIT 1;
    IF NOT FOUND OR v_fence.reinstated IS NULL AND EXISTS (
        SELECT FROM unnest(efface._get_aliases(p_digest)) alias WHERE NOT EXISTS (
            SELECT FROM efface.fences
            WHERE digest = alias AND position = v_fence.position OFFSET 0))
    THEN
        RETURN NULL;
    END IF;
    SELECT received INTO v_earlier_received FROM efface.clocks WHERE position = v_fence.position;
    SELECT (at AT TIME ZONE 'UTC')::date INTO v_event_date FROM efface.ledger
    WHERE position = coalesce(v_fence.reinstated, v_fence.position);
    -- On the event's date, only a later `p_received` distinguishes the row from that request.
    IF p_received BETWEEN v_event_date AND efface._get_utc_date() + 1
        AND coalesce(p_received > v_earlier_received, p_received > v_event_date)
    THEN
        RETURN NULL;
    END IF;
    RETURN v_fence;
END $$;

CREATE FUNCTION efface._has_live_records(p_digest uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_aliases uuid[] := efface._get_aliases(p_digest);
BEGIN
    RETURN EXISTS (
        SELECT FROM efface.generations
        WHERE lineage_digests && v_aliases AND kind <> 'reference'
            AND efface._get_generation_state(id) = 'live');
END $$;

-- The 1-based indexes of the targets that an earlier request covers. `is_erased`: that request has
-- purged every store, so whatever a store holds now was written since.
CREATE FUNCTION efface.find_covered_targets(p_digests uuid[], p_received date[])
RETURNS TABLE (index bigint, is_erased boolean, has_records boolean) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    RETURN QUERY
    SELECT target.index, efface._get_status(r) IN ('erased', 'scrubbed'),
        fence.reinstated IS NOT NULL AND efface._has_live_records(target.digest)
    FROM unnest(p_digests, p_received) WITH ORDINALITY target (digest, received, index),
        efface._find_covering_fence(target.digest, target.received) fence,
        LATERAL (SELECT * FROM efface.requests WHERE position = fence.position OFFSET 0) r;
END $$;

CREATE FUNCTION efface._get_next_batch_id(p_id uuid) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT left(encode(sha256(uuid_send(p_id)), 'hex'), 32)::uuid
$$;

-- The latest batch of the idempotency key whose first batch has the id `p_id`.
CREATE FUNCTION efface.find_latest_batch_id(p_id uuid) RETURNS uuid LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM efface._require_verified();
    WHILE EXISTS (SELECT FROM efface.batches WHERE id = efface._get_next_batch_id(p_id)) LOOP
        p_id := efface._get_next_batch_id(p_id);
    END LOOP;
    RETURN p_id;
END $$;

-- The batch id for a submission: its own, unless an earlier batch has that id. An idempotency key
-- identifies its latest batch until that is cancelled, or a target of it is reinstated. It then
-- identifies a new batch, with the next id. A redelivered task is always the same batch.
CREATE FUNCTION efface._resolve_batch_id(p_batch efface.batches, p_rows json) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    v_earlier efface.batches;
    v_latest efface.batches;
BEGIN
    LOOP
        SELECT * INTO v_earlier FROM efface.batches WHERE id = p_batch.id;
        EXIT WHEN NOT FOUND;
        IF v_earlier.task = p_batch.task OR v_earlier.fingerprint <> p_batch.fingerprint THEN
            RETURN v_earlier.id;
        END IF;
        v_latest := v_earlier;
        p_batch.id := efface._get_next_batch_id(p_batch.id);
    END LOOP;
    IF v_latest.id IS NULL OR v_latest.cancelled_at IS NOT NULL OR EXISTS (
        SELECT FROM json_to_recordset(p_rows) target (digest uuid), LATERAL (
            SELECT FROM efface.fences
            WHERE digest = target.digest AND reinstated > v_latest.ticket OFFSET 0) reinstatement)
    THEN
        RETURN p_batch.id;
    END IF;
    RETURN v_latest.id;
END $$;

-- Queues all rows of a batch or none, and returns its number and id. It may run inside an
-- application's own transaction, so it takes no advisory lock, and needs only USAGE on the schema.
CREATE FUNCTION efface.stage_batch(
    p_key_check uuid, p_tenant_named boolean, p_batch json, p_rows json,
    OUT batch_number bigint, OUT batch_id text
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_batch efface.batches := json_populate_record(NULL::efface.batches, p_batch);
    v_has_caller boolean := v_batch.source IN ('list', 'file');
    v_needs_ids boolean := efface._has_subject_stores(v_batch.tenant);
    v_is_deferred boolean;
    v_chunk record;
    v_identifiers bigint[];
BEGIN
    IF p_key_check IS DISTINCT FROM (SELECT key_check FROM efface.installation WHERE singleton) THEN
        RAISE 'This connection is to the database of another Efface' USING ERRCODE = 'EF003';
    ELSIF v_batch.refusal IS NULL THEN
        PERFORM efface.require_tenant(v_batch.tenant, p_tenant_named);
    END IF;
    batch_id := efface._resolve_batch_id(v_batch, p_rows);
    v_batch.starts_at :=
        clock_timestamp() + make_interval(secs => (p_batch ->> 'grace_seconds')::float8);
    v_batch.needs_approval :=
        v_batch.refusal IS NULL AND (v_batch.needs_approval OR efface._is_approval_required());
    IF v_batch.needs_approval THEN
        v_batch.actor := coalesce(v_batch.actor, p_batch ->> 'default_actor');
    END IF;
    v_is_deferred := v_batch.needs_approval OR v_batch.starts_at IS NOT NULL;
    INSERT INTO efface.batches (
        id, tenant, source, submitted_at, ticket, fingerprint, reason, actor, task, refusal,
        size, duplicates, left_out, errors, skips_covered, starts_at, needs_approval,
        mentions_scanned_at, processed_at)
    VALUES (
        batch_id::uuid, v_batch.tenant, v_batch.source, clock_timestamp(),
        -- The application's commit time is unknown, so `accept_batch` sets that ticket.
        CASE WHEN v_batch.source <> 'transaction' THEN efface._get_ledger_head() END,
        v_batch.fingerprint, v_batch.reason, v_batch.actor, v_batch.task, v_batch.refusal,
        v_batch.size, v_batch.duplicates, v_batch.left_out, v_batch.errors, v_batch.skips_covered,
        v_batch.starts_at, v_batch.needs_approval,
        CASE WHEN v_is_deferred AND (p_batch ->> 'includes_mentions')::boolean THEN now() END,
        CASE WHEN v_has_caller THEN clock_timestamp() ELSE '-infinity' END)
    ON CONFLICT (id) DO NOTHING RETURNING number INTO batch_number;
    IF NOT FOUND THEN
        SELECT number INTO batch_number FROM efface.batches
        WHERE id = batch_id::uuid AND fingerprint = v_batch.fingerprint;
        IF NOT FOUND THEN
            PERFORM efface._raise_invalid_input(
                'This idempotency key was used for other people or keys');
        END IF;
        RETURN;
    END IF;
    INSERT INTO efface.file_rows
    SELECT batch_number, "row", ticket_id, result, detail, of_row
    FROM json_populate_recordset(NULL::efface.file_rows, p_batch -> 'file_rows');
    FOR v_chunk IN
        WITH items AS (
            SELECT * FROM json_to_recordset(p_rows) items (
                "row" integer, digest uuid, parent uuid, encrypted_id text,
                received date, law text, extended boolean, due date, has_data boolean)
        ), queued AS (
            INSERT INTO efface.staged_rows
            SELECT batch_number, "row", digest, parent, received, law, extended, due, has_data,
                CASE WHEN v_needs_ids AND parent IS NULL AND encrypted_id IS NULL
                    THEN nullif(efface._is_repeat(v_batch.tenant, digest), false) END
            FROM items
        )
        SELECT array_agg("row") AS numbers, array_agg(digest) AS digests,
            array_agg(encrypted_id) AS encrypted_ids, CASE
            WHEN v_batch.skips_covered
                AND (efface._find_covering_fence(digest, received)).position IS NOT NULL THEN NULL
            ELSE v_is_deferred OR efface._opens_request(v_batch.tenant, digest) END AS opens_request
        FROM items WHERE v_needs_ids AND encrypted_id IS NOT NULL
        GROUP BY efface._get_chunk_number("row"), opens_request
    LOOP
        IF v_chunk.opens_request THEN
            v_identifiers := efface._store_identifiers(
                v_batch.tenant, v_chunk.digests, v_chunk.encrypted_ids);
            -- An UPDATE's join could scan the whole batch for each row.
            INSERT INTO efface.staged_rows (batch, "row", digest, identifier)
            SELECT batch_number, * FROM unnest(v_chunk.numbers, v_chunk.digests, v_identifiers)
            ON CONFLICT (batch, "row") DO UPDATE SET identifier = excluded.identifier;
        ELSIF NOT v_is_deferred THEN
            -- An earlier request may be waiting for this plain id. Null means a covered row.
            PERFORM efface._supply_identifier(
                v_batch.tenant, digest, encrypted_id, v_chunk.opens_request IS NOT NULL)
            FROM unnest(v_chunk.digests, v_chunk.encrypted_ids) item (digest, encrypted_id);
        END IF;
    END LOOP;
END $$;

-- Copies up to `c_max_rows` staged rows to the ledger; the limit bounds how long it holds the
-- ledger lock. Returns whether the whole batch is accepted, or null if there is no such batch.
CREATE FUNCTION efface.accept_batch(p_batch bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    c_max_rows CONSTANT integer := 2000;
    v_batch efface.batches;
    v_rows json;
    v_row_count integer;
    v_identifiers bigint[];
    v_file_rows json;
BEGIN
    PERFORM efface._lock_global(false);
    PERFORM efface._require_verified();
    SELECT * INTO v_batch FROM efface.batches WHERE number = p_batch FOR UPDATE;
    IF v_batch.is_accepted IS NOT false THEN
        RETURN v_batch.is_accepted;
    END IF;
    SELECT json_strip_nulls(coalesce(json_agg(items), '[]')), count(*),
        coalesce(max("row"), v_batch.accepted_row), array_agg(identifier)
    INTO v_rows, v_row_count, v_batch.accepted_row, v_identifiers FROM (
        SELECT "row", digest, parent, received, law, extended, due, has_data, is_repeat,
            CASE WHEN v_batch.needs_approval OR v_batch.starts_at IS NOT NULL
                THEN identifier END AS identifier
        FROM efface.staged_rows
        WHERE batch = p_batch AND "row" > v_batch.accepted_row
        ORDER BY "row" LIMIT c_max_rows) items;
    IF v_row_count = 0 AND v_batch.accepted_count < v_batch.size THEN
        -- The journal ended inside this batch, so no caller was told that it was accepted.
        PERFORM efface._discard_identifiers(array_agg(identifier))
        FROM efface.staged_rows WHERE batch = p_batch;
        DELETE FROM efface.staged_rows WHERE batch = p_batch;
        DELETE FROM efface.file_rows WHERE batch = p_batch;
        DELETE FROM efface.batches WHERE number = p_batch;
        RETURN NULL;
    END IF;
    SELECT json_agg(items), coalesce(max("row"), v_batch.accepted_file_row)
    INTO v_file_rows, v_batch.accepted_file_row FROM (
        SELECT "row", ticket_id, result, detail, of_row FROM efface.file_rows
        WHERE batch = p_batch AND "row" > coalesce(v_batch.accepted_file_row, 0)
        ORDER BY "row" LIMIT c_max_rows) items;
    UPDATE efface.batches SET ticket = coalesce(ticket, efface._get_ledger_head()),
        accepted_row = v_batch.accepted_row, accepted_count = accepted_count + v_row_count,
        accepted_file_row = v_batch.accepted_file_row,
        is_accepted = accepted_count + v_row_count = size AND NOT EXISTS (
            SELECT FROM efface.file_rows
            WHERE batch = p_batch AND "row" > v_batch.accepted_file_row),
        processed_at = CASE WHEN isfinite(processed_at) THEN clock_timestamp() ELSE processed_at END
    WHERE number = p_batch RETURNING * INTO v_batch;
    PERFORM efface._record_entry('accept_batch', v_batch.tenant, ARRAY[v_batch.id], v_batch.actor,
        json_strip_nulls(json_build_object(
            'batch', v_batch, 'rows', v_rows, 'file_rows', v_file_rows,
            'identifiers', efface._dump_identifiers(v_identifiers))));
    RETURN v_batch.is_accepted;
END $$;

CREATE FUNCTION efface._replay_batch_acceptance(p_detail json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_batch efface.batches := json_populate_record(NULL::efface.batches, p_detail -> 'batch');
BEGIN
    INSERT INTO efface.batches OVERRIDING SYSTEM VALUE VALUES (v_batch.*)
    ON CONFLICT (id) DO UPDATE SET ticket = v_batch.ticket, accepted_row = v_batch.accepted_row,
        accepted_count = v_batch.accepted_count, is_accepted = v_batch.is_accepted,
        accepted_file_row = v_batch.accepted_file_row
    RETURNING number INTO v_batch.number;
    INSERT INTO efface.staged_rows
    SELECT v_batch.number, "row", digest, parent, received, law, extended, due, has_data, is_repeat,
        identifier
    FROM json_populate_recordset(NULL::efface.staged_rows, p_detail -> 'rows')
    ON CONFLICT DO NOTHING;
    INSERT INTO efface.file_rows
    SELECT v_batch.number, "row", ticket_id, result, detail, of_row
    FROM json_populate_recordset(NULL::efface.file_rows, p_detail -> 'file_rows')
    ON CONFLICT DO NOTHING;
    PERFORM efface._restore_identifiers(p_detail -> 'identifiers');
END $$;
