-- A call with an idempotency key records each statement that it commits, in that statement's
-- transaction. A retry reuses those results, so no statement runs twice.
ALTER TABLE efface.idempotency_keys
    ADD id uuid NOT NULL DEFAULT gen_random_uuid(),  -- the same for every attempt
    ADD attempt uuid,                                -- the only attempt that may commit
    ADD running_until timestamptz NOT NULL DEFAULT now() + interval '5 minutes',
    ADD statements jsonb NOT NULL DEFAULT '{}';

-- Celery revocations of queued jobs. A sender chooses task ids and stamps, and could put personal
-- data in them, so only their keyed digests are stored.

CREATE TABLE efface.revocations (
    digest uuid PRIMARY KEY,             -- of a task id, or of a stamped header and its value
    recorded_at timestamptz NOT NULL DEFAULT now()
);

-- The intervals in which every revocation that was broadcast has been recorded.
CREATE TABLE efface.revocation_coverage (
    id uuid PRIMARY KEY,
    source text NOT NULL,                -- the listener's role, or 'peer': an application's worker
    started_at timestamptz NOT NULL,
    ended_at timestamptz NOT NULL,
    queue_empty_at timestamptz           -- when the listener last found the job queue empty
) WITH (fillfactor = 50);

-- Jobs with a countdown or an ETA. Celery's messages have no timestamp.
CREATE TABLE efface.delayed_jobs (
    digest uuid PRIMARY KEY,             -- of the task id
    sent_after timestamptz NOT NULL,     -- a lower bound; -infinity if it is unknown
    recorded_at timestamptz NOT NULL DEFAULT now()
);
