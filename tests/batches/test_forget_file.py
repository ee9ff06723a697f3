"""`efface forget FILE`, as a privacy engineer runs it."""

import csv
import os
import pty
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from harness import make_canary, wait_until

import efface
from efface.cli.request_file import describe_batch

SUBJECTS = ANA, BO, CY, DI = [f"{name}@example.com" for name in ("ana", "bo", "cy", "di")]
EXPORT = f"""Request ID,Received,Email,Request Type,Status
=r-1,2026-01-31, Ana@Example.com ,Erasure,Approved
r-2,2026-02-01,{BO},Access,Approved
r-3,2026-02-01,{CY},Erasure,Denied
r-4,2026-02-02,,Erasure,Approved
r-5,2026-02-02,typo@example.com,Erasure,Approved
r-6,2026-02-03,{ANA},Erasure,Approved
"""


@pytest.fixture(autouse=True)
def memories(mem):
    for subject in SUBJECTS:
        mem.write(f"user:{subject}", "diet", "vegan")
    mem.write("org:acme", "call", "they spoke", subjects=[ANA, BO])


@pytest.fixture
def write_request_file(tmp_path):
    def write_file(text):
        (path := tmp_path / "requests.csv").write_text(text)
        return path

    return write_file


@pytest.fixture
def run_forget(stack, mem):
    return lambda *arguments, **options: stack.run_cli_json(
        "forget", *arguments, tenant=mem.tenant, **options
    )


def list_remaining_subjects(mem):
    return [subject for subject in SUBJECTS if mem.preview(subject=subject).forgotten is False]


def read_report_rows(path, *columns):
    with path.open(encoding="utf-8-sig", newline="") as report:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(report)]


def start_forget(stack, mem, *arguments, **streams):
    command = [sys.executable, "-m", "efface", "forget", *arguments]
    command += ["--home", stack.home, "--tenant", mem.tenant]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | streams)


def test_an_export_is_erased_reported_and_certified_and_may_be_run_again(
    stack, mem, write_request_file, run_forget, tmp_path
):
    report = tmp_path / "report.csv"
    process = stack.run_cli(
        "forget", write_request_file(EXPORT), "--yes", "--report", report, tenant=mem.tenant
    )
    assert process.returncode == 3
    assert "1 request MATCHED NOTHING (row 6)" in process.stderr
    assert "Row 5 is not erased" in process.stderr
    assert read_report_rows(report, "row", "request_id", "result", "records", "due") == [
        ("2", "'=r-1", "scrubbed", "2", "2026-02-28"),
        ("3", "r-2", "left out", "", ""),
        ("4", "r-3", "left out", "", ""),
        ("5", "r-4", "error", "", ""),
        ("6", "r-5", "matched nothing", "0", "2026-03-02"),
        ("7", "r-6", "duplicate", "", ""),
    ]
    assert "example.com" not in process.stdout + process.stderr + report.read_text()
    assert list_remaining_subjects(mem) == [BO, CY, DI]

    [batch] = mem.batches()
    certificate = stack.run_cli("certificate", batch.id, tenant=mem.tenant).stdout
    claims = efface.verify(certificate, mem.public_key())
    assert (claims["records"], claims["left_out"], claims["errors"]) == (2, 2, 1)
    assert (claims["rows"][0]["id"],) == read_report_rows(report, "receipt")[0]

    repeated = run_forget(write_request_file(EXPORT), "--yes", code=3)["batch"]
    assert (repeated["replayed"], repeated["records"]) == (2, 0)
    assert [row.request for row in mem.batch(repeated["id"]).outcomes()] == [
        row.request for row in mem.batch(batch.id).outcomes()
    ]


def test_a_rerun_keeps_a_reinstated_subjects_new_data_unless_repeated(
    stack, mem, write_request_file, run_forget, tmp_path
):
    requests, report = write_request_file(f"email\n{ANA}\n{CY}\n"), tmp_path / "report.csv"
    run_forget(requests, "--yes")
    mem.reinstate(subject=ANA, reason="SIGNED-UP")
    mem.write(f"user:{ANA}", "plan", "new account", ticket=mem.ticket())

    preview = run_forget(requests, "--dry-run", "--report", report, code=3)["preview"]
    assert (preview["covered"], preview["covered_with_data"], preview["records"]) == (
        [2, 3],
        [2],
        0,
    )
    assert read_report_rows(report, "result") == [("has new data",), ("already forgotten",)]

    rerun = stack.run_cli("forget", requests, "--yes", "--report", report, tenant=mem.tenant)
    assert rerun.returncode == 3
    assert "for people who have new data (row 2)" in rerun.stderr
    assert read_report_rows(report, "result") == [("has new data",), ("scrubbed",)]
    assert mem.preview(subject=ANA).records == 1

    assert run_forget(requests, "--yes", "--repeat")["batch"]["records"] == 1
    assert list_remaining_subjects(mem) == [BO, DI]


def test_questions_quote_the_file_on_a_terminal_and_nowhere_else(stack, mem, write_request_file):
    value = make_canary()
    requests = write_request_file(f"email,Wish\n{ANA},Delete my account\n{BO},{value}\n")
    controller, terminal = pty.openpty()
    with start_forget(stack, mem, requests, "--yes", stdout=terminal, stderr=terminal) as command:
        assert command.wait() == 2
    screen = os.read(controller, 65536).decode()
    os.close(controller)
    os.close(terminal)
    assert f'--leave-out r3c2 ("{value}"' in screen
    assert '--ignore-column 2 ("Wish"' in screen

    redirected = stack.run_cli("forget", requests, "--yes", tenant=mem.tenant)
    assert "--leave-out r3c2" in redirected.stderr
    assert value not in redirected.stdout + redirected.stderr
    assert list_remaining_subjects(mem) == SUBJECTS


def test_a_dry_run_changes_nothing_and_previews_each_row(
    mem, write_request_file, run_forget, tmp_path
):
    report = tmp_path / "report.csv"
    output = run_forget(
        write_request_file(f"email\n{ANA}\nx@example.com\n"),
        "--dry-run",
        "--yes",
        "--report",
        report,
    )
    assert (output["preview"]["records"], output["preview"]["shared"]) == (2, 1)
    assert read_report_rows(report, "result") == [("would erase",), ("would match nothing",)]
    assert (list_remaining_subjects(mem), mem.batches()) == (SUBJECTS, [])


@pytest.mark.parametrize(
    ("answer", "code", "expected_subjects"), [("y", 0, SUBJECTS[1:]), ("", 1, SUBJECTS)]
)
def test_a_terminal_is_shown_a_preview_and_a_prompt(
    stack, mem, write_request_file, answer, code, expected_subjects
):
    controller, terminal = pty.openpty()
    with start_forget(stack, mem, write_request_file(ANA), stdin=terminal) as command:
        os.write(controller, f"{answer}\n".encode())
        output, prompt = command.communicate()
    os.close(controller)
    os.close(terminal)
    assert "also about someone else" in output
    assert f"Erase 2 records of tenant {mem.tenant}, for good?" in prompt
    assert (command.returncode, list_remaining_subjects(mem)) == (code, expected_subjects)


def test_standard_input_needs_yes(mem, run_forget):
    assert "--yes" in run_forget("-", input=f"{ANA}\n{BO}\n", code=2)["message"]
    assert list_remaining_subjects(mem) == SUBJECTS
    assert run_forget("-", "--yes", input=f"{ANA}\n{BO}\n")["batch"]["records"] == 3
    assert list_remaining_subjects(mem) == [CY, DI]


def test_two_subject_columns_are_refused_until_one_is_chosen(mem, write_request_file, run_forget):
    tickets = write_request_file(f"Requester email,Assignee email\n{ANA},{BO}\n")
    assert "Requester email" in run_forget(tickets, "--yes", code=2)["message"]
    assert list_remaining_subjects(mem) == SUBJECTS
    run_forget(tickets, "--yes", "--column", "Requester email", "--wait", "fenced")
    assert list_remaining_subjects(mem) == [BO, CY, DI]


def test_invalid_arguments_erase_nothing_and_keep_the_file(
    mem, write_request_file, run_forget, tmp_path
):
    requests, mistyped_path = write_request_file(ANA), f"{make_canary()}@example.com"
    for invalid_arguments in (
        ("--report", requests),
        ("--report", tmp_path / "missing" / "report.csv"),
        ("--subject", BO),
        ("--received", "01/02/2026"),
    ):
        run_forget(requests, "--yes", *invalid_arguments, code=2)
    message = run_forget(mistyped_path, "--yes", code=2)["message"]
    assert "--subject" in message
    assert mistyped_path not in message
    assert (list_remaining_subjects(mem), requests.read_text()) == (SUBJECTS, ANA)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGKILL], ids=lambda signal_number: signal_number.name
)
def test_an_interrupted_batch_continues_in_the_workers(
    stack, mem, write_request_file, signal_number
):
    requests = write_request_file(
        "\n".join([*(f"nobody-{n}@example.com" for n in range(250)), ANA])
    )
    with stack.connect_postgres(autocommit=False) as blocking_connection:
        # Accepting a batch does not take the tenant's lock, and processing it does.
        blocking_connection.execute("SELECT efface._lock_tenant(%s, true)", [mem._digests.tenant])
        with start_forget(stack, mem, requests, "--yes") as command:
            assert "is accepted" in command.stderr.readline()
            wait_until(lambda: stack.run_sql(WAITING_CLIENT_QUERY))
            command.send_signal(signal_number)
            _, stderr = command.communicate()
        [batch] = mem.batches()
        assert batch.queued == 251
    if signal_number == signal.SIGINT:
        assert (command.returncode, f"efface batch {batch.id}" in stderr) == (3, True)
    wait_until(lambda: mem.batch(batch.id).summary().status == "scrubbed")
    assert stack.run_cli_json("batch", batch.id, tenant=mem.tenant)["records"] == 2


WAITING_CLIENT_QUERY = """
    SELECT FROM pg_stat_activity
    WHERE application_name = 'efface' AND wait_event = 'advisory'
        AND query LIKE '%process_batch_chunk%'
"""


def test_a_held_request_is_shown_as_overdue_until_it_is_released(
    stack, mem, write_request_file, run_forget
):
    mem.hold(ANA, reason="CASE-1")
    try:
        output = run_forget(
            write_request_file(f"{ANA}\n{CY}\n"), "--yes", "--received", "2024-01-31", code=3
        )
        assert (output["held"], output["first_due"]) == ([1], "2024-02-29")
        lines = [" ".join(line.split()) for line in stack.run_cli("status").stdout.splitlines()]
        assert {"Answers due 1, the first on 2024-02-29 (`efface due`)", "overdue 1"} <= set(lines)
        [due] = stack.run_cli_json("due", tenant=mem.tenant)
        assert (due["overdue"], due["held"]) == (True, True)
        extended = stack.run_cli("extend", due["request"], tenant=mem.tenant).stdout
        assert "Recorded as late: the answer was due on 2024-02-29" in extended
    finally:
        mem.release(ANA, reason="CASE-1")
    assert mem.due() == []


def test_the_summary_names_each_store_that_was_not_scrubbed(mem, capsys):
    summary = mem.forget_subjects([ANA]).summary()
    describe_batch(summary)
    assert "Not scrubbed" not in capsys.readouterr().out
    describe_batch(replace(summary, not_scrubbed={"orders": "masked", "cache": "deleted"}))
    output = capsys.readouterr().out
    assert "orders: rows were masked" in output
    assert "cache: entries were deleted" in output
