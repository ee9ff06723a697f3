-- Holds by their ledger position, for callers that do not know a hold's subject.

-- What each hold protects: its record count, and the first `p_limit` requests that wait for it.
CREATE FUNCTION efface.describe_holds(p_positions bigint[], p_limit integer)
RETURNS TABLE ("position" bigint, records bigint, requests bigint[]) LANGUAGE sql STABLE AS $$
    SELECT h.position, efface._count_held_records(h.digests), ARRAY (
        SELECT item.position FROM efface.held_items item
        WHERE resumed_by IS NULL AND generation = ANY (ARRAY (
            SELECT id FROM efface.generations WHERE lineage_digests && h.digests))
        UNION
        SELECT item.position FROM efface.held_items item
        WHERE resumed_by IS NULL AND subject = ANY (h.digests)
        ORDER BY 1 LIMIT p_limit)
    FROM (
        SELECT position, array_agg(digest) AS digests FROM efface.holds
        WHERE position = ANY (p_positions) GROUP BY position) h
$$;

CREATE FUNCTION efface.find_subject_holds(p_subjects uuid[])
RETURNS TABLE ("position" bigint, reason text, at timestamptz, actor text) LANGUAGE sql STABLE AS $$
    SELECT l.position, l.reason, l.at, l.actor FROM efface.ledger l
    WHERE l.position = ANY (ARRAY (
        SELECT h.position FROM efface.holds h WHERE h.digest = ANY (p_subjects)))
    ORDER BY l.position
$$;

-- The holds that keep the request at `p_position` from finishing.
CREATE FUNCTION efface.find_request_holds(p_position bigint)
RETURNS TABLE ("position" bigint, reason text, at timestamptz, actor text) LANGUAGE sql STABLE AS $$
    SELECT * FROM efface.find_subject_holds(ARRAY (
        SELECT DISTINCT unnest(item.subject || (
            SELECT lineage_digests FROM efface.generations WHERE id = item.generation))
        FROM efface.held_items item WHERE item.position = p_position AND resumed_by IS NULL))
$$;

-- Releases the hold that was placed at `p_position`. Null if the tenant has no such hold.
CREATE FUNCTION efface.release_at_position(p_tenant uuid, p_position bigint, p_actor text)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_hold efface.holds;
BEGIN
    PERFORM efface._lock_global(true);
    PERFORM efface._require_verified();
    SELECT * INTO v_hold FROM efface.holds
    WHERE position = p_position
        AND (SELECT tenant FROM efface.ledger WHERE position = p_position) = p_tenant
    ORDER BY source NULLS FIRST, digest LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    RETURN efface.release(p_tenant, v_hold.digest, v_hold.reason, p_actor);
END $$;
