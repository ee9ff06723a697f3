-- Moving slots between the instances of a store, retiring instances, and retrying tasks.

ALTER TABLE efface.instances
    ADD moving boolean NOT NULL DEFAULT false,   -- it has slots to fill or to leave, or is draining
    ADD retiring_reason text,                    -- set from when it is to take no more slots
    ADD retiring_actor text;

ALTER TABLE efface.holdings
    ADD since timestamptz NOT NULL DEFAULT clock_timestamp(),  -- when it entered its state
    ADD queued_to bigint,       -- filling: every generation up to this one is held or queued
    ADD dropped_for bigint;     -- leaving: its entries are dropped, and this epoch scrubs them
CREATE INDEX holdings_by_instance ON efface.holdings (instance, state, slot);

CREATE INDEX backlog_to_retry
ON efface.backlog (instance, chore, (attempts > 1), retry_at, scope, generation) WHERE attempts > 0;

-- An instance that was retired without having emptied itself. Its disk may still hold those slots.
CREATE TABLE efface.losses (
    instance integer PRIMARY KEY,
    at timestamptz NOT NULL,
    slots smallint[] NOT NULL,
    last_generation bigint NOT NULL,
    destroyed_at timestamptz             -- when an operator declared the disk destroyed
);

-- The lineage of generations that a lost disk may hold, once their tombstones are collected.
CREATE TABLE efface.lost_marks (mark uuid, instance integer, PRIMARY KEY (mark, instance));

-- The requests whose data a lost disk may hold.
CREATE TABLE efface.unreached (position bigint, instance integer, PRIMARY KEY (position, instance));

CREATE TABLE efface.mark_index (
    single boolean PRIMARY KEY DEFAULT true CONSTRAINT one_row CHECK (single),
    collected bigint NOT NULL DEFAULT 0  -- generations collected since the index was built
);
INSERT INTO efface.mark_index DEFAULT VALUES;
