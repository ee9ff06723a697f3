-- Advisory locks, and the check that the database has been verified against the journal.
--
-- Lock order: global, tenant, keys, ledger. Each lock is acquired in an earlier statement than the
-- check that it guards, so that the check's snapshot is taken after the wait.

-- Changes when the server restarts, the ledger table is reloaded or the database is cloned. Each of
-- these may be a restore.
CREATE FUNCTION efface._get_database_epoch() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT extract(epoch FROM pg_postmaster_start_time())::text
        || '/' || pg_relation_filepath('efface.ledger')
$$;

CREATE FUNCTION efface._require_verified() RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM efface.installation
    WHERE singleton AND verified_epoch = efface._get_database_epoch();
    IF NOT FOUND THEN
        RAISE 'the database has not been compared with the journal' USING ERRCODE = 'EF001';
    END IF;
END $$;

CREATE FUNCTION efface._raise_invalid_input(p_message text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE '%', p_message USING ERRCODE = 'EF002';
END $$;

-- Exclusive for changes that affect every tenant: holds, slot assignments and journal replay.
CREATE FUNCTION efface._lock_global(p_exclusive boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM efface._raise_invalid_input(
            'Efface needs READ COMMITTED: an older snapshot could miss a fence');
    ELSIF p_exclusive THEN
        PERFORM pg_advisory_xact_lock(1162233345, 0);
    ELSE
        PERFORM pg_advisory_xact_lock_shared(1162233345, 0);
    END IF;
END $$;

-- Shared for writes and exclusive for forgets, which serialises forgets with writes.
CREATE FUNCTION efface._lock_tenant(p_tenant uuid, p_exclusive boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_global(false);
    IF p_exclusive THEN
        PERFORM pg_advisory_xact_lock(1162233346, uuid_hash(p_tenant));
    ELSE
        PERFORM pg_advisory_xact_lock_shared(1162233346, uuid_hash(p_tenant));
    END IF;
    PERFORM efface._require_verified();
END $$;

CREATE FUNCTION efface._lock_keys(p_keys uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1162233347, hash)
    FROM (SELECT DISTINCT uuid_hash(key) FROM unnest(p_keys) key ORDER BY 1) sorted (hash);
END $$;

-- Held until commit, so that positions are committed in order and without gaps.
CREATE FUNCTION efface._lock_ledger() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(1162233345, 1)
$$;

CREATE FUNCTION efface._lock_scrub_epochs() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(1162233345, 2)
$$;

-- A session lock, held by the instance's only worker.
CREATE FUNCTION efface.try_lock_instance(p_instance text) RETURNS boolean LANGUAGE sql AS $$
    SELECT pg_try_advisory_lock(1162233348, hashtext(p_instance))
$$;
