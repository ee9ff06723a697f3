-- Erasing mentions. In the transaction of a forget, and before it, the subject's digest is added to
-- their lineage. The forget, holds, releases and replays then treat them as the subject's records.

-- The generations of `p_key`, and those derived from it, that predate any overwrite of the scanned
-- `p_generation`. A later generation has other contents.
CREATE FUNCTION efface._find_mention_lineage(p_key uuid, p_generation bigint)
RETURNS SETOF efface.generations LANGUAGE sql STABLE AS $$
    SELECT * FROM (
        SELECT * FROM efface.generations WHERE lineage_digests @> ARRAY[p_key] OFFSET 0) g
    WHERE id < coalesce(
        (SELECT min(id) FROM efface.generations WHERE key = p_key AND id > p_generation),
        9223372036854775807)
$$;

-- `p_mentions` has the arrays `keys` and `generations`.
CREATE FUNCTION efface._parse_mentions(p_mentions json)
RETURNS TABLE (key uuid, generation bigint) LANGUAGE sql IMMUTABLE AS $$
    SELECT unnest(keys), unnest(generations)
    FROM json_to_record(p_mentions) mentions (keys uuid[], generations bigint[])
$$;

CREATE FUNCTION efface._apply_mention_tags(p_subject uuid, p_mentions json) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE efface.generations SET lineage_digests = lineage_digests || p_subject
    WHERE p_subject <> ALL (lineage_digests) AND id = ANY (ARRAY (
        SELECT g.id FROM efface._parse_mentions(p_mentions) mention,
            efface._find_mention_lineage(mention.key, mention.generation) g));
END $$;

-- Tags the `mentions` of `subject`, and returns the `p_repeats` of the forget that must follow. It
-- raises EF014 if one of their keys was written after `horizon`, which may be null. It is strict,
-- so a forget without mentions does not call it.
CREATE FUNCTION efface.tag_mentions(p_call json) RETURNS uuid[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    v_call record;
BEGIN
    SELECT * INTO v_call FROM json_to_record(p_call)
        fields (tenant uuid, subject uuid, actor text, horizon bigint, mentions json);
    PERFORM efface._lock_tenant(v_call.tenant, true);
    IF EXISTS (
        SELECT FROM efface._parse_mentions(v_call.mentions) mention, LATERAL (
            SELECT FROM efface.generations WHERE key = mention.key AND id > v_call.horizon OFFSET 0
        ) overwrite)
    THEN
        RAISE 'a record was written after the scan' USING ERRCODE = 'EF014';
    END IF;
    PERFORM efface._append_and_apply_entry('tag_mentions', v_call.tenant, ARRAY[v_call.subject],
        NULL, NULL, v_call.actor, v_call.mentions);
    RETURN ARRAY[v_call.subject];
END $$;

-- `p_rows` has the `subject`, `keys` and `generations` of each row of the batch with this id. They
-- are staged before their batch, so that no row can be fenced without them.
CREATE FUNCTION efface.stage_mentions(p_tenant uuid, p_batch uuid, p_rows json, p_actor text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    -- Rows remain if their batch was never staged, or did not run them.
    DELETE FROM efface.staged_mentions m
    WHERE staged_at < now() - interval '1 day' AND NOT EXISTS (
        SELECT FROM efface.batches WHERE id = m.batch AND finished_at IS NULL OFFSET 0);
    PERFORM efface._append_and_apply_entry(
        'stage_mentions', p_tenant, ARRAY[p_batch], NULL, NULL, p_actor, p_rows);
END $$;

CREATE FUNCTION efface._apply_mention_entry(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF p_entry.kind = 'tag_mentions' THEN
        PERFORM efface._apply_mention_tags(p_entry.digests[1], p_entry.detail::json);
    ELSE
        INSERT INTO efface.staged_mentions
        SELECT p_entry.digests[1], subject, keys, generations, clock_timestamp()
        FROM json_populate_recordset(NULL::efface.staged_mentions, p_entry.detail::json)
        ON CONFLICT (batch, subject) DO UPDATE
        SET keys = excluded.keys, generations = excluded.generations;
    END IF;
END $$;

-- Tags the staged mentions of those of `p_digests` that have some, and returns those digests.
CREATE FUNCTION efface._tag_staged_mentions(p_batch efface.batches, p_digests uuid[])
RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    v_staged efface.staged_mentions;
    v_subjects uuid[] := '{}';
BEGIN
    FOR v_staged IN
        DELETE FROM efface.staged_mentions WHERE batch = p_batch.id AND subject = ANY (p_digests)
        RETURNING *
    LOOP
        PERFORM efface._append_and_apply_entry(
            'tag_mentions', p_batch.tenant, ARRAY[v_staged.subject], NULL, NULL, p_batch.actor,
            json_build_object('keys', v_staged.keys, 'generations', v_staged.generations));
        v_subjects := v_subjects || v_staged.subject;
    END LOOP;
    RETURN v_subjects;
END $$;
