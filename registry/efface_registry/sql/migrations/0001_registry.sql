-- Only the buckets contain personal data. Every other table contains digests and numbers.
-- Migration 0006 renames many of the tables and columns of migrations 0001 to 0005.

CREATE TABLE efface.installation (
    single boolean PRIMARY KEY DEFAULT true CONSTRAINT one_row CHECK (single),
    key_check uuid,                      -- a keyed digest of a constant, to detect a wrong key
    verified_for text,                   -- the database epoch last verified against a journal
    dimension integer,
    model text,                          -- set by the first text that is embedded
    bucket_bytes bigint NOT NULL DEFAULT 3145728,
    checked_generation bigint NOT NULL DEFAULT 0,  -- searched this far for rolled-back writes
    round bigint NOT NULL DEFAULT 0,     -- the latest scrub epoch
    round_opened_at timestamptz NOT NULL DEFAULT now(),
    routine_scrub_at timestamptz NOT NULL DEFAULT now(),
    audit bigint NOT NULL DEFAULT 0,     -- the newest audit
    audit_opened_at timestamptz NOT NULL DEFAULT now(),
    repair_audit bigint NOT NULL DEFAULT 0         -- the newest audit that also repairs
);
INSERT INTO efface.installation DEFAULT VALUES;

-- Records ----------------------------------------------------------------------------------------

-- Contents live in many small tables of this shape, efface_buckets.bucket_N, because removing
-- bytes means rewriting a table, and a small one is locked only briefly.
CREATE SCHEMA efface_buckets;
CREATE TYPE efface.contents AS (
    generation bigint, scope text, key text, subjects text, value text, vector bytea
);
CREATE TABLE efface.buckets (
    id integer PRIMARY KEY,
    filled boolean NOT NULL DEFAULT false,
    checked boolean NOT NULL DEFAULT false     -- filled, and known to hold no rolled-back write
);
CREATE INDEX buckets_with_room ON efface.buckets (id) WHERE NOT filled;

-- A reference is an identifier that a connected store needs: it is purged, but never read.
CREATE TYPE efface.generation_kind AS ENUM ('record', 'replica', 'reference');
CREATE SEQUENCE efface.generation_counter;

-- Every accepted write, from before any store can hold it until its tombstone is collected.
CREATE TABLE efface.generations (
    id bigint PRIMARY KEY,
    scope bigint NOT NULL,
    bucket integer NOT NULL,
    kind efface.generation_kind NOT NULL,
    key uuid NOT NULL,
    origin uuid,                         -- the key that a replica was copied from
    own_marks smallint NOT NULL,         -- the number of leading digests that are not inherited
    marks uuid[] NOT NULL
);
-- A plan made while a table is nearly empty may scan a whole index for its second column, and is
-- kept as the table fills. So such indexes have a condition that only their own queries imply.
CREATE INDEX generations_by_key ON efface.generations (key, id) WHERE key IS NOT NULL;
-- With fastupdate, every forget would scan the list of recent writes.
CREATE INDEX generations_by_mark ON efface.generations USING gin (marks) WITH (fastupdate = off);

-- The current generation of each key. Nothing is readable without a row here.
CREATE TABLE efface.records (
    generation bigint PRIMARY KEY,
    scope bigint NOT NULL,
    written_at timestamptz NOT NULL,
    expires_at timestamptz,
    bucket integer NOT NULL,
    kind efface.generation_kind NOT NULL,
    key uuid NOT NULL CONSTRAINT one_record_a_key UNIQUE,
    tenant uuid NOT NULL
);
CREATE INDEX records_by_scope ON efface.records (scope, generation) WHERE scope IS NOT NULL;
CREATE INDEX records_by_tenant ON efface.records (tenant, scope) WHERE tenant IS NOT NULL;
CREATE INDEX records_by_expiry ON efface.records (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE efface.scope_ttls (scope uuid PRIMARY KEY, seconds double precision);

-- Retired generations. One that was live when it was forgotten gets its tombstone only when it
-- is cleared, which keeps that work out of the forget's lock.
CREATE TYPE efface.cause AS ENUM ('expired', 'overwritten', 'deleted', 'forgotten');
CREATE TYPE efface.tombstone_state AS ENUM ('held', 'purging', 'scrubbing', 'cleared');
CREATE TABLE efface.tombstones (
    generation bigint PRIMARY KEY,
    retired_at timestamptz NOT NULL,
    cause efface.cause NOT NULL,
    state efface.tombstone_state NOT NULL,
    routine boolean NOT NULL DEFAULT false     -- its purge went through the backlog
);
CREATE INDEX tombstones_purging ON efface.tombstones (generation) WHERE state = 'purging';
CREATE INDEX tombstones_cleared ON efface.tombstones (retired_at) WHERE state = 'cleared';

-- The ledger, and the state that follows from it -------------------------------------------------

CREATE TABLE efface.ledger (
    position bigint PRIMARY KEY,
    id uuid NOT NULL CONSTRAINT one_entry_an_id UNIQUE,
    at timestamptz NOT NULL,
    kind text NOT NULL CONSTRAINT known_kind CHECK (kind IN (
        'forget_key', 'forget_scope', 'forget_subject', 'forget_tenant',
        'reinstate', 'hold', 'release', 'link', 'unlink', 'revoke_token',
        'add_store', 'drain_store', 'retire_store', 'destroy_store')),
    tenant uuid,
    digests uuid[] NOT NULL,
    parent uuid,                         -- a forgotten key's scope
    reason text,
    actor text,
    hash bytea NOT NULL
);

CREATE TABLE efface.fences (
    digest uuid PRIMARY KEY,
    tenant uuid NOT NULL,
    parent uuid,
    position bigint NOT NULL,
    reinstated bigint                    -- once reinstated: the oldest ticket that may write
);
CREATE INDEX fences_of_keys ON efface.fences (tenant, parent) WHERE parent IS NOT NULL;

CREATE TABLE efface.holds (
    digest uuid,
    reason text,
    position bigint NOT NULL,
    PRIMARY KEY (digest, reason)
);

CREATE TABLE efface.aliases (digest uuid PRIMARY KEY, person bigint NOT NULL);
CREATE INDEX aliases_by_person ON efface.aliases (person);

-- Stores, and their pending work -----------------------------------------------------------------

CREATE TABLE efface.instances (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL CONSTRAINT one_instance_a_name UNIQUE,
    store text NOT NULL,
    role text NOT NULL CONSTRAINT known_role
        CHECK (role IN ('primary', 'index', 'replica', 'connected')),
    scrubs boolean NOT NULL,
    since bigint NOT NULL,               -- the ledger's head when it joined
    retired_at timestamptz,
    search_url text,
    stamp bigint NOT NULL DEFAULT 0,     -- counts its changes; also stored in its directory
    rebuild boolean NOT NULL DEFAULT false,
    woken_at timestamptz,
    seen_at timestamptz,
    acked_at timestamptz,
    error text,
    error_at timestamptz,
    attempted_round bigint NOT NULL,
    rewritten_round bigint NOT NULL,     -- its files are clean, though its logs may not be
    scrubbed_round bigint NOT NULL,
    scrub_seconds double precision NOT NULL DEFAULT 0,
    scrubbed_at timestamptz,
    residue text[] NOT NULL DEFAULT '{}',
    residue_lasting boolean NOT NULL DEFAULT false,
    audit bigint NOT NULL,
    audited_at timestamptz,
    findings jsonb NOT NULL DEFAULT '{}'
) WITH (fillfactor = 20);
CREATE INDEX instances_in_use ON efface.instances (id) WHERE retired_at IS NULL;

-- While a slot moves, the new instance is filling, and then the old one is leaving.
CREATE TABLE efface.holdings (
    slot smallint,
    instance integer CONSTRAINT holdings_instance REFERENCES efface.instances,
    state text NOT NULL CONSTRAINT known_state CHECK (state IN ('owner', 'filling', 'leaving')),
    PRIMARY KEY (slot, instance)
);

CREATE TABLE efface.requests (
    position bigint PRIMARY KEY,
    round bigint,
    erased_at timestamptz,
    scrubbed_at timestamptz,
    records integer NOT NULL,
    held integer NOT NULL,
    reason text NOT NULL CONSTRAINT known_reason
        CHECK (reason IN ('live', 'ttl_expired', 'absent')),
    CONSTRAINT erased_before_scrubbed CHECK (erased_at IS NOT NULL OR scrubbed_at IS NULL)
);
CREATE INDEX requests_to_erase ON efface.requests (position) WHERE erased_at IS NULL;
CREATE INDEX requests_to_scrub ON efface.requests (position) WHERE scrubbed_at IS NULL;
CREATE INDEX requests_awaiting_round ON efface.requests (position)
    WHERE erased_at IS NOT NULL AND round IS NULL;
CREATE INDEX requests_in_round ON efface.requests (round)
    WHERE round IS NOT NULL AND scrubbed_at IS NULL;

-- Generations that are being erased, until every store has rewritten its files.
CREATE TABLE efface.targets (
    position bigint,                     -- null for expiries, overwrites, deletes and repairs
    round bigint,
    scope bigint NOT NULL,
    kind efface.generation_kind NOT NULL,
    generations bigint[] NOT NULL,
    buckets integer[] NOT NULL           -- the bucket of each generation
);
CREATE INDEX targets_by_request ON efface.targets (position) WHERE round IS NULL;
CREATE INDEX targets_by_round ON efface.targets (round) WHERE round IS NOT NULL;

-- A request's held generations, and the release that resumed their erasure.
CREATE TABLE efface.withheld (
    position bigint,
    generation bigint,
    resumed_by bigint,
    PRIMARY KEY (position, generation)
);
CREATE INDEX withheld_now ON efface.withheld (generation) WHERE resumed_by IS NULL;

-- A row for each request that an instance has not acked. The ack replaces it.
CREATE TABLE efface.outbox (
    position bigint,
    instance integer,
    attempts integer NOT NULL DEFAULT 0,
    retry_at timestamptz NOT NULL DEFAULT '-infinity',
    bulk boolean NOT NULL DEFAULT false,       -- part of a batch; single forgets have priority
    PRIMARY KEY (position, instance)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
-- The `+ 0` keeps look-ups by position on the primary key, although they name an instance.
CREATE INDEX outbox_in_turn ON efface.outbox (instance, attempts, bulk, (position + 0));

CREATE TABLE efface.acks (
    position bigint,
    at timestamptz NOT NULL,
    instance integer,
    removed integer NOT NULL,
    outcome text NOT NULL CONSTRAINT known_outcome
        CHECK (outcome IN ('purged', 'skipped', 'retired')),
    PRIMARY KEY (position, instance)
);

-- Tasks with lower priority than forgets. They run in scope order, so a store writes few files.
CREATE TYPE efface.chore AS ENUM ('index', 'purge');
CREATE TABLE efface.backlog (
    instance integer,
    chore efface.chore,
    scope bigint,
    generation bigint,
    retry_at timestamptz NOT NULL DEFAULT '-infinity',
    attempts integer NOT NULL DEFAULT 0,
    PRIMARY KEY (instance, chore, scope, generation)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);
