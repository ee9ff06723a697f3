-- The HTTP service's state, shared by all of its processes.

-- A link is used once, and becomes a session. A session opened with a token ends with that token.
CREATE TABLE efface.tokens (
    id text PRIMARY KEY,
    hash bytea NOT NULL CONSTRAINT one_token_a_hash UNIQUE,
    kind text NOT NULL CONSTRAINT known_kind CHECK (kind IN ('token', 'link', 'session')),
    tenant uuid NOT NULL,
    role text NOT NULL CONSTRAINT known_role
        CHECK (role IN ('viewer', 'writer', 'eraser', 'admin')),
    name text,
    parent text,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz,
    revoked_at timestamptz
);
CREATE INDEX tokens_by_tenant ON efface.tokens (tenant) WHERE kind = 'token';
CREATE INDEX sign_ins_by_expiry ON efface.tokens (expires_at) WHERE kind <> 'token';

-- The key and the call are keyed digests, and a result holds only ids and numbers.
CREATE TABLE efface.idempotency_keys (
    key uuid PRIMARY KEY,
    call uuid NOT NULL,
    result jsonb,                        -- null while the call runs
    expires_at timestamptz NOT NULL
);
CREATE INDEX idempotency_keys_by_expiry ON efface.idempotency_keys (expires_at);

-- For lists of requests.
CREATE INDEX ledger_of_tenant ON efface.ledger (tenant, position) WHERE tenant IS NOT NULL;
CREATE INDEX ledger_of_case ON efface.ledger (tenant, reason, position) WHERE reason IS NOT NULL;
CREATE INDEX requests_once_held ON efface.requests (position) WHERE held > 0;
CREATE INDEX requests_without_records ON efface.requests (reason, position) WHERE reason <> 'live';

-- Finished requests, counted by when they finished and how long they took, so that charts and
-- metrics never read the ledger. The span `ever` is for all tenants together.
CREATE TABLE efface.tallies (
    tenant uuid,
    span text CONSTRAINT known_span CHECK (span IN ('minute', 'hour', 'day', 'ever')),
    start timestamptz,
    stage text,
    bound double precision,              -- they took at most this many seconds
    requests bigint NOT NULL,
    records bigint NOT NULL,
    seconds double precision NOT NULL,
    PRIMARY KEY (tenant, span, start, stage, bound)
);
CREATE INDEX tallies_by_age ON efface.tallies (span, start);

CREATE TABLE efface.tallied (stage text PRIMARY KEY, position bigint NOT NULL);
INSERT INTO efface.tallied VALUES ('erased', 0), ('scrubbed', 0);
