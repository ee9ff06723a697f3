-- The records that a batch's scan found for each subject, until that subject's row is fenced.
CREATE TABLE efface.staged_mentions (
    batch uuid,
    subject uuid,
    keys uuid[] NOT NULL,
    generations bigint[] NOT NULL,       -- the scanned generation of each key
    staged_at timestamptz NOT NULL,
    PRIMARY KEY (batch, subject)
);
CREATE INDEX staged_mentions_by_age ON efface.staged_mentions (staged_at);

-- Set if a batch with a grace period or approval includes mentions. Later writes are not scanned.
ALTER TABLE efface.batches ADD mentions_scanned_at timestamptz;

DO $$
BEGIN
    EXECUTE (
        SELECT 'ALTER TABLE efface.ledger DROP CONSTRAINT known_kind, ADD CONSTRAINT known_kind '
            || replace(pg_get_constraintdef(oid), 'ARRAY[',
                'ARRAY[''stage_mentions'', ''tag_mentions'', ')
        FROM pg_constraint WHERE conrelid = 'efface.ledger'::regclass AND conname = 'known_kind');
END $$;

-- The true maximum of an existing bucket is unknown. Its mean is a lower bound.
ALTER TABLE efface.latency_histograms ADD max_seconds double precision;
UPDATE efface.latency_histograms SET max_seconds = seconds / greatest(requests, 1);
ALTER TABLE efface.latency_histograms ALTER max_seconds SET NOT NULL;

CREATE TABLE efface.status_cache (
    singleton boolean PRIMARY KEY DEFAULT true CONSTRAINT single_row CHECK (singleton),
    counted_at timestamptz NOT NULL DEFAULT '-infinity',
    refresh_at timestamptz NOT NULL DEFAULT '-infinity',
    pending_counts jsonb NOT NULL DEFAULT '{}'  -- outbox rows by instance id
);
INSERT INTO efface.status_cache DEFAULT VALUES;

-- Running legal clocks, counted at status_cache.counted_at.
CREATE TABLE efface.cached_deadline_counts (
    tenant uuid PRIMARY KEY,
    running bigint NOT NULL, overdue bigint NOT NULL, due_in_a_week bigint NOT NULL,
    held bigint NOT NULL, next_due date, missed bigint NOT NULL
);
-- Each tenant's earliest running clocks at that time.
CREATE TABLE efface.cached_clocks (
    tenant uuid, position bigint, batch bigint, "row" integer,
    due date NOT NULL, held boolean NOT NULL, rank integer,
    PRIMARY KEY (tenant, rank)
);

-- When a scheduler last failed to notify this instance through the broker.
ALTER TABLE efface.instances ADD notification_failed_at timestamptz;
