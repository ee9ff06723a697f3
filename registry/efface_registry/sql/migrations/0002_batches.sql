-- Batches, and legal clocks. A file's own request ids are not kept: any of them could be
-- personal, and no forget would reach it. A row is known by its number.

CREATE TABLE efface.batches (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id uuid NOT NULL CONSTRAINT one_batch_an_id UNIQUE,
    tenant uuid NOT NULL,
    source text NOT NULL
        CONSTRAINT known_source CHECK (source IN ('list', 'file', 'job', 'transaction')),
    submitted_at timestamptz NOT NULL,
    ticket bigint,                       -- the ledger's head when it was accepted
    fingerprint uuid NOT NULL,           -- of its targets: an idempotency key is for one job only
    reason text,
    actor text,
    task uuid,                           -- the Celery task that brought it
    refusal text,                        -- why a job was not accepted
    size integer NOT NULL,
    duplicates integer NOT NULL,
    left_out integer NOT NULL,
    errors integer NOT NULL,
    fed integer NOT NULL DEFAULT 0,
    fed_row integer NOT NULL DEFAULT 0,  -- the last processed row; rows run in order
    fed_at timestamptz NOT NULL,         -- the scheduler skips a recently processed batch
    awaited bigint,                      -- the last request found to be in progress
    finished_at timestamptz,
    totals json,                         -- kept once they can no longer change
    callback_at timestamptz,             -- the next attempt, while a callback is pending
    callback_attempts integer NOT NULL DEFAULT 0,
    callback_error text
) WITH (fillfactor = 70);
CREATE INDEX batches_by_tenant ON efface.batches (tenant, number) WHERE tenant IS NOT NULL;
CREATE INDEX batches_unfinished ON efface.batches (number) WHERE finished_at IS NULL;
CREATE INDEX batches_to_call_back ON efface.batches (callback_at) WHERE callback_at IS NOT NULL;
CREATE INDEX batches_refused ON efface.batches (submitted_at) WHERE refusal IS NOT NULL;

-- Accepted, and not yet fenced.
CREATE TABLE efface.intake (
    batch bigint,
    "row" integer,
    digest uuid NOT NULL,
    parent uuid,                         -- a key's scope; null for a subject
    received date,
    law text,
    extended boolean,
    due date,
    PRIMARY KEY (batch, "row")
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);
CREATE INDEX intake_by_due ON efface.intake (due) WHERE due IS NOT NULL;

-- The request that each row became.
CREATE TABLE efface.batch_rows (
    batch bigint,
    position bigint NOT NULL,
    "row" integer,
    replayed boolean NOT NULL,
    reinstated boolean NOT NULL,         -- forgotten and reinstated while the row waited
    PRIMARY KEY (batch, "row")
);

CREATE TABLE efface.clocks (
    position bigint PRIMARY KEY,
    received date NOT NULL,
    due date NOT NULL,
    extended boolean NOT NULL,
    law text NOT NULL
);
CREATE INDEX withheld_by_release ON efface.withheld (resumed_by) WHERE resumed_by IS NOT NULL;
