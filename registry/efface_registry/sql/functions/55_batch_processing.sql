-- Processing an accepted batch: any process passes its staged rows to `efface.forget` in short
-- chunks.

-- Backpressure: the watermark waits for every processed row, so a batch stays only just ahead of
-- the stores. Stopped and connected stores are ignored, because fencing has priority.
CREATE FUNCTION efface._are_stores_lagging() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (
        SELECT FROM efface.instances i
        WHERE retired_at IS NULL AND role <> 'connected' AND acked_at > now() - interval '2 s'
            AND EXISTS (
                SELECT FROM efface.outbox WHERE instance = i.id AND attempts = 0 OFFSET 500))
$$;

-- Starts the clocks of the rows up to `p_last_row`, and deletes them from efface.staged_rows.
CREATE FUNCTION efface._finish_chunk(p_batch efface.batches, p_last_row integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_row_count integer;
BEGIN
    PERFORM efface._merge_clock(
        (SELECT position FROM efface.batch_rows WHERE batch = p_batch.number AND "row" = i."row"),
        received, law, extended, due)
    FROM efface.staged_rows i
    WHERE batch = p_batch.number AND "row" > p_batch.processed_row AND "row" <= p_last_row
        AND received IS NOT NULL;
    DELETE FROM efface.staged_rows
    WHERE batch = p_batch.number AND "row" > p_batch.processed_row AND "row" <= p_last_row;
    GET DIAGNOSTICS v_row_count = ROW_COUNT;
    UPDATE efface.batches
    SET processed_count = processed_count + v_row_count, processed_row = p_last_row,
        processed_at = CASE WHEN isfinite(processed_at) THEN clock_timestamp() ELSE processed_at END
    WHERE number = p_batch.number;
END $$;

-- The chunk's forgets precede this entry in the ledger, so each row's request is its fence's.
CREATE FUNCTION efface._replay_batch_chunk(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_detail jsonb := p_entry.detail::jsonb;
    v_last_row integer := v_detail ->> 'last_row';
    v_batch efface.batches;
BEGIN
    SELECT * INTO STRICT v_batch FROM efface.batches WHERE id = p_entry.digests[1];
    INSERT INTO efface.batch_rows
    SELECT v_batch.number, (
            SELECT max(position) FROM efface.fences
            WHERE digest = ANY (efface._get_subject_forms(i.digest))),
        "row", v_detail -> 'replayed' @> to_jsonb("row"),
        v_detail -> 'reinstated' @> to_jsonb("row"),
        v_detail -> 'covered' @> to_jsonb("row"), v_detail -> 'has_data' @> to_jsonb("row")
    FROM efface.staged_rows i
    WHERE batch = v_batch.number AND "row" > v_batch.processed_row AND "row" <= v_last_row;
    PERFORM efface._finish_chunk(v_batch, v_last_row);
END $$;

-- Processes the next chunk, unless the stores are lagging. `last_position` is null if it did
-- nothing. `size` is 0 while the batch waits, and null if there is no such batch.
CREATE FUNCTION efface.process_batch_chunk(
    p_batch bigint, OUT processed_count integer, OUT size integer, OUT last_position bigint
) LANGUAGE plpgsql AS $$
DECLARE
    c_chunk_size CONSTANT integer := 100;  -- The tenant's writes wait for one chunk.
    v_batch efface.batches;
    v_chunk efface.staged_rows[];
    v_last_row integer;
    v_group record;
BEGIN
    PERFORM efface._require_verified();
    SELECT * INTO v_batch FROM efface.batches WHERE number = p_batch;
    processed_count := v_batch.processed_count;
    size := v_batch.size;
    IF NOT v_batch.is_accepted THEN
        PERFORM efface.accept_batch(p_batch);
        last_position := efface._get_ledger_head();
        RETURN;
    ELSIF efface._get_waiting_status(v_batch) IS NOT NULL THEN
        size := 0;
        RETURN;
    ELSIF size IS NULL OR processed_count = size
        OR size > c_chunk_size AND efface._are_stores_lagging()
    THEN
        RETURN;
    END IF;
    PERFORM efface._lock_tenant(v_batch.tenant, true);
    SELECT * INTO v_batch FROM efface.batches WHERE number = p_batch;
    v_chunk := ARRAY (
        SELECT i FROM efface.staged_rows i WHERE batch = p_batch AND "row" > v_batch.processed_row
        ORDER BY "row" LIMIT c_chunk_size);
    processed_count := v_batch.processed_count + cardinality(v_chunk);
    IF processed_count = v_batch.processed_count THEN
        RETURN;
    END IF;
    v_last_row := (v_chunk[cardinality(v_chunk)])."row";

    -- A reinstatement after the batch's ticket takes precedence, as it would if the batch had been
    -- processed at once. A plain id that was stored for the row remains until a later forget.
    INSERT INTO efface.batch_rows
    SELECT p_batch, f.position, c."row", true, true
    FROM unnest(v_chunk) c, LATERAL (
        SELECT position FROM efface.fences
        WHERE digest = c.digest AND reinstated > v_batch.ticket OFFSET 0) f;
    IF v_batch.skips_covered THEN
        INSERT INTO efface.batch_rows AS r
        SELECT p_batch, fence.position, c."row", true, fence.reinstated IS NOT NULL, true,
            coalesce(c.has_data, false)
                OR fence.reinstated IS NOT NULL AND efface._has_live_records(c.digest)
        FROM unnest(v_chunk) c, efface._find_covering_fence(c.digest, c.received) fence
        WHERE fence.position IS NOT NULL
        ON CONFLICT (batch, "row") DO UPDATE SET covered = true, has_data = excluded.has_data;
    END IF;
    IF v_batch.needs_approval OR v_batch.starts_at IS NOT NULL THEN
        PERFORM efface._share_identifiers(v_chunk);
    END IF;
    FOR v_group IN
        -- A digest's last byte is its kind.
        SELECT (ARRAY['forget_tenant', 'forget_scope', 'forget_key', 'forget_subject'])[
                get_byte(uuid_send(digest), 15)] AS kind,
            array_agg("row" ORDER BY "row") AS numbers, array_agg(digest ORDER BY "row") AS digests,
            array_agg(parent ORDER BY "row") AS parents,
            coalesce(array_agg(digest) FILTER (WHERE is_repeat), '{}') AS repeats
        FROM unnest(v_chunk) WHERE "row" <> ALL (ARRAY (
            SELECT "row" FROM efface.batch_rows
            WHERE batch = p_batch AND "row" > v_batch.processed_row))
        GROUP BY 1 ORDER BY 1
    LOOP
        INSERT INTO efface.batch_rows
        SELECT p_batch, f.position, v_group.numbers[f.ordinality], f.replayed, false
        FROM efface.forget(
            v_batch.tenant, NULL, v_group.kind, v_group.digests, v_group.parents, NULL,
            v_batch.reason, v_batch.actor, v_group.repeats
                || efface._tag_staged_mentions(v_batch, v_group.digests)
        ) WITH ORDINALITY f;
    END LOOP;
    PERFORM efface._record_entry(
        'process_batch', v_batch.tenant, ARRAY[v_batch.id], v_batch.actor, json_build_object(
            'last_row', v_last_row,
            'replayed', coalesce(array_agg("row") FILTER (WHERE replayed), '{}'),
            'reinstated', coalesce(array_agg("row") FILTER (WHERE reinstated), '{}'),
            'covered', coalesce(array_agg("row") FILTER (WHERE covered), '{}'),
            'has_data', coalesce(array_agg("row") FILTER (WHERE has_data), '{}')))
    FROM efface.batch_rows WHERE batch = p_batch AND "row" > v_batch.processed_row;
    PERFORM efface._finish_chunk(v_batch, v_last_row);
    last_position := efface._get_ledger_head();
END $$;

-- Runnable batches that no process has advanced in the last 2 seconds.
CREATE FUNCTION efface.find_idle_batches() RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    SELECT number FROM efface.batches b
    WHERE finished_at IS NULL AND efface._get_runnable_time(b) <= now()
        AND (processed_count < size OR NOT is_accepted)
        AND processed_at < now() - interval '2 s'
    ORDER BY number + 0
$$;

-- Whether the request can still advance: it is not scrubbed, held or stalled.
CREATE FUNCTION efface._is_in_progress(p_position bigint) RETURNS boolean LANGUAGE sql AS $$
    SELECT efface.filter_unfinished_requests(ARRAY[p_position], true) <> '{}'
        AND NOT (efface.get_receipt(p_position) ->> 'stalled')::boolean
$$;

-- Any request of the batch that is in progress. The last rows are the most likely, so they come
-- first.
CREATE FUNCTION efface._find_pending_request(p_batch bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_position bigint;
BEGIN
    FOR v_position IN
        SELECT position FROM efface.batch_rows b WHERE batch = p_batch AND (
            SELECT held > 0 OR scrubbed_at IS NULL FROM efface.requests WHERE position = b.position)
        ORDER BY "row" DESC
    LOOP
        IF efface._is_in_progress(v_position) THEN
            RETURN v_position;
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION efface.finish_batches(p_call_back boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_batch efface.batches;
BEGIN
    PERFORM efface._require_verified();
    FOR v_batch IN SELECT * FROM efface.batches b
        WHERE finished_at IS NULL AND efface._get_runnable_time(b) <= now()
            AND processed_count = size AND is_accepted
        ORDER BY number + 0
    LOOP
        -- A processor can take weeks to confirm, so skip the scan while that request is pending.
        CONTINUE WHEN v_batch.pending_position IS NOT NULL
            AND efface._is_in_progress(v_batch.pending_position);
        v_batch.pending_position := efface._find_pending_request(v_batch.number);
        IF v_batch.pending_position IS NOT NULL THEN
            UPDATE efface.batches SET pending_position = v_batch.pending_position
            WHERE number = v_batch.number;
            CONTINUE;
        END IF;
        v_batch.totals := efface._get_batch_totals(v_batch.number);
        UPDATE efface.batches SET finished_at = clock_timestamp(),
            totals = CASE WHEN (v_batch.totals ->> 'scrubbed')::integer = size
                THEN v_batch.totals END,
            callback_at = CASE WHEN p_call_back AND source IN ('job', 'transaction') THEN now() END
        WHERE number = v_batch.number AND finished_at IS NULL;
    END LOOP;
END $$;
