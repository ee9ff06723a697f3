-- External copies: those of a store that no scrub can reach, such as a WAL archive or a standby.
--
-- A copy affects every request that its store acked and that was not scrubbed before the copy was
-- first reported. That includes requests made after it has ended, since it keeps the older rows.

-- An entry's `digests` are the ids of the `start_copy` entries that it ends or removes.
CREATE FUNCTION efface._apply_copy_change(p_entry efface.ledger) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    v_positions bigint[] :=
        ARRAY (SELECT position FROM efface.ledger WHERE id = ANY (p_entry.digests));
BEGIN
    IF p_entry.kind = 'start_copy' THEN
        INSERT INTO efface.external_copies
        SELECT p_entry.position, id, p_entry.detail::json ->> 'description', p_entry.at
        FROM efface.instances WHERE name = p_entry.detail::json ->> 'store';
    ELSIF p_entry.kind = 'end_copy' THEN
        UPDATE efface.external_copies SET ended_at = p_entry.at WHERE position = ANY (v_positions);
    ELSE
        DELETE FROM efface.external_copies WHERE position = ANY (v_positions);
    END IF;
END $$;

CREATE FUNCTION efface._append_copy_entry(
    p_kind text, p_instance integer, p_positions bigint[], p_description text,
    p_reason text, p_actor text
) RETURNS bigint LANGUAGE sql AS $$
    SELECT efface._append_and_apply_entry(
        p_kind, (SELECT tenant FROM efface.connected_stores WHERE instance = p_instance),
        ARRAY (SELECT id FROM efface.ledger WHERE position = ANY (p_positions) ORDER BY position),
        NULL, p_reason, p_actor,
        json_strip_nulls(json_build_object('store', name, 'description', p_description)))
    FROM efface.instances WHERE id = p_instance
$$;

-- Starts each of `p_descriptions` that is new. With `p_is_exhaustive`, ends the instance's others.
CREATE FUNCTION efface.report_external_copies(
    p_instance integer, p_descriptions text[], p_is_exhaustive boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_ended bigint[];
BEGIN
    PERFORM efface._lock_global(false);
    PERFORM efface._require_verified();
    PERFORM efface._append_copy_entry('start_copy', p_instance, '{}', description, NULL, NULL)
    FROM (
        SELECT unnest(p_descriptions) AS description
        EXCEPT SELECT description FROM efface.external_copies
        WHERE instance = p_instance AND ended_at IS NULL
    ) started;
    v_ended := ARRAY (
        SELECT position FROM efface.external_copies
        WHERE instance = p_instance AND ended_at IS NULL AND p_is_exhaustive
            AND description <> ALL (p_descriptions));
    PERFORM efface._append_copy_entry('end_copy', p_instance, v_ended, NULL, NULL, NULL)
    WHERE v_ended <> '{}';
END $$;

-- The copies of the store `p_store` that may still hold forgotten data.
CREATE FUNCTION efface.list_external_copies(p_store text) RETURNS TABLE (
    id bigint, description text, started_at timestamptz, ended_at timestamptz,
    expires_at timestamptz
) LANGUAGE sql STABLE AS $$
    SELECT c.position, c.description, c.started_at, c.ended_at, c.ended_at + i.external_retention
    FROM efface.instances i JOIN efface.external_copies c ON c.instance = i.id
    WHERE i.name = p_store AND (c.ended_at + i.external_retention <= now()) IS NOT true
    ORDER BY c.position
$$;

-- Records that the copy `p_copy`, or else every copy of the store, holds no forgotten data any
-- more. Returns the entry's position.
CREATE FUNCTION efface.confirm_copy_removal(
    p_tenant uuid, p_store text, p_copy bigint, p_reason text, p_actor text
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    v_instance integer := (
        SELECT id FROM efface.instances WHERE name = p_store AND NOT EXISTS (
            SELECT FROM efface.connected_stores WHERE instance = id AND tenant <> p_tenant));
    v_positions bigint[];
BEGIN
    PERFORM efface._lock_tenant(p_tenant, false);
    IF v_instance IS NULL THEN
        PERFORM efface._raise_invalid_input('store is not one of this tenant''s stores');
    END IF;
    PERFORM efface._lock_ledger();
    v_positions := ARRAY (
        SELECT id FROM efface.list_external_copies(p_store) WHERE id = coalesce(p_copy, id));
    IF v_positions = '{}' THEN
        PERFORM efface._raise_invalid_input(
            format('%s has no external copy%s', p_store, ' with the id ' || p_copy));
    END IF;
    RETURN efface._append_copy_entry(
        'remove_copy', v_instance, v_positions, NULL, p_reason, p_actor);
END $$;

-- The residue lines of the copies that may hold the data of the requests `p_positions`. The
-- retention starts at the scrub, or at the copy's end if that is earlier.
CREATE FUNCTION efface._describe_external_copies(p_positions bigint[], p_scrubbed_at timestamptz)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT max(position) FROM efface.external_copies) IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY (
        SELECT format('%s: %s. This external copy is listed until %s'
                '`efface stores confirm-removal %1$s --reason CODE`',
            name, description, 'its retention ends on ' || to_char(
                nullif(max(expires_at), 'infinity') AT TIME ZONE 'UTC', 'YYYY-MM-DD') || ', or ')
        FROM efface.external_copies c, LATERAL (
            SELECT name, coalesce(
                least(p_scrubbed_at, c.ended_at) + external_retention, 'infinity') AS expires_at
            FROM efface.instances WHERE id = c.instance OFFSET 0) i
        WHERE c.started_at <= coalesce(p_scrubbed_at, 'infinity') AND expires_at > now()
            AND EXISTS (
                SELECT FROM efface.acks
                WHERE position = ANY (p_positions) AND instance = c.instance OFFSET 0)
        GROUP BY name, description ORDER BY name, description);
END $$;
