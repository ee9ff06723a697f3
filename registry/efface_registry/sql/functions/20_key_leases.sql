-- Leases of key ids. A write that rolls back leaves ciphertext that no generation references, so
-- each scrub closes all leases, and the keyring destroys the ids that they left unused.

CREATE FUNCTION efface._get_key_block_size() RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT 256::bigint
$$;

CREATE FUNCTION efface._get_next_key_id() RETURNS bigint LANGUAGE sql AS $$
    SELECT (last_value + 1) * efface._get_key_block_size() FROM efface.key_block_counter
$$;

CREATE FUNCTION efface._lock_lease_closing() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(1162233345, 3)
$$;

-- Every transaction that stores ciphertext holds this lock. It is never taken exclusively: it only
-- shows in pg_locks which transactions a scrub must wait for.
CREATE FUNCTION efface._lock_key_leases() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock_shared(1162233345, 4)
$$;

-- A prepared transaction has no process, and its virtual id changes.
CREATE FUNCTION efface.list_lease_holders() RETURNS text[] LANGUAGE sql AS $$
    SELECT ARRAY (
        SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END FROM pg_locks
        WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (1162233345, 4, 2)
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
$$;

-- Returns blocks with at least `p_count` ids in all. The insert makes the commit wait for the WAL,
-- so that no crash can grant a block twice.
CREATE FUNCTION efface.lease_key_ids(p_count integer)
RETURNS TABLE (first_key_id bigint, end_key_id bigint) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM efface.installation WHERE singleton AND key_epoch = efface._get_database_epoch();
    IF NOT FOUND THEN
        RAISE 'the database has restarted' USING ERRCODE = 'EF001';
    END IF;
    RETURN QUERY
    INSERT INTO efface.key_leases AS lease
    SELECT nextval('efface.key_block_counter') * efface._get_key_block_size()
    FROM generate_series(1, p_count, efface._get_key_block_size())
    RETURNING lease.first_key_id, lease.first_key_id + efface._get_key_block_size();
END $$;

-- Keeps the leases that are granted from now on valid for this transaction, which scrubs wait for.
-- An application may call it, and needs only USAGE on the schema.
CREATE FUNCTION efface.pin_key_leases() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT efface._lock_key_leases();
    SELECT set_config('efface.pinned_key_id', efface._get_next_key_id()::text, true);
$$;

-- Raises EF004 unless the lease of `p_key_id` is open. The lock precedes the check, so a scrub that
-- closes the lease afterwards waits for this transaction.
CREATE FUNCTION efface._require_open_lease(p_key_id bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_key_leases();
    IF p_key_id < least(
        (SELECT last_value FROM efface.min_open_key_id),
        nullif(current_setting('efface.pinned_key_id', true), '')::bigint)
    THEN
        RAISE 'the lease of key ids is closed' USING ERRCODE = 'EF004';
    END IF;
END $$;

-- Closes every lease. Once `holders` have ended, no write can commit below `closed_key_id`.
CREATE FUNCTION efface.close_key_leases(OUT closed_key_id bigint, OUT holders text[])
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    PERFORM efface._lock_lease_closing();
    closed_key_id := efface._get_next_key_id();
    holders := '{}';
    IF closed_key_id > (SELECT config.closed_key_id FROM efface.installation config WHERE singleton)
    THEN
        PERFORM setval('efface.min_open_key_id', closed_key_id);
        holders := efface.list_lease_holders();
    END IF;
END $$;

-- Records the result of `close_key_leases`, after its holders have ended.
CREATE FUNCTION efface.record_closed_leases(p_instance integer, p_closed_key_id bigint)
RETURNS void LANGUAGE sql AS $$
    UPDATE efface.installation SET closed_key_id = p_closed_key_id
    WHERE singleton AND closed_key_id < p_closed_key_id;
    DELETE FROM efface.key_leases WHERE first_key_id < p_closed_key_id;
$$;

-- A restart may be a restore, after which any id that was not closed may belong to a record at a
-- later recovery point. Those ids become unknown, and the counter jumps to 16 times the
-- microseconds since 2026, which exceeds every id used before. That also closes all leases.
CREATE FUNCTION efface._start_key_epoch() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_config efface.installation;
    v_clock_block bigint :=
        extract(epoch FROM clock_timestamp() - '2026-01-01Z') * 16e6 / efface._get_key_block_size();
BEGIN
    PERFORM efface._lock_lease_closing();
    SELECT * INTO v_config FROM efface.installation WHERE singleton FOR UPDATE;
    IF v_config.key_epoch = efface._get_database_epoch() THEN
        RETURN;
    END IF;
    PERFORM setval('efface.key_block_counter', greatest(last_value + 1, v_clock_block))
    FROM efface.key_block_counter;
    PERFORM setval('efface.min_open_key_id', efface._get_next_key_id());
    INSERT INTO efface.unknown_keys
    VALUES (v_config.closed_key_id, efface._get_next_key_id(), now());
    UPDATE efface.installation SET key_epoch = efface._get_database_epoch(), key_epoch_at = now(),
        closed_key_id = efface._get_next_key_id()
    WHERE singleton;
END $$;

-- Binds the registry to its keyring. No earlier database can have used a keyring that `p_is_new`.
CREATE FUNCTION efface.bind_keyring(p_keyring_id uuid, p_is_new boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._start_key_epoch();
    UPDATE efface.installation SET keyring_id = p_keyring_id WHERE singleton AND keyring_id IS NULL;
    IF FOUND AND p_is_new THEN
        DELETE FROM efface.unknown_keys WHERE end_key_id > 0;
    END IF;
END $$;
