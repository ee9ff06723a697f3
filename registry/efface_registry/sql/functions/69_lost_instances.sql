-- A dead instance's disk is unreachable, and may still contain the entries that it received. A
-- request for any of them stays `erased`, with residue, until an operator declares the disk
-- destroyed.

CREATE FUNCTION efface._may_contain_generation(
    p_lost efface.lost_instances, p_generation efface.generations
) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT p_generation.id <= p_lost.last_generation
        AND efface._get_slot(p_generation.scope) = ANY (p_lost.slots)
        AND efface._role_stores_kind(
            (SELECT role FROM efface.instances WHERE id = p_lost.instance), p_generation.kind)
$$;

CREATE FUNCTION efface._record_lost_disk_requests(
    p_lost efface.lost_instances, p_positions bigint[]
) RETURNS void LANGUAGE sql AS $$
    INSERT INTO efface.lost_disk_requests
    SELECT position, p_lost.instance FROM efface.requests JOIN efface.ledger l USING (position)
    WHERE position = ANY (p_positions) AND (
        -- A keyring derives the keys of all records, those written after its loss included.
        (SELECT role = 'keyring' FROM efface.instances WHERE id = p_lost.instance)
        OR EXISTS (SELECT FROM efface.lost_digests
            WHERE digest = ANY (l.digests) AND instance = p_lost.instance)
        OR EXISTS (
            SELECT FROM efface.generations g
            WHERE lineage_digests && l.digests AND efface._may_contain_generation(p_lost, g)))
    ON CONFLICT DO NOTHING
$$;

-- Records which of the new requests `p_positions` have data on a lost disk.
CREATE FUNCTION efface._check_lost_instances(p_positions bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._record_lost_disk_requests(lost, p_positions)
    FROM efface.lost_instances lost WHERE instance > 0 AND destroyed_at IS NULL;
END $$;

-- Saves the lineage of generations that are about to be collected, if a lost disk may contain them.
CREATE FUNCTION efface._save_lost_digests(p_generations bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO efface.lost_digests
    SELECT unnest(g.lineage_digests), lost.instance
    FROM efface.lost_instances lost, efface.generations g
    WHERE lost.instance > 0 AND lost.destroyed_at IS NULL
        AND g.id = ANY (p_generations) AND efface._may_contain_generation(lost, g)
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION efface._record_lost_instance(
    p_instance efface.instances, p_entry efface.ledger, p_pending bigint[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_lost efface.lost_instances;
    v_unscrubbed bigint[] := ARRAY (
        SELECT position FROM efface.requests
        WHERE scrubbed_at IS NULL AND p_instance.scrubs
            AND coalesce(scrub_epoch > p_instance.scrubbed_epoch, true));
BEGIN
    INSERT INTO efface.lost_instances (instance, at, slots, last_generation)
    SELECT p_instance.id, p_entry.at,
        ARRAY (SELECT right(slot::text, 3)::smallint FROM unnest(p_entry.digests[2:]) slot),
        last_value
    FROM efface.generation_counter RETURNING * INTO v_lost;
    PERFORM efface._record_lost_disk_requests(v_lost, v_unscrubbed);
    -- Requests that it purged but did not scrub, and a connected store's pending requests.
    INSERT INTO efface.lost_disk_requests
    SELECT position, p_instance.id FROM efface.acks
    WHERE position = ANY (v_unscrubbed) AND instance = p_instance.id AND outcome = 'purged'
    UNION SELECT unnest(p_pending), p_instance.id WHERE p_instance.role = 'connected'
    ON CONFLICT DO NOTHING;
END $$;

-- The lost instances that prevent these requests from being scrubbed.
CREATE FUNCTION efface._find_blocking_lost_instances(p_positions bigint[]) RETURNS SETOF integer
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT instance FROM efface.lost_disk_requests u WHERE position = ANY (p_positions)
        AND (SELECT destroyed_at IS NULL FROM efface.lost_instances WHERE instance = u.instance)
$$;

CREATE FUNCTION efface._describe_lost_disk(p_instance integer) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT format('%1$s: it was retired as dead, and its disk may still hold this data. Destroy or '
        'wipe the disk, then run `efface stores retire %1$s --destroyed --reason CODE`', name)
    FROM efface.instances WHERE id = p_instance
$$;

-- The lost disks that prevent any request from being scrubbed, with the cause and the remedy.
CREATE FUNCTION efface.list_lost_disks() RETURNS TABLE (name text, residue text)
LANGUAGE sql STABLE AS $$
    SELECT (SELECT name FROM efface.instances WHERE id = lost.instance),
        efface._describe_lost_disk(lost.instance)
    FROM efface.lost_instances lost WHERE instance > 0 AND destroyed_at IS NULL
        AND EXISTS (SELECT FROM efface.lost_disk_requests WHERE instance = lost.instance)
$$;

-- Lost instances that a receipt must list although they have no `retired` ack: they had acked the
-- request, or were retired before it.
CREATE FUNCTION efface._find_unlisted_lost_instances(p_positions bigint[])
RETURNS TABLE (instance integer, at timestamptz) LANGUAGE sql STABLE AS $$
    SELECT u.instance, (SELECT at FROM efface.lost_instances WHERE instance = u.instance)
    FROM efface.lost_disk_requests u WHERE position = ANY (p_positions) AND (
        SELECT outcome FROM efface.acks WHERE position = u.position AND instance = u.instance
    ) IS DISTINCT FROM 'retired'
$$;
