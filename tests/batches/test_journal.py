"""The journal's file, and the commands that export and check the ledger."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import make_canary
from psycopg.conninfo import make_conninfo

import efface
from efface_registry.db.pool import Database
from efface_registry.journal import Journal
from efface_registry.repositories import ledger


@pytest.fixture
def journal(mem, tmp_path):
    """A journal that no worker writes to."""
    new_journal = Journal(tmp_path, mem.session.database, mem.session.settings)
    new_journal.create()
    return new_journal


def append_ledger_entries(mem, entry_count=1):
    for _ in range(entry_count):
        mem.forget_subject(make_canary(), wait="fenced")
    return mem.ticket()


def matches_ledger(journal, mem):
    return list(journal.iter_entries()) == list(ledger.iter_entries(mem.session.database))


def test_a_writer_paused_midway_blocks_no_other_and_corrupts_nothing(stack, mem, journal):
    stopped, resume = threading.Event(), threading.Event()

    class BlockingDatabase(Database):
        def fetch_rows(self, *arguments):
            rows = super().fetch_rows(*arguments)
            stopped.set()
            assert resume.wait(60)
            return rows

    # Catch up first, so that the late writer reads a single page.
    journal.sync_to(append_ledger_entries(mem))
    url = make_conninfo(stack.settings.database_url, options="-c timezone=Asia/Kathmandu")
    database = BlockingDatabase(url)
    with ThreadPoolExecutor() as pool:
        late_write = pool.submit(
            Journal(journal.path.parent, database, mem.session.settings).sync_to,
            append_ledger_entries(mem, 5),
        )
        assert stopped.wait(60)
        head = append_ledger_entries(mem, 5)
        assert journal.sync_to(head).position == head
        expected_bytes = journal.path.read_bytes()
        resume.set()
        assert late_write.result().position == head - 5
    database.close()
    assert journal.path.read_bytes() == expected_bytes
    assert matches_ledger(journal, mem)


@pytest.mark.parametrize(
    "partial_entry", [b'{"position":9', bytes(200_000)], ids=["truncated", "zeros"]
)
def test_a_partial_last_entry_is_ignored_and_overwritten(mem, journal, partial_entry):
    last = journal.sync_to(append_ledger_entries(mem))
    with journal.path.open("ab") as file:
        file.write(partial_entry)
    assert journal.read_last_entry() == last
    assert matches_ledger(journal, mem)
    journal.sync_to(append_ledger_entries(mem, 2))
    assert matches_ledger(journal, mem)


def test_a_journal_of_another_history_is_not_continued(mem, journal):
    last = journal.sync_to(append_ledger_entries(mem))
    journal.path.write_text(journal.path.read_text().replace(last.hash, "0" * 64))
    with pytest.raises(efface.SetupError, match="does not continue"):
        journal.sync_to(append_ledger_entries(mem))


def test_an_export_contains_no_subject_and_any_change_to_it_is_detected(stack, mem, tmp_path):
    subject, file = make_canary(), tmp_path / "ledger.jsonl"
    append_ledger_entries(mem, 2)
    receipt = mem.forget_subject(subject, case=(case := make_canary()))
    text = stack.run_cli("ledger", "export").stdout
    assert subject not in text
    assert json.loads(text.splitlines()[-1])["id"] == receipt.id
    head = {"position": receipt.position, "hash": receipt.hash}
    assert stack.run_cli_json("ledger", "verify") == head

    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert stack.run_cli_json("ledger", "verify", file) == head
    *earlier, _, last = text.splitlines(keepends=True)
    for tampered_text, position in (
        (text.replace(case, "DSR-8"), receipt.position),
        ("".join([*earlier, last]), receipt.position - 1),
    ):
        file.write_text(tampered_text)
        for subcommand in ("verify", "replay"):
            message = stack.run_cli_json("ledger", subcommand, file, code=1)["message"]
            assert f"breaks at position {position:,}" in message
