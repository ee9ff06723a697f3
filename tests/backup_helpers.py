"""Dumping and restoring a stack's database, as the backup guide describes."""

import subprocess

import psycopg
from psycopg.conninfo import make_conninfo

from efface.local.programs import find_postgres


def run_postgres_tool(name, *arguments):
    process = subprocess.run([find_postgres() / name, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def dump_database(stack, directory):
    run_postgres_tool("pg_dump", "-Fc", "-f", directory / "dump", stack.settings.database_url)
    return directory / "dump"


def run_admin_statements(stack, *statements):
    url = make_conninfo(stack.settings.database_url, dbname="postgres")
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def restore_database(stack, backup):
    """Restore `backup` into a new database, with the workers running."""
    run_admin_statements(stack, "DROP DATABASE efface WITH (FORCE)", "CREATE DATABASE efface")
    run_postgres_tool("pg_restore", "--exit-on-error", "-d", stack.settings.database_url, backup)
