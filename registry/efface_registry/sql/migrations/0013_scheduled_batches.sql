-- Grace periods, approval and cancellation of batches; every row of a request file; missed
-- deadlines; and finding a request by any of its cases.
DO $$
BEGIN
    EXECUTE (
        SELECT 'ALTER TABLE efface.ledger DROP CONSTRAINT known_kind, ADD CONSTRAINT known_kind '
            || replace(pg_get_constraintdef(oid), 'ARRAY[', 'ARRAY[''approve_batch'', '
                '''start_batch'', ''cancel_batch'', ''set_approval'', ''add_case'', ')
        FROM pg_constraint WHERE conrelid = 'efface.ledger'::regclass AND conname = 'known_kind');
END $$;

ALTER TABLE efface.installation ADD requires_approval boolean NOT NULL DEFAULT false;

-- The new columns are nullable, since a journal's earlier entries lack them.
ALTER TABLE efface.batches
    ADD starts_at timestamptz,           -- the end of its grace period
    ADD needs_approval boolean,
    ADD approved_at timestamptz,
    ADD approved_by text,
    ADD cancelled_at timestamptz,
    ADD cancelled_by text,
    ADD cancelled_count integer,         -- `processed_count` includes these rows
    ADD accepted_file_row integer;       -- the last of its file_rows that is in the ledger
DROP INDEX efface.batches_unfinished;
-- The expression is that of `_get_runnable_time`.
CREATE INDEX batches_by_runnable_time ON efface.batches ((
    CASE WHEN cancelled_at IS NOT NULL OR NOT is_accepted THEN '-infinity'
        WHEN needs_approval AND approved_at IS NULL THEN 'infinity'
        ELSE coalesce(starts_at, '-infinity') END
)) WHERE finished_at IS NULL;
CREATE INDEX batches_by_case ON efface.batches (tenant, lower(reason)) WHERE reason IS NOT NULL;

-- The generation that holds the row's encrypted plain id.
ALTER TABLE efface.staged_rows ADD identifier bigint;
UPDATE efface.staged_rows SET identifier = (
    SELECT max(id) FROM efface.generations WHERE lineage_digests @> ARRAY[digest] AND scope = 0)
WHERE parent IS NULL;

CREATE TABLE efface.cancelled_rows (batch bigint, "row" integer, PRIMARY KEY (batch, "row"));

-- The rows of a request file that have a ticket id, or are not requests.
CREATE TABLE efface.file_rows (
    batch bigint,
    "row" integer,
    ticket_id text,                      -- only in a form that names nobody
    result text CONSTRAINT known_result CHECK (result IN ('duplicate', 'left out', 'error')),
    detail text,
    of_row integer,                      -- the request that a duplicate repeats
    PRIMARY KEY (batch, "row")
);
CREATE INDEX file_rows_by_ticket_id ON efface.file_rows (lower(ticket_id))
    WHERE ticket_id IS NOT NULL;
CREATE INDEX batch_rows_by_position ON efface.batch_rows (position);

DROP INDEX efface.ledger_by_case;
CREATE INDEX ledger_by_case ON efface.ledger (tenant, lower(reason), position)
    WHERE reason IS NOT NULL;
CREATE INDEX ledger_by_repeated_request ON efface.ledger ((digests[1])) WHERE kind = 'add_case';

-- Set once the due date has passed, so that counting missed deadlines reads only those.
ALTER TABLE efface.clocks ADD is_missed boolean, ADD settled_tenant uuid;
CREATE INDEX clocks_unsettled ON efface.clocks (due) WHERE is_missed IS NULL;
CREATE INDEX clocks_missed ON efface.clocks (settled_tenant, position) WHERE is_missed;
