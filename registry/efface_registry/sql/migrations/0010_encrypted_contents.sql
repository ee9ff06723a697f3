-- Contents become ciphertext in one table. The tables of the schema efface_buckets keep their
-- plaintext until the client has encrypted them, and nothing is served while that schema exists.

DROP TYPE efface.contents;
CREATE TABLE efface.contents (
    generation bigint PRIMARY KEY,
    key_id bigint NOT NULL,
    digest uuid NOT NULL,                -- with key_id, the associated data of both ciphertexts
    ciphertext bytea NOT NULL,           -- of the scope, key, subjects and value
    vector bytea
) WITH (toast_tuple_target = 8160);
-- Ciphertext neither compresses nor has useful statistics.
ALTER TABLE efface.contents
    ALTER ciphertext SET STORAGE EXTERNAL, ALTER ciphertext SET STATISTICS 0,
    ALTER vector SET STORAGE EXTERNAL, ALTER vector SET STATISTICS 0;

ALTER TABLE efface.generations DROP bucket, ADD key_id bigint;
CREATE UNIQUE INDEX generations_by_key_id ON efface.generations (key_id) WHERE key_id IS NOT NULL;
ALTER TABLE efface.records DROP bucket;
ALTER TABLE efface.targets DROP buckets;
DROP TABLE efface.buckets;

-- The record had expired when a restart or restore was detected. At a later recovery point its
-- expiry may have been extended, so its key stays until the tombstone is collected.
ALTER TABLE efface.tombstones ADD retains_key boolean NOT NULL DEFAULT false;

ALTER TABLE efface.installation DROP bucket_bytes, DROP checked_generation,
    ADD keyring_id uuid,
    ADD key_epoch text,                  -- the database epoch in which the open leases were granted
    ADD key_epoch_at timestamptz,
    ADD closed_key_id bigint NOT NULL DEFAULT 0,  -- no write can commit with a lower key id
    ADD encrypted_at timestamptz;        -- when the plaintext of schema 5 was encrypted

-- Writers lease key ids in blocks. Sequences are visible at every isolation level.
CREATE SEQUENCE efface.key_block_counter;
CREATE SEQUENCE efface.min_open_key_id;
CREATE TABLE efface.key_leases (first_key_id bigint PRIMARY KEY);

-- Key ids that may have been used after the recovery point of a restore.
CREATE TABLE efface.unknown_keys (
    first_key_id bigint, end_key_id bigint PRIMARY KEY, found_at timestamptz NOT NULL
);

-- Keys to destroy whose generations are not targets, since their contents are already deleted.
CREATE TABLE efface.key_destructions (
    position bigint,                     -- null unless a request destroys them
    scrub_epoch bigint,
    key_ids int8multirange NOT NULL,
    key_count integer NOT NULL DEFAULT 0
);
CREATE INDEX key_destructions_by_request ON efface.key_destructions (position)
    WHERE scrub_epoch IS NULL;
CREATE INDEX key_destructions_by_scrub_epoch ON efface.key_destructions (scrub_epoch)
    WHERE scrub_epoch IS NOT NULL;

CREATE TABLE efface.keyring_backups (directory text PRIMARY KEY, started_at timestamptz NOT NULL);

ALTER TABLE efface.instances DROP CONSTRAINT known_role,
    ADD CONSTRAINT known_role
        CHECK (role IN ('primary', 'index', 'replica', 'connected', 'keyring')),
    ADD swept_key_id bigint NOT NULL DEFAULT 0;  -- a keyring has destroyed the unused ids below it

-- Replica stores hold plaintext, and are filled again. Their earlier acks keep their method.
UPDATE efface.acks SET method = 'overwritten'
WHERE outcome = 'purged' AND instance IN (SELECT id FROM efface.instances WHERE role = 'replica');
UPDATE efface.instances SET rebuild = true, method = 'key_destroyed' WHERE role = 'replica';
