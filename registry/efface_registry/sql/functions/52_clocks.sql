-- Legal clocks. A clock runs until its request is erased. deadlines.py computes the dates.

CREATE FUNCTION efface._get_utc_date() RETURNS date LANGUAGE sql STABLE AS $$
    SELECT (now() AT TIME ZONE 'UTC')::date
$$;

-- A repeated request keeps the earlier due date and any recorded extension. Returns whether the
-- clock changed.
CREATE FUNCTION efface._merge_clock(
    p_position bigint, p_received date, p_law text, p_extended boolean, p_due date
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO efface.clocks AS c VALUES (p_position, p_received, p_due, p_extended, p_law)
    ON CONFLICT (position) DO UPDATE
    SET received = p_received, law = p_law, extended = p_extended, due = p_due,
        extended_late = false, is_missed = NULL
    WHERE CASE WHEN (c.received, c.law) = (p_received, p_law) THEN p_extended AND NOT c.extended
        ELSE p_due < c.due END;
    RETURN FOUND;
END $$;

CREATE FUNCTION efface._record_clock(p_position bigint, p_actor text) RETURNS void
LANGUAGE sql AS $$
    SELECT efface._record_entry('set_clock', l.tenant, ARRAY[l.id], p_actor, to_json(c))
    FROM efface.ledger l, efface.clocks c WHERE l.position = p_position AND c.position = p_position
$$;

CREATE FUNCTION efface._replay_clock(p_entry efface.ledger) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    v_clock efface.clocks := json_populate_record(NULL::efface.clocks, p_entry.detail::json);
BEGIN
    SELECT position INTO STRICT v_clock.position FROM efface.ledger WHERE id = p_entry.digests[1];
    v_clock.is_missed := NULL;
    DELETE FROM efface.clocks WHERE position = v_clock.position;
    INSERT INTO efface.clocks VALUES (v_clock.*);
END $$;

-- Runs in the forget's transaction. It does nothing if `p_received` is null.
CREATE FUNCTION efface.start_clock(
    p_position bigint, p_received date, p_law text, p_extended boolean, p_due date, p_actor text
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF p_received IS NULL THEN
        RETURN;
    ELSIF efface._merge_clock(p_position, p_received, p_law, p_extended, p_due) THEN
        PERFORM efface._record_clock(p_position, p_actor);
    END IF;
END $$;

-- An extension that is recorded after the deadline does not move it. Returns the ledger's head.
CREATE FUNCTION efface.extend_clock(p_tenant uuid, p_position bigint, p_due date, p_actor text)
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._lock_tenant(p_tenant, true);
    UPDATE efface.clocks SET extended = true, extended_late = due < efface._get_utc_date(),
        due = CASE WHEN due < efface._get_utc_date() THEN due ELSE p_due END
    WHERE position = p_position AND NOT extended;
    IF FOUND THEN
        PERFORM efface._record_clock(p_position, p_actor);
    END IF;
    RETURN efface._get_ledger_head();
END $$;

-- Reads only unfinished requests, so its cost does not grow with the ledger.
CREATE FUNCTION efface._get_running_clocks()
RETURNS TABLE ("position" bigint, batch bigint, "row" integer, due date, held boolean)
LANGUAGE sql STABLE AS $$
    WITH unerased AS (SELECT position FROM efface.requests WHERE erased_at IS NULL)
    SELECT pending.position, NULL::bigint, NULL::integer, c.due, pending.held
    FROM (
        SELECT position, bool_or(held) AS held FROM (
            SELECT position, false FROM unerased
            UNION ALL
            SELECT position, true FROM efface.held_items WHERE resumed_by IS NULL
            UNION ALL
            SELECT position, false FROM efface.held_items
            WHERE resumed_by = ANY (ARRAY (SELECT position FROM unerased))
        ) candidates (position, held)
        GROUP BY position
    ) pending, LATERAL (
        SELECT due FROM efface.clocks WHERE position = pending.position OFFSET 0) c
    UNION ALL
    SELECT NULL, batch, "row", due, false FROM efface.staged_rows WHERE due IS NOT NULL
$$;

CREATE FUNCTION efface._get_clocks_with_tenants() RETURNS TABLE (
    tenant uuid, "position" bigint, batch bigint, "row" integer, due date, held boolean
) LANGUAGE sql STABLE AS $$
    SELECT coalesce(l.tenant, b.tenant), c.* FROM efface._get_running_clocks() c
    LEFT JOIN efface.ledger l ON l.position = c.position
    LEFT JOIN efface.batches b ON b.number = c.batch
$$;

-- With `p_cached`, only the earliest few clocks, as `refresh_status_cache` found them.
CREATE FUNCTION efface._get_tenant_clocks(p_tenant uuid, p_cached boolean DEFAULT false)
RETURNS TABLE ("position" bigint, batch bigint, "row" integer, due date, held boolean)
LANGUAGE sql STABLE AS $$
    SELECT position, batch, "row", due, held FROM efface._get_clocks_with_tenants()
    WHERE NOT p_cached AND tenant = p_tenant
    UNION ALL
    SELECT position, batch, "row", due, held FROM efface.cached_clocks c
    WHERE p_cached AND tenant = p_tenant AND CASE WHEN position IS NULL
        THEN EXISTS (SELECT FROM efface.staged_rows WHERE (batch, "row") = (c.batch, c."row"))
        ELSE true END
$$;

CREATE FUNCTION efface.list_due_requests(p_tenant uuid, p_limit integer, p_cached boolean)
RETURNS TABLE (
    due date, overdue boolean, held boolean, request text, batch text, "row" integer,
    law text, received date, extended boolean, "case" text, status text
) LANGUAGE sql STABLE AS $$
    SELECT page.due, page.due < efface._get_utc_date(), page.held, l.id::text, b.id::text,
        page."row", coalesce(c.law, s.law), coalesce(c.received, s.received),
        coalesce(c.extended, s.extended),
        coalesce(l.reason, b.reason, (efface.list_request_cases(page.position))[1]),
        CASE WHEN page.held THEN 'held' WHEN page.position IS NOT NULL THEN 'fenced'
            ELSE coalesce(efface._get_waiting_status(b), 'queued') END
    FROM (
        SELECT * FROM efface._get_tenant_clocks(p_tenant, p_cached)
        ORDER BY due, position, batch, "row" LIMIT p_limit) page
    LEFT JOIN efface.ledger l ON l.position = page.position
    LEFT JOIN efface.clocks c ON c.position = page.position
    LEFT JOIN efface.batches b ON b.number = page.batch
    LEFT JOIN efface.staged_rows s ON (s.batch, s."row") = (page.batch, page."row")
    ORDER BY page.due, page.position, page.batch, page."row"
$$;

-- Whether the day `p_due` ended before the request at `p_position` was erased.
CREATE FUNCTION efface._is_deadline_missed(p_position bigint, p_due date) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT (coalesce((merged.request).erased_at, now()) AT TIME ZONE 'UTC')::date > p_due
    FROM efface.requests r, efface._merge_releases(r) merged WHERE r.position = p_position
$$;

-- Records the result of up to `p_limit` clocks whose due date has passed.
CREATE FUNCTION efface.settle_clocks(p_limit integer) RETURNS void LANGUAGE sql AS $$
    SELECT efface._require_verified();
    UPDATE efface.clocks c SET is_missed = efface._is_deadline_missed(position, due),
        settled_tenant = (SELECT tenant FROM efface.ledger WHERE position = c.position)
    WHERE position = ANY (ARRAY (
        SELECT position FROM efface.clocks WHERE is_missed IS NULL AND due < efface._get_utc_date()
        ORDER BY due LIMIT p_limit FOR UPDATE SKIP LOCKED))
$$;

-- The requests that were not erased by their due date, whether or not they are now.
CREATE FUNCTION efface._get_missed_requests() RETURNS TABLE ("position" bigint, tenant uuid)
LANGUAGE sql STABLE AS $$
    SELECT position, settled_tenant FROM efface.clocks WHERE is_missed
    UNION ALL
    SELECT position, (SELECT tenant FROM efface.ledger WHERE position = c.position)
    FROM efface.clocks c
    WHERE is_missed IS NULL AND due < efface._get_utc_date()
        AND efface._is_deadline_missed(position, due)
$$;

-- One row for each tenant. `missed` includes the overdue rows that are not fenced yet.
CREATE FUNCTION efface._count_deadlines() RETURNS SETOF efface.cached_deadline_counts
LANGUAGE sql STABLE AS $$
    SELECT tenant, count(due), count(*) FILTER (WHERE due < efface._get_utc_date()),
        count(*) FILTER (WHERE due - efface._get_utc_date() BETWEEN 0 AND 7),
        count(*) FILTER (WHERE held), min(due), count(*) FILTER (WHERE is_missed)
    FROM (
        SELECT tenant, due, held, position IS NULL AND due < efface._get_utc_date()
        FROM efface._get_clocks_with_tenants()
        UNION ALL SELECT tenant, NULL, false, true FROM efface._get_missed_requests()
    ) clocks (tenant, due, held, is_missed)
    GROUP BY tenant
$$;

-- A null `p_tenant` means all tenants.
CREATE FUNCTION efface.get_deadline_counts(p_tenant uuid, p_cached boolean) RETURNS TABLE (
    running bigint, overdue bigint, due_in_a_week bigint, held bigint, next_due date, missed bigint
) LANGUAGE sql STABLE AS $$
    SELECT coalesce(sum(running), 0), coalesce(sum(overdue), 0), coalesce(sum(due_in_a_week), 0),
        coalesce(sum(held), 0), min(next_due), coalesce(sum(missed), 0)
    FROM (
        SELECT * FROM efface._count_deadlines() WHERE NOT p_cached
        UNION ALL SELECT * FROM efface.cached_deadline_counts WHERE p_cached) counts
    WHERE tenant = coalesce(p_tenant, tenant)
$$;
