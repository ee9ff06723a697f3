"""A scrub changes a Postgres server's files only through the server, and reports the rest."""

import sys
from contextlib import closing

import psycopg
import pytest
from application import select_subjects
from harness import make_canary

from efface.diagnostics import residue
from efface_stores.connectors.postgres_table import PostgresTable

requires_procfs = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows open files")


@pytest.fixture
def connector(app):
    app.run_sql("CREATE TABLE scrubbed_users (id text); INSERT INTO scrubbed_users VALUES ('ben')")
    with closing(PostgresTable(app.postgres.url, "scrubbed_users", "id", scrub=True)) as table:
        yield table
    remaining_rows = app.run_sql("SELECT * FROM scrubbed_users")
    app.run_sql("DROP TABLE scrubbed_users")
    assert remaining_rows == [("ben",)]


def get_residue(steps):
    return [step for step in steps if step and not step.blocking]


def is_in_unlinked_file(app, word):
    files = residue._list_deleted_open_files(app.postgres.home)
    return any(word.encode() in path.read_bytes() for _, path in files)


def test_a_retried_scrub_leaves_an_uncommitted_table_intact(app, connector):
    with psycopg.connect(app.postgres.url) as application:
        application.execute("CREATE TABLE imported AS SELECT generate_series(1, 10000) AS number")
        [(path,)] = application.execute("SELECT pg_relation_filepath('imported')")
        app.run_sql("CHECKPOINT")
        before = (app.postgres.data_directory / path).read_bytes()
        steps = iter(connector.remove_bytes(again=True))
        reported = []
        for step in filter(None, steps):
            reported.append(step.text)
            if step.blocking:
                break
        assert (app.postgres.data_directory / path).read_bytes() == before != b""
    reported += [step.text for step in get_residue(steps)]
    assert path not in " ".join(reported)
    assert app.run_sql("SELECT count(*) FROM imported") == [(10000,)]
    app.run_sql("DROP TABLE imported")


def test_an_orphaned_file_is_reported_and_left_intact(app, connector):
    [(table_path,)] = app.run_sql("SELECT pg_relation_filepath('scrubbed_users')")
    orphan = (app.postgres.data_directory / table_path).with_name("4000000000")
    orphan.write_bytes(b"left by a crash")
    try:
        [reported] = get_residue(connector.remove_bytes(again=False))
        assert (reported.lasting, reported.text.endswith("/4000000000")) == (True, True)
        assert orphan.read_bytes() == b"left by a crash"
    finally:
        orphan.unlink()
    assert get_residue(connector.remove_bytes(again=True)) == []


def insert_and_purge(session, connector):
    word = make_canary()
    session.execute("INSERT INTO scrubbed_users VALUES (%s)", [word])
    assert connector.purge(select_subjects(word)) == {word: 1}
    return word


@requires_procfs
def test_an_applications_session_with_unlinked_wal_is_reported_and_not_terminated(app, connector):
    with psycopg.connect(app.postgres.url, autocommit=True) as application:
        word = insert_and_purge(application, connector)
        [reported] = get_residue(connector.remove_bytes(again=False))
        assert f"process {application.info.backend_pid})" in reported.text
        assert is_in_unlinked_file(app, word)
        assert application.execute("SELECT 1").fetchall() == [(1,)]
    assert get_residue(connector.remove_bytes(again=True)) == []
    assert not is_in_unlinked_file(app, word)


@requires_procfs
def test_another_connectors_idle_session_is_terminated_and_reconnects(app, connector):
    word = make_canary()
    app.run_sql("INSERT INTO scrubbed_users VALUES (%s), ('cy')", word)
    with closing(PostgresTable(app.postgres.url, "scrubbed_users", "id")) as other:
        assert other.purge(select_subjects(word)) == {word: 1}
        assert get_residue(connector.remove_bytes(again=False)) == []
        assert not is_in_unlinked_file(app, word)
        assert other.purge(select_subjects("cy")) == {"cy": 1}
