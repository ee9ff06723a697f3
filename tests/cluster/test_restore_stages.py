"""Calls at each stage of the documented restore: DROP DATABASE, CREATE DATABASE, pg_restore."""

import asyncio
import subprocess
from contextlib import ExitStack

import httpx2
import psycopg
import pytest
from harness import KEYRING, STORES, Stack, wait_until
from psycopg.conninfo import make_conninfo

import efface
from efface.langgraph import EffaceStore
from efface.local.programs import find_postgres
from efface.local.state import get_local_url
from efface_workers.provision import provision_installation


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    module_stack = Stack(tmp_path_factory.mktemp("restore-stages")).start()
    yield module_stack
    module_stack.stop()


def run_postgres_tool(name, *arguments):
    command = [find_postgres() / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def execute_as_admin(stack, statement):
    url = make_conninfo(stack.settings.database_url, dbname="postgres")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


def create_remote_host(stack, directory, database_url):
    """Return a home with the stack's keys, and no journal."""
    host = Stack(directory, f'database_url = "{database_url}"\n')
    (directory / "keys").symlink_to(stack.home / "keys")
    return host


def restore_in_stages(stack, backup):
    """Restore `backup`, yielding the name of each incomplete stage that has been reached."""
    execute_as_admin(stack, "DROP DATABASE efface WITH (FORCE)")
    yield "dropped"
    execute_as_admin(stack, "CREATE DATABASE efface")
    yield "empty"
    listing = run_postgres_tool("pg_restore", "--list", backup).splitlines()
    entries = [line for line in listing if not line.startswith(";")]
    start = 0
    for marker in (
        " FUNCTION efface ",
        " TABLE efface installation ",
        " TABLE efface schema_version ",
        " TABLE DATA efface installation ",
        " TABLE DATA efface schema_version ",
        " CONSTRAINT efface ",
        " INDEX efface ",
        None,
    ):
        matches = (index + 1 for index, entry in enumerate(entries) if marker in entry)
        end = next(matches) if marker else len(entries)
        assert end > start, marker
        (list_file := backup.with_name("list")).write_text("\n".join(entries[start:end]))
        url = stack.settings.database_url
        run_postgres_tool("pg_restore", "--exit-on-error", "-L", list_file, "-d", url, backup)
        start = end
        if marker:
            yield marker.strip()


def build_calls(client, receipt, batch):
    return {
        "read": lambda: client.read("user:bo", "diet"),
        "read forgotten": lambda: client.read("user:ana", "diet"),
        "write": lambda: client.write("user:ana", "diet", "late"),
        "records": lambda: list(client.records("user:ana")),
        "scopes": lambda: list(client.scopes()),
        "search": lambda: client.search("user:bo", "vegan"),
        "delete": lambda: client.delete("user:cy", "diet"),
        "forget": lambda: client.forget_subject("cy", wait="fenced"),
        "forget list": lambda: client.forget_subjects(["cy"], wait="fenced"),
        "preview": lambda: client.preview(subject="ana"),
        "lookup": lambda: client.lookup(subject="ana"),
        "receipt": lambda: client.receipt(receipt.id),
        "certificate": lambda: client.certificate(receipt.id),
        "batch": lambda: client.batch(batch.id),
        "batch summary": batch.summary,
        "batches": client.batches,
        "due": client.due,
        "clock": lambda: client.clock(receipt.id),
        "confirm": lambda: client.confirm("crm", receipt.id),
        "audit": client.audit,
        "sync": lambda: client.sync(0),
        "set ttl": lambda: client.set_ttl("org:acme", 60),
        "revoke token": lambda: client.revoke_token("tok_0"),
        "sign-in link": lambda: client.sign_in_link("http://localhost"),
        "hold": lambda: client.hold("cy", reason="CASE-1"),
        "holds": client.holds,
        "export": lambda: client.export("ana"),
        "status": client.status,
        "instances": client.instances,
        "tokens": client.tokens,
        "create token": lambda: client.create_token("admin"),
        "async read": lambda: asyncio.run(efface.AsyncClient(client).read("user:bo", "diet")),
        "store get": lambda: EffaceStore(client).get(("memories",), "k"),
    }


def find_unexpected_outcomes(calls):
    """Return the outcome of each of `calls` that does not raise Unavailable."""
    outcomes = {}
    for name, call in calls.items():
        try:
            outcomes[name] = call()
        except efface.Unavailable:
            continue
        except Exception as error:
            outcomes[name] = error
    return outcomes


def test_every_call_is_unavailable_until_the_restore_is_complete(stack, mem, tmp_path):
    mem.write("user:ana", "diet", "peanuts")
    mem.write("user:bo", "diet", "vegan")
    batch = mem.forget_subjects(["dee"])
    headers = {"Authorization": f"Bearer {mem.create_token('admin').token}"}
    database_url, backup = stack.settings.database_url, tmp_path / "dump"
    run_postgres_tool("pg_dump", "-Fc", "-f", backup, database_url)
    receipt = mem.forget_subject("ana")
    remote_host = create_remote_host(stack, tmp_path / "remote", database_url)

    def get_http_status():
        url = f"{get_local_url(stack.home)}/v1/due"
        return httpx2.get(url, headers=headers, trust_env=False, timeout=60).status_code

    with remote_host.connect(mem.tenant) as remote_client, ExitStack() as pause:
        remote_calls = build_calls(remote_client, receipt, remote_client.batch(batch.id))
        for stage in restore_in_stages(stack, backup):
            calls = build_calls(mem, receipt, batch) | {
                "connect": lambda: stack.connect(mem.tenant),
                "remote read": remote_calls["read"],
            }
            if stage != "empty":  # Without a journal or a history, that is a new database.
                calls["remote connect"] = lambda: remote_host.connect(mem.tenant)
                calls["migrate"] = lambda: provision_installation(stack.settings)
            assert find_unexpected_outcomes(calls) == {}, stage
            assert get_http_status() == 503, stage
            if stage == "INDEX efface":
                pause.enter_context(stack.pause_processes("scheduler", "service", KEYRING, *STORES))
        # The database is complete, but no process with the journal has replayed it yet.
        assert find_unexpected_outcomes(remote_calls) == {}

    assert mem.read("user:bo", "diet").value == "vegan"
    with pytest.raises(efface.MemoryForgotten):
        mem.read("user:ana", "diet")
    assert mem.receipt(receipt.id, wait="erased").records == 1
    wait_until(lambda: get_http_status() == 200)


@pytest.mark.parametrize("setup_sql", ["SELECT", "CREATE SCHEMA efface"])
def test_a_database_that_was_never_migrated_is_a_setup_error(stack, tmp_path, setup_sql):
    execute_as_admin(stack, "DROP DATABASE IF EXISTS unused WITH (FORCE)")
    execute_as_admin(stack, "CREATE DATABASE unused")
    url = make_conninfo(stack.settings.database_url, dbname="unused")
    host = create_remote_host(stack, tmp_path / "host", url)
    host.run_sql(setup_sql)
    with pytest.raises(efface.SetupError, match="efface migrate"):
        host.connect()
    with host.connect_postgres(application_name="pg_restore"), pytest.raises(efface.Unavailable):
        host.connect()
    provision_installation(host.settings)
    with host.connect() as client:
        assert client.write("user:bo", "diet", "vegan")
