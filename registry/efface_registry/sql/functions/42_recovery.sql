-- Detecting a restore, replaying the journal, and marking the database as verified.

-- Applies the entries that the database lacks. Each must reproduce its original hash, unless
-- `p_append` allows appending to a chain that has diverged.
CREATE FUNCTION efface.replay_entries(p_entries jsonb, p_append boolean) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    v_journal_entry efface.ledger;
    v_entry efface.ledger;
    v_applied_count integer := 0;
BEGIN
    PERFORM efface._lock_global(true);
    FOR v_journal_entry IN SELECT * FROM jsonb_populate_recordset(NULL::efface.ledger, p_entries)
    LOOP
        SELECT * INTO v_entry FROM efface.ledger WHERE id = v_journal_entry.id;
        IF NOT FOUND THEN
            v_entry := efface._append_entry(v_journal_entry);
            PERFORM efface._apply_entry(v_entry);
            -- A refused job is recorded under whichever tenant it named.
            PERFORM efface.register_tenant(v_entry.tenant)
            WHERE v_entry.tenant IS NOT NULL AND v_entry.kind <> 'accept_batch';
            -- Dispatch now: a later entry may retire a store, whose ack would appear to be the
            -- last.
            PERFORM efface._dispatch_requests(ARRAY[v_entry.position]);
            v_applied_count := v_applied_count + 1;
        END IF;
        IF v_entry.hash <> v_journal_entry.hash AND NOT p_append THEN
            RAISE 'The database''s ledger differs from these entries at position %. If it has gone '
                'on since a restore, see `efface ledger replay --help`', v_journal_entry.position
                USING ERRCODE = 'EF003';
        END IF;
    END LOOP;
    -- A rollback without a restart, such as a virtual machine's, has also rewound the key ids.
    IF v_applied_count > 0 THEN
        UPDATE efface.installation SET key_epoch = NULL WHERE singleton;
        PERFORM efface._start_key_epoch() FROM efface.installation
        WHERE singleton AND verified_epoch = efface._get_database_epoch();
    END IF;
    RETURN v_applied_count;
END $$;

-- Marks the database as unverified if it lacks the journal entry with the id `p_entry`.
CREATE FUNCTION efface.detect_restore(p_entry uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM efface.ledger WHERE id = p_entry) THEN
        UPDATE efface.installation SET verified_epoch = 'behind a journal'
        WHERE singleton AND verified_epoch = efface._get_database_epoch();
    END IF;
END $$;

-- Marks `p_database_epoch` as verified. After a restore, stores may contain generations that the
-- database lacks, so the counter jumps to the microseconds since 2026, which exceeds every value
-- used before. Batch numbers jump likewise.
CREATE FUNCTION efface.mark_verified(p_database_epoch text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_microseconds bigint := extract(epoch FROM now() - '2026-01-01Z') * 1e6;
BEGIN
    PERFORM efface._lock_global(true);
    UPDATE efface.installation SET verified_epoch = p_database_epoch
    WHERE singleton AND verified_epoch IS DISTINCT FROM p_database_epoch;
    IF FOUND THEN
        PERFORM efface._start_key_epoch();
        PERFORM setval('efface.generation_counter', greatest(last_value + 1, v_microseconds))
        FROM efface.generation_counter;
        PERFORM setval(pg_get_serial_sequence('efface.batches', 'number'),
            greatest(max(number), v_microseconds))
        FROM efface.batches;
    END IF;
END $$;
