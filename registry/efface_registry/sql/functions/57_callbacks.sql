-- Callbacks for jobs that are waiting or finished. They are retried until they succeed.

-- Tells the sender of a job that waits its batch's id and start time.
CREATE FUNCTION efface.schedule_waiting_callback(p_batch bigint) RETURNS void LANGUAGE sql AS $$
    UPDATE efface.batches b SET callback_at = now()
    WHERE number = p_batch AND efface._get_waiting_status(b) IS NOT NULL
        AND callback_at IS NULL AND callback_attempts = 0
$$;

-- The claim is a one-minute lease, so another process retries if the sender crashes.
CREATE FUNCTION efface.claim_callback() RETURNS SETOF bigint LANGUAGE sql AS $$
    WITH next_batch AS (
        SELECT number FROM efface.batches WHERE callback_at <= now()
        ORDER BY callback_at LIMIT 1 FOR UPDATE SKIP LOCKED
    )
    UPDATE efface.batches SET callback_at = now() + interval '1 minute'
    WHERE number = (SELECT number FROM next_batch) RETURNING number
$$;

-- The backoff doubles up to an hour, with jitter. `p_retry_after`, in seconds, can lengthen it.
-- A batch that has finished since the attempt began keeps its final callback.
CREATE FUNCTION efface.record_callback_attempt(
    p_batch bigint, p_was_finished boolean, p_error text, p_retry_after float8
) RETURNS void LANGUAGE sql AS $$
    UPDATE efface.batches SET callback_attempts = callback_attempts + 1, callback_error = p_error,
        callback_at = CASE WHEN p_error IS NOT NULL THEN now() + make_interval(secs => greatest(
            p_retry_after, least(3600, 2 ^ least(callback_attempts, 12)) * (1 - random() / 5))) END
    WHERE number = p_batch AND p_was_finished = (finished_at IS NOT NULL)
$$;
