-- Registering connected stores, and changing their configuration.

CREATE FUNCTION efface._get_connected_stores(p_tenant uuid) RETURNS SETOF efface.connected_stores
LANGUAGE sql STABLE AS $$
    SELECT * FROM efface.connected_stores c
    WHERE tenant = p_tenant
        AND (SELECT retired_at IS NULL FROM efface.instances WHERE id = c.instance)
$$;

CREATE FUNCTION efface.connect_store(
    p_name text, p_tenant uuid, p_scope bigint, p_scrubs boolean, p_method text DEFAULT 'deleted'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_id integer;
BEGIN
    PERFORM efface._lock_global(true);
    IF NOT EXISTS (SELECT FROM efface.instances WHERE name = p_name) THEN
        PERFORM efface.register_instance(p_name, p_name, 'connected', p_scrubs);
        SELECT id INTO v_id FROM efface.instances WHERE name = p_name;
        INSERT INTO efface.connected_stores VALUES (v_id, p_tenant, p_scope);
        PERFORM efface.register_tenant(p_tenant);
        IF p_scope IS NULL THEN
            PERFORM efface._backfill_outbox(v_id, p_tenant);
        END IF;
    END IF;
    SELECT id INTO v_id FROM efface.instances i JOIN efface.connected_stores c ON c.instance = i.id
    WHERE name = p_name AND (tenant, scope) IS NOT DISTINCT FROM (p_tenant, p_scope);
    IF NOT FOUND THEN  -- Open requests and tracked references depend on both.
        RAISE 'The store % was registered with another `tenant` or `by`. Change it back, or give '
            'the table a new name and run `efface stores retire % --dead`', p_name, p_name
            USING ERRCODE = 'EF003';
    END IF;
    UPDATE efface.instances SET method = p_method WHERE id = v_id AND method IS NULL;
    PERFORM efface._set_removal_method(i, p_scrubs, p_method) FROM efface.instances i
    WHERE id = v_id AND (scrubs, method) <> (p_scrubs, p_method);
END $$;

-- Existing acks keep the previous values, so that no receipt claims more than was done.
CREATE FUNCTION efface._set_removal_method(
    p_instance efface.instances, p_scrubs boolean, p_method text
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_scrub_epochs();
    UPDATE efface.acks a SET method = coalesce(method, p_instance.method),
        scrubs = coalesce(scrubs, p_instance.scrubs) AND (p_scrubs OR (
            SELECT scrubbed_at IS NOT NULL FROM efface.requests WHERE position = a.position))
    WHERE instance = p_instance.id;
    UPDATE efface.instances SET method = p_method WHERE id = p_instance.id;
    UPDATE efface.instances SET scrubs = p_scrubs, residue = '{}', is_residue_permanent = false,
        attempted_epoch = scrub_epoch, rewritten_epoch = scrub_epoch, scrubbed_epoch = scrub_epoch
    FROM efface.installation WHERE singleton AND id = p_instance.id AND scrubs <> p_scrubs;
    PERFORM efface._mark_scrubbed_requests();
END $$;

-- A store that was removed from the settings stays in every cascade, and receipts show why it is
-- pending.
CREATE FUNCTION efface.flag_undeclared_stores(p_declared text[]) RETURNS void LANGUAGE sql AS $$
    WITH expected AS (
        SELECT id, CASE WHEN name <> ALL (p_declared) THEN 'it is no longer in the settings. '
            || 'Put it back, or run `efface stores retire ' || name || ' --dead`' END AS notice
        FROM efface.instances WHERE retired_at IS NULL
    ), changed AS (
        UPDATE efface.connected_stores c SET notice = expected.notice FROM expected
        WHERE c.instance = expected.id AND c.notice IS DISTINCT FROM expected.notice
        RETURNING instance, c.notice
    )
    UPDATE efface.outbox o SET error = changed.notice, retry_at = '-infinity'
    FROM changed WHERE o.instance = changed.instance
$$;

-- `stores` has [name, matched types, emitted types] for each store that is purged by subject.
CREATE FUNCTION efface.get_id_types(p_tenant uuid, OUT subject_id_type text, OUT stores json)
LANGUAGE sql STABLE AS $$
    SELECT subject_id_type, (
        SELECT coalesce(json_agg(json_build_array(
            (SELECT name FROM efface.instances WHERE id = instance), matched_types, emitted_types
        ) ORDER BY instance), '[]')
        FROM efface._get_connected_stores(p_tenant) WHERE scope IS NULL)
    FROM efface.installation WHERE singleton
$$;

-- Ids of this type are digested without it, so a change would give fences and holds another meaning.
CREATE FUNCTION efface.set_subject_id_type(p_type text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_previous text := (SELECT subject_id_type FROM efface.installation WHERE singleton);
    v_is_in_use boolean;
    v_was_qualified boolean;
BEGIN
    IF v_previous IS NOT DISTINCT FROM p_type THEN
        RETURN;
    END IF;
    PERFORM efface._lock_global(true);
    v_is_in_use := EXISTS (
        SELECT FROM efface.ledger WHERE kind IN ('forget_subject', 'hold', 'link', 'accept_batch'));
    IF v_previous IS NOT NULL AND v_is_in_use THEN
        RAISE 'subject_id_type must stay "%": people were forgotten, held or linked under it',
            v_previous USING ERRCODE = 'EF003';
    END IF;
    v_was_qualified := v_is_in_use AND EXISTS (
        SELECT FROM efface.connected_stores WHERE p_type = ANY (matched_types || emitted_types));
    UPDATE efface.installation SET subject_id_type = p_type,
        was_id_type_qualified = v_was_qualified,
        has_legacy_subjects = has_legacy_subjects OR v_was_qualified
    WHERE singleton;
END $$;

-- A change of types may unblock the tenant's open requests, or let the store resolve them.
CREATE FUNCTION efface.set_store_types(
    p_name text, p_matched_types text[], p_emitted_types text[], p_group_name text
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_id integer := (SELECT id FROM efface.instances WHERE name = p_name);
    v_positions bigint[];
BEGIN
    PERFORM efface._lock_global(true);
    UPDATE efface.connected_stores SET group_name = p_group_name WHERE instance = v_id;
    UPDATE efface.connected_stores
    SET matched_types = p_matched_types, emitted_types = p_emitted_types
    WHERE instance = v_id AND (matched_types, emitted_types) <> (p_matched_types, p_emitted_types);
    IF FOUND THEN
        v_positions := ARRAY (
            SELECT position FROM efface.requests
            WHERE position = ANY (ARRAY (SELECT position FROM efface.outbox WHERE instance = v_id))
            ORDER BY position FOR UPDATE);
        UPDATE efface.outbox SET retry_at = '-infinity' WHERE instance = v_id;
        PERFORM efface._reassign_resolution(v_positions);
    END IF;
END $$;
