"""The command line, run as users run it."""

import json
import logging
from functools import partial

import pytest
from harness import QUICK_EMBEDDER, STORES, make_canary, search_keys, wait_until

import efface
from efface_workers.runtime.logs import SafeFormatter


@pytest.fixture
def run_cli(stack, mem):
    return partial(stack.run_cli, tenant=mem.tenant)


@pytest.fixture
def run_cli_json(stack, mem):
    return partial(stack.run_cli_json, tenant=mem.tenant)


def test_a_record_is_written_found_forgotten_and_refused(mem, run_cli, run_cli_json):
    address = ("user:ana@example.com", "diet")
    generation = run_cli_json("write", *address, "[red]peanuts\x1b[2J")["generation"]
    assert run_cli("read", *address).stdout == "[red]peanuts\\u001b[2J\n"
    mem.sync()
    assert "[red]peanuts" in run_cli("search", address[0], "peanuts").stdout
    assert run_cli_json("read", *address)["generation"] == generation
    assert run_cli_json("forget", "--subject", "Ana@example.com", "--dry-run")["records"] == 1

    receipt = run_cli_json("forget", "--subject", "Ana@example.com")
    assert (receipt["status"], receipt["records"]) == ("scrubbed", 1)
    assert run_cli_json("receipt", receipt["id"]) == receipt
    assert run_cli_json("lookup", "--scope", address[0], "--key", "any")["receipt"] == receipt
    refusal = run_cli_json("write", *address, "again", code=1)
    assert (refusal["error"], refusal["retryable"]) == ("MemoryForgotten", False)
    ticket = run_cli_json("reinstate", "--subject", "ana@example.com", "--reason", "R-1")["ticket"]
    assert run_cli("write", *address, "again", "--ticket", ticket).returncode == 0


def test_a_forget_that_matches_nothing_warns(run_cli):
    process = run_cli("forget", "--subject", "nobody", "--wait", "erased")
    assert (process.returncode, "Nothing matched" in process.stderr) == (0, True)


@pytest.mark.parametrize(
    "options",
    [
        ["--scope", "org:a"],
        ["--scope", "org:a", "--key", ""],
        ["--subject", "ana", "--subject", "ben"],
        ["--subject", "ana", "--whole-scope", "org:a"],
    ],
)
def test_an_ambiguous_target_forgets_nothing(mem, run_cli, options):
    position = mem.ticket()
    assert run_cli("forget", *options).returncode == 2
    assert mem.ticket() == position


def test_an_unfinished_forget_exits_3_and_status_names_the_store(stack, run_cli_json):
    with stack.pause_processes("scope_replica"):
        receipt = run_cli_json("forget", "--subject", "ana", "--timeout", "0.2", code=3)
        status = run_cli_json("status")
    assert (receipt["status"], "scope_replica" in receipt["pending"]) == ("fenced", True)
    assert status["watermark"] < receipt["position"] == status["position"]
    assert status["stores"]["scope_replica"]["pending"] == 1
    assert status["processes"].keys() >= {"postgres", "redis", *STORES}


def test_holds_links_and_exports_have_commands(mem, run_cli_json):
    mem.write("user:1001", "k", "text")
    run_cli_json("link", "ana", "1001")
    assert run_cli_json("export", "--subject", "ana")["records"][0]["value"] == "text"
    run_cli_json("hold", "--subject", "ana", "--reason", "CASE-1")
    held = run_cli_json("forget", "--subject", "ana", code=3)
    assert held["status"] == "held"
    assert run_cli_json("receipt", held["id"], "--wait", "scrubbed", code=3)["status"] == "held"
    assert run_cli_json("release", "--subject", "ana", "--reason", "CASE-1")["status"] == "scrubbed"


VALID_ROW = '{"scope": "org:a", "key": "good", "value": "café"}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_load_file_may_be_saved_on_windows(mem, run_cli_json, tmp_path, encoding):
    (tmp_path / "rows.jsonl").write_text(f"\n{VALID_ROW}\n\n", encoding, newline="\r\n")
    assert run_cli_json("load", tmp_path / "rows.jsonl")["written"] == 1
    assert search_keys(mem, "org:a", "café") == ["good"]


@pytest.mark.parametrize(
    "line",
    [
        b'{"scope": "org:a", "key": "SECRET"',
        b'["SECRET"]',
        b'{"scope": "org:a", "key": "k", "value": "SECRET", "subject": "SECRET"}',
        b'{"scope": "org:a", "key": "k", "value": 1, "subjects": ["SECRET"], "subjects": []}',
        b'{"scope": "org:a", "key": "k", "value": "SECRET\xe9"}',
        b"[" * 1_000_000,
    ],
    ids=["truncated", "array", "misspelt", "duplicate-key", "latin-1", "deep"],
)
def test_a_bad_line_is_named_and_nothing_is_loaded(mem, run_cli, tmp_path, line):
    (tmp_path / "rows.jsonl").write_bytes(VALID_ROW.encode() + b"\n\n" + line)
    process = run_cli("load", tmp_path / "rows.jsonl")
    assert (process.returncode, "line 3" in process.stderr, "SECRET" in process.stderr) == (
        2,
        True,
        False,
    )
    assert list(mem.scopes()) == []


def test_a_load_skips_and_reports_rows_of_forgotten_subjects(mem, run_cli_json):
    mem.forget_subject("ana")
    rows = f'\n{{"scope": "user:ana", "key": "k", "value": 1}}\n{VALID_ROW}\n'
    result = run_cli_json("load", "-", input=rows, code=3)
    assert (result["written"], [refusal["line"] for refusal in result["refused"]]) == (1, [2])


def test_a_changed_model_is_detected_and_never_mixed(new_stack):
    stack = new_stack().start()
    assert stack.run_cli_json("doctor")["ok"]
    with stack.connect() as mem:
        mem.write("org:a", "old", "first note")
        mem.sync()
        stack.configure('embedder = "word_embedder:OtherEmbedder"')
        stack.start()
        mem.write("org:a", "new", "second note")
        wait_until(lambda: "--re-embed" in str(mem.status().stores["embedding_cache"].last_error))
        with pytest.raises(efface.SetupError, match="--re-embed"):
            mem.search("org:a", "note")
        assert "--re-embed" in str(stack.run_cli_json("doctor", code=1))
        assert mem.forget_subject("anyone").pending == []

        stack.run_cli_json("migrate", "--re-embed")
        mem.sync()
        assert search_keys(mem, "org:a", "note", "vector") == ["new", "old"]


def test_a_changed_language_rebuilds_the_keyword_index(new_stack):
    stack = new_stack().start()
    with stack.connect() as mem:
        mem.write("org:a", "allergy", "Nussunverträglichkeiten", subjects=["ana"])
        mem.write("org:a", "books", "Bücher", subjects=["ben"])
        mem.sync()
        query = "Nussunvertraglichkeit Buch"
        assert search_keys(mem, "org:a", query) == []
        stack.configure(f'{QUICK_EMBEDDER}language = "german"')
        stack.start()
        mem.sync()
        assert search_keys(mem, "org:a", query) == ["allergy", "books"]
        assert stack.find_residue("Nussunverträglichkeiten")  # As its stem.
        mem.forget_subject("ana", wait="scrubbed")
        assert search_keys(mem, "org:a", query) == ["books"]
        assert stack.find_residue("Nussunverträglichkeiten", "nussunvertrag") == {}


def test_a_log_line_holds_neither_a_librarys_arguments_nor_its_errors_text():
    secret = make_canary()
    error = KeyError(secret)
    for message, arguments in (("Received %r", (secret,)), (f"Received {secret}", ())):
        record = logging.LogRecord(
            "celery", logging.ERROR, "consumer.py", 1, message, arguments, (KeyError, error, None)
        )
        line = SafeFormatter("worker").format(record)
        assert (json.loads(line)["error"], secret in line) == ("KeyError", False)


def test_a_failed_statement_leaks_into_neither_the_error_nor_the_servers_log(stack, mem):
    secret = make_canary()
    with pytest.raises(efface.EffaceError, match="22P02") as raised:
        mem.session.database.fetch_rows("SELECT %s::text::uuid", secret)
    assert secret not in str(raised.value)
    assert stack.find_residue(secret) == {}
