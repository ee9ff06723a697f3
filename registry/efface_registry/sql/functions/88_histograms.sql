-- Latency histograms of finished requests.

-- Counts the requests that a watermark has passed since the last call, each exactly once, in
-- whichever process locks the cursor first. Returns whether more remain.
CREATE FUNCTION efface.update_latency_histograms(p_bounds double precision[], p_limit integer)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    v_watermarks record := efface.get_watermarks();
    v_cursor record;
    v_max_position bigint;
    v_has_more boolean := false;
BEGIN
    FOR v_cursor IN
        SELECT t.stage, t.position, stage_watermark.position AS stage_watermark
        FROM efface.histogram_cursors t
        JOIN (VALUES ('erased', v_watermarks.watermark), ('scrubbed', v_watermarks.scrub_watermark))
            stage_watermark (stage, position) USING (stage)
        WHERE t.position < stage_watermark.position FOR UPDATE OF t SKIP LOCKED
    LOOP
        v_max_position := least(v_cursor.stage_watermark, v_cursor.position + p_limit);
        v_has_more := v_has_more OR v_max_position < v_cursor.stage_watermark;
        INSERT INTO efface.latency_histograms AS t
        SELECT CASE WHEN span = 'ever' THEN '00000000-0000-0000-0000-000000000000' ELSE tenant END,
            span, CASE WHEN span = 'ever' THEN 'epoch' ELSE date_trunc(span, minute, 'UTC') END,
            v_cursor.stage, bound, sum(requests), sum(records), sum(seconds), max(max_seconds)
        FROM (
            SELECT l.tenant, date_trunc('minute', finished) AS minute,
                p_bounds[cardinality(p_bounds) - width_bucket(-latency_seconds, negated) + 1]
                    AS bound,
                count(*) AS requests, sum(r.records) AS records, sum(latency_seconds) AS seconds,
                max(latency_seconds) AS max_seconds
            FROM efface.requests r,
                LATERAL (SELECT * FROM efface.ledger WHERE position = r.position OFFSET 0) l,
                -- Negated, since width_bucket includes the lower bound, not the upper.
                (SELECT array_agg(-b ORDER BY b DESC) FROM unnest(p_bounds) b) bounds (negated),
                LATERAL (
                    SELECT CASE v_cursor.stage WHEN 'erased' THEN erased_at ELSE scrubbed_at END)
                    stage (finished),
                LATERAL (SELECT greatest(date_part('epoch', finished - l.at), 0))
                    latency (latency_seconds)
            WHERE r.position > v_cursor.position AND r.position <= v_max_position AND r.held = 0
            GROUP BY 1, 2, 3
        ) by_minute, unnest('{minute,hour,day,ever}'::text[]) span
        GROUP BY 1, 2, 3, bound
        ON CONFLICT (tenant, span, start, stage, bound) DO UPDATE SET
            requests = t.requests + excluded.requests, records = t.records + excluded.records,
            seconds = t.seconds + excluded.seconds,
            max_seconds = greatest(t.max_seconds, excluded.max_seconds);
        UPDATE efface.histogram_cursors SET position = v_max_position WHERE stage = v_cursor.stage;
        DELETE FROM efface.latency_histograms t
        USING (VALUES ('minute', interval '2 hours'), ('hour', '2 days'), ('day', '32 days'))
            retention (span, age)
        WHERE t.span = retention.span AND t.start < now() - retention.age
            AND t.stage = v_cursor.stage;
    END LOOP;
    RETURN v_has_more;
END $$;
