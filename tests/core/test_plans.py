"""Query plans are cached, so a plan made for an empty table must stay cheap as it grows."""

from harness import wait_until


def test_no_index_can_be_fully_scanned_for_the_leading_column_of_another_index(stack):
    scannable_indexes = stack.run_sql(
        """
        SELECT DISTINCT candidate.indexrelid::regclass::text
        FROM pg_index candidate JOIN pg_index other USING (indrelid) JOIN pg_class ON oid = indrelid
        WHERE relnamespace = 'efface'::regnamespace AND NOT candidate.indisprimary
            AND candidate.indpred IS NULL AND other.indkey[0] = ANY ((candidate.indkey::int2[])[1:])
        """
    )
    assert scannable_indexes == [
        ("slot_assignments_by_instance",)
    ]  # Its size is fixed by the slots.


def test_a_queue_with_many_dead_rows_is_vacuumed(stack):
    count_query = "SELECT pg_stat_get_vacuum_count('efface.backlog'::regclass)"
    [(vacuum_count,)] = stack.run_sql(count_query)
    with stack.connect_postgres(autocommit=False) as connection:
        connection.execute(
            "INSERT INTO efface.backlog SELECT 0, 'index', 0, generate_series(1, 15000)"
        )
        connection.rollback()
    wait_until(lambda: stack.run_sql(count_query) > [(vacuum_count,)])
