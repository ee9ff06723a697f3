-- Batches, clocks, scope TTLs, references and connected stores' acks enter the ledger, so that a
-- restore replays them. `detail` is JSON of digests, numbers and codes, as text for hashing.
ALTER TABLE efface.ledger ADD detail text, DROP CONSTRAINT known_kind,
    ADD CONSTRAINT known_kind CHECK (kind IN (
        'forget_key', 'forget_scope', 'forget_subject', 'forget_tenant',
        'reinstate', 'hold', 'release', 'link', 'unlink', 'revoke_token',
        'add_store', 'drain_store', 'retire_store', 'destroy_store',
        'accept_batch', 'process_batch', 'set_clock', 'set_ttl', 'track', 'untrack', 'ack',
        'record_call'));

ALTER TABLE efface.batches
    ADD skips_covered boolean NOT NULL DEFAULT false,  -- skip rows that an earlier request covers
    ADD accepted_count integer NOT NULL DEFAULT 0,     -- rows copied to the ledger
    ADD accepted_row integer NOT NULL DEFAULT 0,       -- the last of those rows
    ADD is_accepted boolean NOT NULL DEFAULT false;
UPDATE efface.batches SET accepted_count = processed_count, accepted_row = processed_row,
    is_accepted = processed_count = size,
    ticket = coalesce(ticket, (SELECT max(position) FROM efface.batch_rows WHERE batch = number)),
    -- Recomputed totals also list the connected stores that did not scrub.
    totals = CASE WHEN NOT EXISTS (SELECT FROM efface.connected_stores) THEN totals END;
ALTER TABLE efface.staged_rows
    ADD has_data boolean,   -- a connected store has entries for this row
    ADD is_repeat boolean;  -- it repeats, without a plain id, a forget that such a store has acked
ALTER TABLE efface.batch_rows
    ADD covered boolean NOT NULL DEFAULT false,        -- not run: an earlier request covers it
    ADD has_data boolean NOT NULL DEFAULT false;       -- and its target has data again

ALTER TABLE efface.clocks ADD extended_late boolean NOT NULL DEFAULT false;

-- References tracked after the restored backup was taken. The ledger has only their digests.
CREATE TABLE efface.lost_references (generation bigint PRIMARY KEY);

-- The store acked this request before a restore.
ALTER TABLE efface.outbox ADD was_acked boolean NOT NULL DEFAULT false;

-- How a connected store removes entries. An ack has its own values once the store's have changed.
ALTER TABLE efface.instances ADD method text;
ALTER TABLE efface.acks ADD scrubs boolean, ADD method text, DROP CONSTRAINT known_outcome,
    ADD CONSTRAINT known_outcome
    CHECK (outcome IN ('purged', 'skipped', 'retired', 'confirmed', 'retained'));
