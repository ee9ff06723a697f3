"""Mutations: each breaks one mechanism by replacing a SQL routine in a test's own database."""

import contextlib


@contextlib.contextmanager
def replace_routine(stack, routine, body):
    """Give `routine` the PL/pgSQL `body`, which may call `original.ROUTINE`."""
    [(definition, arguments, result_type)] = stack.run_sql(
        """
        SELECT pg_get_functiondef(oid), pg_get_function_arguments(oid), pg_get_function_result(oid)
        FROM pg_proc WHERE oid = %s::regproc
        """,
        f"efface.{routine}",
    )
    stack.run_sql("CREATE SCHEMA IF NOT EXISTS original")
    stack.run_sql(definition.replace(f"efface.{routine}(", f"original.{routine}(", 1))
    stack.run_sql(
        f"CREATE OR REPLACE FUNCTION efface.{routine}({arguments}) RETURNS {result_type} "
        f"LANGUAGE plpgsql AS $$ BEGIN {body} END $$"
    )
    try:
        yield
    finally:
        stack.run_sql(definition)
        stack.run_sql(f"DROP FUNCTION original.{routine}")


def skip_fence_check(stack):
    """A write commits even if one of its lineage digests is fenced."""
    body = """
        SELECT nullif(r.refusal, 'forgotten'), r.lineage_digests INTO refusal, lineage_digests
        FROM original._validate_write($1) r;
    """
    return replace_routine(stack, "_validate_write", body)


def sweep_by_key(stack):
    """The sweeper removes a key's current generation if any of its generations has expired."""
    body = """
        PERFORM efface._retire_generations(ARRAY (
            SELECT r.generation FROM efface.tombstones t
            JOIN efface.generations g ON g.id = t.generation JOIN efface.records r USING (key)
            WHERE t.cause = 'expired' FOR UPDATE OF r SKIP LOCKED), 'expired');
        RETURN original.sweep_expired($1);
    """
    return replace_routine(stack, "sweep_expired", body)


def skip_cascade_for_absent_keys(stack):
    """A forget that finds no live record sends no targets to the stores."""
    body = """
        DELETE FROM efface.targets t USING efface.requests r
        WHERE t.position = r.position AND r.position = ANY ($1) AND r.reason <> 'live';
        PERFORM original._dispatch_requests($1);
    """
    return replace_routine(stack, "_dispatch_requests", body)


def complete_at_first_ack(stack):
    """A request becomes `erased` when the first store acks it."""
    body = """
        PERFORM original._insert_acks($1, $2, $3, $4);
        UPDATE efface.requests SET erased_at = now()
        WHERE position = ANY ($2) AND erased_at IS NULL;
        RETURN true;
    """
    return replace_routine(stack, "_insert_acks", body)


def ignore_holds(stack):
    """Holds are stored and listed, but retain no record."""
    return replace_routine(stack, "_is_held", "RETURN false;")


def release_all_holds(stack):
    """A release ends every hold on its subject, whatever the reason."""
    body = """
        DELETE FROM efface.holds WHERE digest = ANY (($1).digests);
        PERFORM original._apply_release($1);
    """
    return replace_routine(stack, "_apply_release", body)


def ignore_aliases(stack):
    """A link enters the ledger, but later forgets do not follow it."""
    return replace_routine(stack, "_apply_link", "RETURN;")


def ignore_cancellations(stack):
    """A batch reports its rows as cancelled, but they run when its grace period ends."""
    body = "UPDATE efface.batches SET cancelled_count = size WHERE id = ($1).digests[1];"
    return replace_routine(stack, "_apply_cancellation", body)


def skip_index_scrubs(stack):
    """The indexes count as having scrubbed each epoch as soon as it opens."""
    body = """
        RETURN QUERY SELECT * FROM original.open_scrub_epoch($1);
        UPDATE efface.instances SET (attempted_epoch, rewritten_epoch, scrubbed_epoch) = (
            SELECT scrub_epoch, scrub_epoch, scrub_epoch FROM efface.installation)
        WHERE role = 'index';
    """
    return replace_routine(stack, "open_scrub_epoch", body)


@contextlib.contextmanager
def skip_key_destruction(stack):
    """The keyring acks, but it is given no key to destroy."""
    body = "SELECT '{}', '{}', $1, true INTO first_key_ids, end_key_ids, next_key_id, is_last_page;"
    with (
        replace_routine(stack, "list_epoch_keys", "RETURN;"),
        replace_routine(stack, "find_dead_keys", body),
    ):
        yield


def destroy_live_key(stack):
    """Each scrub also destroys the key of the newest live record that has no TTL."""
    body = """
        RETURN QUERY SELECT * FROM original.list_epoch_keys($1, $2) UNION ALL (
            SELECT key_id, key_id + 1 FROM efface.records JOIN efface.contents USING (generation)
            WHERE expires_at IS NULL ORDER BY generation DESC LIMIT 1);
    """
    return replace_routine(stack, "list_epoch_keys", body)
