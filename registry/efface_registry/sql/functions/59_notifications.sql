-- Choosing the workers to notify.

-- The instances that have work and have not been notified recently. The interval grows for an
-- unresponsive instance. An idle one is notified periodically, as a liveness check.
CREATE FUNCTION efface.claim_notifications() RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM efface._require_verified();
    PERFORM set_config('synchronous_commit', 'off', true);
    RETURN QUERY
    UPDATE efface.instances SET notified_at = now() WHERE id = ANY (ARRAY (
        SELECT i.id FROM efface.instances i, efface.installation config
        WHERE config.singleton AND i.retired_at IS NULL
            AND coalesce(
                now() - i.notified_at > least(interval '2 s', (now() - i.seen_at) / 8), true)
            AND (i.seen_at IS NULL OR i.seen_at < now() - interval '2 s' OR i.rebuild OR i.moving
                OR i.scrubs AND i.scrubbed_epoch < config.scrub_epoch
                OR i.audit_number < config.audit_number
                OR EXISTS (SELECT FROM efface.outbox WHERE instance = i.id AND retry_at <= now()
                    OFFSET 0)
                OR efface._has_new_tasks(i.id, 'purge') OR efface._has_new_tasks(i.id, 'index')
                OR efface._has_due_retries(i.id, 'purge') OR efface._has_due_retries(i.id, 'index')
                OR i.role = 'primary' AND (SELECT min(expires_at) FROM efface.records) <= now())
        FOR NO KEY UPDATE OF i SKIP LOCKED))
    RETURNING name;
END $$;
