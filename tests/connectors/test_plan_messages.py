"""What the commands say about people who are only in a connected database."""

import csv
import re
import sqlite3
from contextlib import closing

import pytest
from harness import QUICK_EMBEDDER, Stack, wait_until

import efface

SETTINGS = f"""subject_id_type = "user_id"
{QUICK_EMBEDDER}
[stores.app]
type = "sql"
url = "sqlite:///app.db"
plan = "plan.toml"
"""
PLAN = """
[tables.users]
match = { email = "email" }
emit = { email = "email", id = "user_id" }
action = "mask"
set = { email = "{random}@erased.invalid" }
keep = ["id"]

[tables.events]
match = { "payload.user_id" = "user_id" }
action = "delete"
"""
NAMES = ["ana", "bo", "cy", "di", "ed", "flo"]


def run_sql(stack, statement, *parameters):
    with closing(sqlite3.connect(stack.home / "app.db")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


@pytest.fixture(scope="module")
def app_stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("messages"), SETTINGS)
    (stack.home / "plan.toml").write_text(PLAN)
    run_sql(stack, "CREATE TABLE users (id integer PRIMARY KEY, email text)")
    run_sql(stack, "CREATE TABLE events (id integer PRIMARY KEY, payload json)")
    for id, name in enumerate(NAMES, 1):
        run_sql(stack, "INSERT INTO users VALUES (?, ?)", id, f"{name}@example.com")
        run_sql(stack, "INSERT INTO events VALUES (?1, json_object('user_id', ?1))", id)
    yield stack.start()
    stack.stop()


def run_command(stack, *arguments):
    process = stack.run_cli(*arguments, tenant="default")
    return re.sub(" +", " ", process.stdout + process.stderr)


def run_file(stack, names, *options):
    """Return the output, and the report's rows, of a forget of the people called `names`."""
    path, report = stack.home / "requests.csv", stack.home / "report.csv"
    path.write_text("email\n" + "".join(f"{name}@example.com\n" for name in names))
    output = run_command(stack, "forget", path, "--report", report, *options)
    return output, list(csv.DictReader(report.read_text("utf-8-sig").splitlines()))


def test_a_hold_says_where_the_person_is_known_and_what_stays_readable(app_stack):
    hold = "--subject", "di@example.com", "--reason", "CASE-1"
    output = run_command(app_stack, "hold", *hold)
    assert ("the person's data in app" in output, "Check the" in output) == (True, False)
    with app_stack.connect("default") as memory:
        assert memory.hold("dj@example.com", reason="CASE-2").stores == []

    assert "Entries in app, kept by a hold 2" in run_command(
        app_stack, "forget", "--subject", "4", "--dry-run"
    )
    output = run_command(app_stack, "forget", "--subject", "4")
    assert "Kept by a hold any entries in connected stores" in output
    assert "readable in any connected store" in output
    assert "Found entries in stores, and no live record" in run_command(app_stack, "release", *hold)


def test_a_repeated_forget_names_the_request_that_erased_the_person(app_stack):
    with app_stack.connect("default") as memory:
        first = memory.forget_subject("ana@example.com", wait="scrubbed")
        second = memory.forget_subject("ana@example.com", wait="scrubbed")
        assert (first.earlier_request, second.earlier_request) == (None, first.id)
        for _ in range(2):
            assert memory.forget_subject("anna@example.com").earlier_request is None
    output = run_command(app_stack, "forget", "--subject", "ana@example.com")
    assert (f"after the request {first.id}" in output, "Nothing matched" in output) == (True, False)
    output, [row] = run_file(app_stack, ["ana"], "--yes")
    assert (row["result"], row["receipt"]) == ("scrubbed", first.id)
    assert "MATCHED NOTHING" not in output


def test_previews_and_reports_use_the_connected_stores_counts(app_stack):
    output, rows = run_file(app_stack, ["bo", "bob", "cy"], "--dry-run")
    assert "1 request would MATCH NOTHING (row 3)" in output
    assert [row["result"] for row in rows] == ["would erase", "would match nothing", "would erase"]
    for name, is_unknown in (("bo", False), ("bob", True)):
        output = run_command(app_stack, "forget", "--subject", f"{name}@example.com", "--dry-run")
        assert ("Nothing would match" in output) == is_unknown
    _, [row] = run_file(app_stack, ["bo"], "--yes")
    assert row["detail"] == "entries in connected stores: 2"


def test_a_pending_request_has_found_nothing_so_far_and_names_what_waits(app_stack):
    run_sql(app_stack, "ALTER TABLE users RENAME TO people")
    try:
        with app_stack.connect("default") as memory:
            id = memory.forget_subject("eve@example.com", wait="fenced").id
            wait_until(lambda: any(ack.error for ack in memory.receipt(id).stores))
            output = run_command(app_stack, "receipt", id, "--wait", "erased", "--timeout", "0.1")
            findings = {(item.store, item.kind): item for item in memory.audit().findings}
    finally:
        run_sql(app_stack, "ALTER TABLE people RENAME TO users")
    assert findings["app", "lagging"].meaning.startswith("requests")
    assert "Found nothing so far" in output
    assert "inverted_index waits for the store app" in output


def test_up_registers_a_changed_plan_whose_mistyped_type_keeps_requests_open(app_stack):
    (app_stack.home / "plan.toml").write_text(PLAN.replace('" = "user_id"', '" = "userid"'))
    app_stack.start()
    with app_stack.connect("default") as memory:
        id = memory.forget_subject("5", wait="fenced").id
        [error] = wait_until(
            lambda: [a.error for a in memory.receipt(id).stores if a.error and a.store == "app"]
        )
        assert "matches the id type userid" in error
        with pytest.raises(efface.CascadeIncomplete):
            memory.certificate(id)

    (app_stack.home / "plan.toml").write_text(PLAN)
    app_stack.start()
    with app_stack.connect("default") as memory:
        memory.receipt(id, "erased")
    assert run_sql(app_stack, "SELECT id FROM events WHERE id >= 5") == [(6,)]
