-- Every tenant that has held data, or that a caller declared to be new.
CREATE TABLE efface.tenants (
    digest uuid PRIMARY KEY,
    has_unscanned_subjects boolean NOT NULL DEFAULT false  -- it has records from schema 5
);
INSERT INTO efface.tenants
SELECT lineage_digests[CASE WHEN scope = 0 THEN 2 ELSE 3 END], true FROM efface.generations
UNION SELECT tenant, true FROM efface.ledger WHERE tenant IS NOT NULL
UNION SELECT tenant, true FROM efface.connected_stores;

-- Schema 5 digested ids such as `Ana <ana@example.com>` literally. Each such legacy digest that is
-- in use becomes an alias of the canonical one.
ALTER TABLE efface.installation ADD has_legacy_subjects boolean NOT NULL DEFAULT false;
UPDATE efface.installation SET has_legacy_subjects = EXISTS (SELECT FROM efface.tenants);
CREATE TABLE efface.legacy_subjects (digest uuid PRIMARY KEY, canonical uuid NOT NULL);

-- A held item is a generation, or a subject whose purge from the connected stores is deferred.
ALTER TABLE efface.held_items DROP CONSTRAINT held_items_pkey, ALTER generation DROP NOT NULL,
    ADD subject uuid,
    ADD CONSTRAINT generation_or_subject CHECK (num_nonnulls(generation, subject) = 1);
CREATE INDEX held_items_by_request ON efface.held_items (position);
CREATE INDEX held_items_by_subject ON efface.held_items (subject)
    WHERE subject IS NOT NULL AND resumed_by IS NULL;
