-- Validating and committing writes.

CREATE FUNCTION efface._append_distinct(p_digests uuid[], p_additions uuid[]) RETURNS uuid[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT p_digests || ARRAY (SELECT unnest(p_additions) EXCEPT SELECT unnest(p_digests))
$$;

DROP TYPE IF EXISTS efface.write_request;
CREATE TYPE efface.write_request AS (
    kind efface.generation_kind, key uuid, scope uuid, scope_number bigint,
    lineage_digests uuid[],       -- its own digests, without inherited ones
    source_digests uuid[],        -- of its sources' addresses, whether or not they exist
    source_keys uuid[],
    source_generations bigint[],  -- null for a key's latest generation
    expect bigint, ticket bigint, ttl double precision, has_ttl boolean,
    keeps_lineage boolean,        -- neither subjects nor sources were passed
    legacy_digests uuid[],        -- its subjects' digests in schema 5
    key_id bigint,
    subjects_generation bigint    -- with keeps_lineage: the generation whose subjects it lists
);

-- Returns the write's refusal code (null if it may commit) and its full lineage. The caller holds
-- the key's lock.
CREATE FUNCTION efface._validate_write(
    p_write efface.write_request, OUT refusal text, OUT lineage_digests uuid[]
) LANGUAGE plpgsql AS $$
DECLARE
    c_max_lineage_digests CONSTANT integer := 20000;
    v_inherited uuid[] := '{}';
    v_source_states text[];
    v_expected_state text;
    v_is_fenced boolean;
    v_min_ticket bigint;
BEGIN
    lineage_digests := p_write.lineage_digests;
    IF p_write.source_digests <> '{}' OR p_write.expect IS NOT NULL THEN
        WITH parents AS MATERIALIZED (
            SELECT dependency.is_source, g.lineage_digests,
                CASE WHEN g.id IS NULL THEN 'unknown'
                    ELSE efface._get_generation_state(g.id) END AS generation_state
            FROM (
                SELECT *, true FROM unnest(p_write.source_keys, p_write.source_generations)
                UNION ALL SELECT p_write.key, p_write.expect, false WHERE p_write.expect IS NOT NULL
            ) dependency (key, generation, is_source)
            LEFT JOIN LATERAL (
                SELECT id, p.lineage_digests FROM efface.generations p
                WHERE p.key = dependency.key AND id BETWEEN coalesce(dependency.generation, 0)
                    AND coalesce(dependency.generation, 9223372036854775807)
                ORDER BY id DESC LIMIT 1
            ) g ON true
        )
        SELECT
            ARRAY (
                SELECT generation_state FROM parents
                WHERE is_source OR generation_state = 'forgotten'),
            (SELECT generation_state FROM parents WHERE NOT is_source),
            ARRAY (
                SELECT unnest(parents.lineage_digests) FROM parents
                UNION SELECT unnest(p_write.source_digests))
        INTO v_source_states, v_expected_state, v_inherited;
        lineage_digests := efface._append_distinct(p_write.lineage_digests, v_inherited);
    END IF;

    -- A replica's source is live, so only the digests of its destination require a ticket.
    SELECT bool_or(reinstated IS NULL),
        max(reinstated) FILTER (WHERE p_write.kind <> 'replica' OR digest <> ALL (v_inherited))
    INTO v_is_fenced, v_min_ticket FROM efface.fences
    WHERE digest = ANY (_validate_write.lineage_digests);

    refusal := CASE
        WHEN v_is_fenced OR 'forgotten' = ANY (v_source_states) THEN 'forgotten'
        WHEN coalesce(p_write.ticket, 0) < v_min_ticket THEN 'needs_ticket'
        WHEN 'unknown' = ANY (v_source_states) THEN 'unknown_source'
        WHEN cardinality(lineage_digests) > c_max_lineage_digests THEN 'lineage_too_large'
        WHEN v_expected_state = 'expired' THEN 'expired'
        WHEN v_expected_state <> 'live' THEN 'conflict'
    END;
    IF refusal IS NULL AND p_write.ticket IS NOT NULL THEN
        refusal := CASE WHEN p_write.ticket > efface._get_ledger_head() THEN 'future_ticket' END;
    END IF;
    IF refusal IS NULL AND p_write.kind = 'replica' THEN
        SELECT 'occupied' INTO refusal FROM efface.records r
        WHERE r.key = p_write.key AND efface._get_generation_state(r.generation) = 'live'
            AND p_write.source_keys[1]
                IS DISTINCT FROM (SELECT origin FROM efface.generations WHERE id = r.generation);
    END IF;
END $$;

-- Whether every one of `p_writes` creates a new key, depends on nothing and has no fence in its
-- lineage. Such writes need no further validation. The caller holds their keys' locks.
CREATE FUNCTION efface._are_plain_inserts(p_writes efface.write_request[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    v_keys uuid[];
BEGIN
    SELECT array_agg(key) INTO v_keys FROM unnest(p_writes)
    HAVING count(DISTINCT key) = count(*) AND every(
        source_digests = '{}' AND legacy_digests = '{}'
        AND num_nonnulls(expect, ticket, subjects_generation) = 0);
    RETURN FOUND AND NOT EXISTS (SELECT FROM efface.records WHERE key = ANY (v_keys))
        AND NOT EXISTS (
            SELECT FROM efface.fences
            WHERE digest = ANY (ARRAY (SELECT unnest(lineage_digests) FROM unnest(p_writes))));
END $$;

-- Inserts writes that satisfy `_are_plain_inserts` with one statement. Returns their generations.
CREATE FUNCTION efface._insert_plain_writes(
    p_tenant uuid, p_writes efface.write_request[], p_ciphertexts bytea[], p_vectors bytea[]
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    v_generations bigint[];
BEGIN
    WITH writes AS MATERIALIZED (
        SELECT nextval('efface.generation_counter') AS generation,
            clock_timestamp() AS written_at, *
        FROM unnest(p_writes) WITH ORDINALITY
    ), new_generations AS (
        INSERT INTO efface.generations
        SELECT generation, scope_number, kind, key, NULL, cardinality(lineage_digests),
            lineage_digests, key_id
        FROM writes
    ), new_contents AS (
        INSERT INTO efface.contents
        SELECT generation, key_id, key, p_ciphertexts[ordinality], p_vectors[ordinality] FROM writes
    ), new_records AS (
        INSERT INTO efface.records
        -- In an array, since a scope's null TTL also overrides the default.
        SELECT generation, scope_number, written_at, written_at + make_interval(secs => (coalesce(
                (SELECT ARRAY[seconds] FROM efface.scope_ttls
                 WHERE scope = writes.scope AND NOT has_ttl),
                ARRAY[ttl]))[1]),
            kind, key, p_tenant
        FROM writes
    )
    SELECT array_agg(generation) INTO v_generations FROM writes;
    RETURN v_generations;
END $$;

-- Writes `p_rows` in order, and returns each row's generation or refusal code. Raises EF005 if a
-- row keeps the subjects of a record that the caller has not decrypted. `p_refused` lists keys
-- whose latest write was refused as forgotten: a write derived from one must not fall back to its
-- older generation.
CREATE FUNCTION efface.write(
    p_tenant uuid, p_rows jsonb, p_refused uuid[], p_ciphertexts bytea[], p_vectors bytea[]
) RETURNS TABLE (generation bigint, refusal text) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    v_rows efface.write_request[] :=
        ARRAY (SELECT w FROM jsonb_populate_recordset(NULL::efface.write_request, p_rows) w);
    v_write efface.write_request;
    v_lineage uuid[];
    v_previous bigint;
    v_previous_expiry timestamptz;
    v_replaced efface.generations;
    v_index integer := 0;
    v_ttl double precision;
    v_now timestamptz;
    v_written bigint[];
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    PERFORM efface._require_open_lease(min(key_id)) FROM unnest(v_rows);
    PERFORM efface._lock_keys(ARRAY (SELECT key FROM unnest(v_rows)));
    -- For a single row, the loop is faster.
    IF cardinality(v_rows) > 1 AND efface._are_plain_inserts(v_rows) THEN
        v_written := efface._insert_plain_writes(p_tenant, v_rows, p_ciphertexts, p_vectors);
        FOREACH generation IN ARRAY v_written LOOP
            RETURN NEXT;
        END LOOP;
        v_rows := '{}';
    END IF;
    FOREACH v_write IN ARRAY v_rows LOOP
        v_index := v_index + 1;
        -- The row lock blocks `sweep_expired` between the validation and the overwrite.
        SELECT r.generation, r.expires_at INTO v_previous, v_previous_expiry
        FROM efface.records r WHERE key = v_write.key FOR UPDATE;
        IF v_write.keeps_lineage AND v_previous IS NOT NULL THEN
            SELECT * INTO v_replaced FROM efface.generations
            WHERE id = v_previous AND NOT v_write.lineage_digests @> lineage_digests
                AND efface._get_generation_state(id) = 'live';
            IF FOUND THEN
                IF v_write.kind <> 'reference'
                    AND v_write.subjects_generation IS DISTINCT FROM v_previous
                    AND NOT v_write.lineage_digests
                        @> v_replaced.lineage_digests[:v_replaced.own_digest_count]
                THEN
                    RAISE 'the write needs the subjects of the live record' USING ERRCODE = 'EF005';
                END IF;
                v_write.lineage_digests := efface._append_distinct(v_write.lineage_digests,
                    v_replaced.lineage_digests[:v_replaced.own_digest_count]);
                v_write.source_digests := v_replaced.lineage_digests;
            END IF;
        END IF;
        -- Otherwise the ciphertext would list subjects that are not in the lineage.
        IF v_write.subjects_generation IS NOT NULL
            AND efface._get_generation_state(v_write.subjects_generation) <> 'live'
        THEN
            RAISE 'the write has the subjects of a retired record' USING ERRCODE = 'EF005';
        END IF;
        IF v_write.legacy_digests <> '{}' THEN
            v_write.lineage_digests := efface._append_distinct(v_write.lineage_digests, ARRAY (
                SELECT legacy_digest FROM unnest(v_write.legacy_digests) legacy_digest
                WHERE efface._has_ledger_state(legacy_digest)));
        END IF;
        SELECT * INTO refusal, v_lineage FROM efface._validate_write(v_write);
        IF v_write.source_keys && p_refused THEN
            SELECT CASE WHEN count(*) > 0 THEN 'forgotten' ELSE refusal END INTO refusal
            FROM unnest(v_write.source_keys, v_write.source_generations)
                source (key, source_generation)
            WHERE source_generation IS NULL AND key = ANY (p_refused);
        END IF;

        generation := NULL;
        IF refusal IS NULL THEN
            IF v_previous IS NOT NULL THEN
                PERFORM efface._retire_generations(ARRAY[v_previous], 'overwritten');
            END IF;
            SELECT seconds INTO v_ttl FROM efface.scope_ttls
            WHERE scope = v_write.scope AND NOT v_write.has_ttl;
            v_ttl := CASE WHEN FOUND THEN v_ttl ELSE v_write.ttl END;
            v_now := clock_timestamp();
            generation := nextval('efface.generation_counter');
            INSERT INTO efface.generations VALUES (
                write.generation, v_write.scope_number, v_write.kind, v_write.key,
                CASE WHEN v_write.kind = 'replica' THEN v_write.source_keys[1] END,
                cardinality(v_write.lineage_digests), v_lineage, v_write.key_id);
            INSERT INTO efface.contents VALUES (
                write.generation, v_write.key_id, v_write.key, p_ciphertexts[v_index],
                p_vectors[v_index]);
            INSERT INTO efface.records VALUES (
                write.generation, v_write.scope_number, v_now,
                CASE WHEN v_write.expect IS NOT NULL AND NOT v_write.has_ttl THEN v_previous_expiry
                    ELSE v_now + make_interval(secs => v_ttl) END,
                v_write.kind, v_write.key, p_tenant);
            v_written := v_written || generation;
            p_refused := array_remove(p_refused, v_write.key);
        ELSIF refusal IN ('forgotten', 'needs_ticket') THEN
            p_refused := p_refused || v_write.key;
        END IF;
        RETURN NEXT;
    END LOOP;

    IF v_written IS NOT NULL THEN
        PERFORM efface._enqueue_tasks('index', v_written);
        PERFORM efface.register_tenant(p_tenant);
    END IF;
END $$;
