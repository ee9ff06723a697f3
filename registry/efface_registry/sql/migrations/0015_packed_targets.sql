-- A row of efface.targets has up to 1,000 generations of any scopes, so that the number of rows
-- does not depend on the number of scopes. References have a row for each scope, which is a store.

ALTER TABLE efface.targets ALTER scope DROP NOT NULL,
    ADD scopes bigint[],                         -- of each generation; null for references
    ADD id bigint GENERATED ALWAYS AS IDENTITY;  -- the cursor for a large request's pages
UPDATE efface.targets
SET scopes = array_fill(scope, ARRAY[greatest(cardinality(generations), 1)]), scope = NULL
WHERE kind <> 'reference';
-- The rows are short-lived, so compression would cost more than it saves.
ALTER TABLE efface.targets
    ALTER scopes SET STORAGE EXTERNAL, ALTER generations SET STORAGE EXTERNAL;

DROP INDEX efface.targets_by_request;
CREATE INDEX targets_by_request ON efface.targets (position, id) WHERE scrub_epoch IS NULL;
