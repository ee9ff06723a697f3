-- Scheduling rebuilds of generations_by_mark (the lineage index), which retains the keys of
-- collected generations.

-- True once about half of the index is dead. A rebuild blocks scrubbing, so above 100 million rows
-- the operator schedules it.
CREATE FUNCTION efface.is_lineage_index_bloated() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT collected_count > greatest(reltuples, 10000) AND reltuples < 100e6
    FROM efface.lineage_index_stats, pg_class
    WHERE singleton AND oid = 'efface.generations'::regclass
$$;

-- Takes a session lock, so that only one scheduler rebuilds the index.
CREATE FUNCTION efface.claim_lineage_index_rebuild() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_lock(1162233345, 9) THEN
        RETURN false;
    END IF;
    RETURN efface.is_lineage_index_bloated();
END $$;
