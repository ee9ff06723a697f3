"""Triggering scrubs, and writing ciphertext that no generation references."""

import uuid

import psycopg
from harness import wait_until


def run_scrub(memory):
    """Run a complete scrub, by forgetting a subject that has no data."""
    return memory.forget_subject(uuid.uuid4().hex, wait="scrubbed")


def run_routine_scrub(stack, generations):
    """Make routine scrubs due until the tombstones of `generations` are cleared."""
    make_due = "UPDATE efface.installation SET routine_scrub_at = now() - interval '1 day'"
    cleared = "SELECT FROM efface.tombstones WHERE generation = ANY (%s) AND state = 'cleared'"
    wait_until(
        lambda: (
            len(stack.run_sql(cleared, generations)) == len(generations) or stack.run_sql(make_due)
        )
    )


def write_and_roll_back(memory, *arguments, **options):
    """Call `memory.write` in a transaction that rolls back. Return its key id and ciphertext."""
    database = memory.session.database
    with database.transaction():
        generation = memory.write(*arguments, **options)
        query = "SELECT key_id, ciphertext FROM efface.contents WHERE generation = %s"
        [(key_id, ciphertext)] = database.fetch_rows(query, generation)
        raise psycopg.Rollback
    return key_id, ciphertext
