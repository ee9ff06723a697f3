-- Copies of a store that no scrub can reach, such as its WAL archive.
CREATE TABLE efface.external_copies (
    position bigint PRIMARY KEY,         -- of the ledger entry that recorded it
    instance integer NOT NULL,
    description text NOT NULL,
    started_at timestamptz NOT NULL,
    ended_at timestamptz                 -- when it was found to receive no more data
);
CREATE INDEX external_copies_by_instance ON efface.external_copies (instance);

ALTER TABLE efface.instances
    ADD external_retention interval,     -- how long its external copies keep data
    ADD unscanned_reason text;           -- why its last audit could not list its ids

ALTER TABLE efface.ledger DROP CONSTRAINT known_kind, ADD CONSTRAINT known_kind CHECK (kind IN (
    'forget_key', 'forget_scope', 'forget_subject', 'forget_tenant',
    'reinstate', 'hold', 'release', 'link', 'unlink', 'revoke_token',
    'add_store', 'drain_store', 'retire_store', 'destroy_store',
    'accept_batch', 'process_batch', 'set_clock', 'set_ttl', 'track', 'untrack', 'ack',
    'record_call', 'resolve', 'extend_hold', 'start_copy', 'end_copy', 'remove_copy'));
