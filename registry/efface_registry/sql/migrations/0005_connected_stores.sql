-- Stores that the application fills and Efface only purges. Each belongs to one tenant.
CREATE TABLE efface.connected_stores (
    instance integer PRIMARY KEY,
    tenant uuid NOT NULL,
    scope bigint,                        -- of its references; null if it is purged by subject
    notice text                          -- why no worker processes it
);
CREATE INDEX connected_stores_by_tenant ON efface.connected_stores (tenant);

ALTER TABLE efface.outbox
    ADD subjects uuid[],                 -- the subjects that the store has yet to purge
    ADD removed integer NOT NULL DEFAULT 0,  -- by attempts that did not finish
    ADD error text;                      -- the error that blocks this request
CREATE INDEX outbox_by_subject ON efface.outbox USING gin (subjects) WITH (fastupdate = off)
    WHERE subjects IS NOT NULL;

ALTER TABLE efface.acks DROP CONSTRAINT known_outcome, ADD CONSTRAINT known_outcome
    CHECK (outcome IN ('purged', 'skipped', 'retired', 'confirmed'));
