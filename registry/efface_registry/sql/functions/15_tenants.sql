-- Tenant registration, and the tenant check of every operation on a subject or a request target.

CREATE FUNCTION efface.register_tenant(p_tenant uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM efface.tenants WHERE digest = p_tenant) THEN
        INSERT INTO efface.tenants VALUES (p_tenant) ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- In the wrong tenant, a forget erases nothing and a hold protects nothing. So the tenant must be
-- explicit (`p_is_named`) if another has data, and must be registered if another is.
CREATE FUNCTION efface.require_tenant(p_tenant uuid, p_is_named boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT p_is_named AND (
        (SELECT tenant FROM efface.records WHERE tenant < p_tenant ORDER BY tenant LIMIT 1)
            IS NOT NULL
        OR (SELECT tenant FROM efface.records WHERE tenant > p_tenant ORDER BY tenant LIMIT 1)
            IS NOT NULL
        OR EXISTS (
            SELECT FROM efface.instances i JOIN efface.connected_stores c ON c.instance = i.id
            WHERE i.retired_at IS NULL AND c.tenant <> p_tenant))
    THEN
        PERFORM efface._raise_invalid_input(
            'Other tenants hold data, so name the tenant (tenant=, or --tenant), '
            || 'even if it is default');
    ELSIF efface.is_tenant_unknown(p_tenant) THEN
        PERFORM efface._raise_invalid_input(
            'This tenant has never held data, and another has. Check the '
            || 'spelling and case of tenant, or declare it new (new_tenant=True, or --new-tenant)');
    END IF;
END $$;

-- As `require_tenant`, but first requires a verified database.
CREATE FUNCTION efface.check_tenant(p_tenant uuid, p_is_named boolean) RETURNS void
LANGUAGE sql AS $$
    SELECT efface._require_verified();
    SELECT efface.require_tenant(p_tenant, p_is_named);
$$;

CREATE FUNCTION efface.is_tenant_unknown(p_tenant uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM efface.tenants WHERE digest = p_tenant)
        AND (SELECT digest FROM efface.tenants ORDER BY digest LIMIT 1) IS NOT NULL;
END $$;
