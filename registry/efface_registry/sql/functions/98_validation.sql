SET LOCAL check_function_bodies = on;
SELECT CASE lanname WHEN 'sql' THEN fmgr_sql_validator(p.oid) ELSE plpgsql_validator(p.oid) END
FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE pronamespace = 'efface'::regnamespace;
