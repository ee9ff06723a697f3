-- Typed ids, the ids that stores emit for each other, and row counts by table.

ALTER TABLE efface.installation
    ADD subject_id_type text,            -- the type whose ids are digested without their type
    ADD was_id_type_qualified boolean NOT NULL DEFAULT false;  -- it once was digested with it

ALTER TABLE efface.connected_stores
    ADD matched_types text[] NOT NULL DEFAULT '{*}',  -- `*` for a store without an `id_type`
    ADD emitted_types text[] NOT NULL DEFAULT '{}',
    ADD group_name text;                 -- the same for stores that are erased in one transaction

ALTER TABLE efface.ledger DROP CONSTRAINT known_kind,
    ADD CONSTRAINT known_kind CHECK (kind IN (
        'forget_key', 'forget_scope', 'forget_subject', 'forget_tenant',
        'reinstate', 'hold', 'release', 'link', 'unlink', 'revoke_token',
        'add_store', 'drain_store', 'retire_store', 'destroy_store',
        'accept_batch', 'process_batch', 'set_clock', 'set_ttl', 'track', 'untrack', 'ack',
        'record_call', 'resolve', 'extend_hold'));

-- For an emitted id, `source` is the id that the forget or the hold named.
ALTER TABLE efface.fences ADD source uuid;
CREATE INDEX fences_by_source ON efface.fences (source) WHERE source IS NOT NULL;
ALTER TABLE efface.holds ADD source uuid;
CREATE INDEX holds_by_source ON efface.holds (source) WHERE source IS NOT NULL;

ALTER TABLE efface.outbox
    ADD awaits_ids boolean NOT NULL DEFAULT false,  -- the person's ids are not resolved yet
    ADD resolved_types text[],           -- the id types that the emitting stores were asked for
    ADD emitted_ids jsonb,               -- the type of each emitted digest in `subjects`
    ADD has_new_targets boolean NOT NULL DEFAULT false;  -- added since the worker may have read it

ALTER TABLE efface.acks ADD tables json;  -- the number of rows for each table and action

ALTER TABLE efface.acks DROP CONSTRAINT known_outcome, ADD CONSTRAINT known_outcome
    CHECK (outcome IN ('purged', 'skipped', 'retired', 'confirmed', 'retained', 'not_asked'));

-- Purges that a connected store may have committed, and has not acked.
CREATE TABLE efface.purge_attempts (
    instance integer NOT NULL,
    attempt uuid NOT NULL,
    positions bigint[] NOT NULL,
    tables json                          -- each request's row counts. Null until they are known
);
CREATE INDEX purge_attempts_by_instance ON efface.purge_attempts (instance);
