"""`python killed_migration.py STEP ARGUMENT...` runs the CLI, which gets SIGKILL at STEP."""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

from efface_registry.db import migrations
from efface_registry.db.pool import Database
from efface_registry.repositories import keyring, plaintext_conversion
from efface_stores.keyring.tree_file import TreeFile
from efface_workers import keyring_admin


def is_query_with(text):
    return lambda database, query, *arguments: text in query


# Each step is (owner, function name, call number, predicate that selects the calls to count).
# The process is killed when that call returns.
STEPS = {
    "after_schema_change": (migrations, "migrate", 1, None),
    "during_keyring_creation": (TreeFile, "replace_tree", 1, None),
    "after_keyring_creation": (keyring_admin, "create_keyring", 1, None),
    "after_binding": (keyring_admin, "bind_keyring", 1, None),
    "during_registration": (
        *(Database, "call_function", 1),
        lambda database, *arguments: arguments[:2] == ("register_instance", "keyring"),
    ),
    "after_registration": (keyring_admin, "register_first_instance", 1, None),
    "after_listing_the_backup": (keyring, "start_backup", 1, None),
    "during_backup": (
        *(TreeFile, "replace_tree", 1),
        lambda *arguments: Path(sys.argv[-1], "keyring.tmp").exists(),
    ),
    "before_dating_the_backup": (keyring_admin, "write_copy", 1, None),
    "after_backup": (keyring_admin, "write_backup", 1, None),
    "inside_first_table": (Database, "fetch_rows", 2, is_query_with("INTO efface.contents")),
    "between_tables": (Database, "fetch_rows", 2, is_query_with("pin_key_leases")),
    "before_committing_a_table": (plaintext_conversion, "_convert_table", 2, None),
    "after_dropping_the_replicas": (Database, "fetch_rows", 1, is_query_with("CASCADE")),
    "before_final_drop": (Database, "fetch_rows", 1, is_query_with("SET encrypted_at")),
}


def install_kill_hook(owner, function_name, call_number, is_counted):
    original, call_counter = getattr(owner, function_name), itertools.count(1)

    def call_and_kill(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if (is_counted is None or is_counted(*arguments)) and next(call_counter) == call_number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, function_name, call_and_kill)


if __name__ == "__main__":
    install_kill_hook(*STEPS[sys.argv.pop(1)])
    plaintext_conversion._PAGE_SIZE = 16  # Each table then has several pages.
    runpy.run_module("efface", run_name="__main__")
