-- Queue tables grow and shrink faster than their statistics are updated, and a plan made for an
-- empty table would be cached. Every function is written to use indexes, so each entry point
-- (those without an underscore) disables other plans, for itself and its callees.
DO $$
DECLARE
    v_function regprocedure;
BEGIN
    FOR v_function IN
        SELECT oid FROM pg_proc
        WHERE pronamespace = 'efface'::regnamespace AND NOT starts_with(proname, '_')
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET enable_seqscan = off SET enable_hashjoin = off
            SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan',
            v_function);
    END LOOP;
END $$;
