"""Made-up, model-labelled files. `eraseN@` asks for an erasure, and `keepN@` does not."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from efface.request_files import Ambiguous, Options, Request, read_requests

FIXTURES = Path(__file__).parent / "fixtures"


def parametrize_files(directory):
    paths = sorted((FIXTURES / directory).iterdir())
    assert len(paths) >= 20
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def find_addresses(path):
    """Return the addresses in the file, in row order."""
    return re.findall(r"(?:erase|keep)\d@example\.com", path.read_text())


def get_expected_subjects(path):
    return [address for address in find_addresses(path) if address.startswith("erase")]


def answer_questions(path, questions):
    """Return the options of an operator who looks up the row that each question names."""
    first_row = 1 if path.suffix in (".json", ".jsonl") else 2
    options = Options()
    for question in questions:
        row = int(re.match(r"Row (\d+)", question.text)[1])
        accept, leave_out, _ = question.choices
        choice = accept if find_addresses(path)[row - first_row].startswith("erase") else leave_out
        values = (*getattr(options, choice.option), choice.value)
        options = replace(options, **{choice.option: values})
    return options


@parametrize_files("mixed")
def test_a_mixed_file_erases_only_its_erasure_rows_after_at_most_one_round_of_questions(path):
    try:
        file = read_requests(path.read_bytes(), path.name)
    except Ambiguous as error:
        file = read_requests(path.read_bytes(), path.name, answer_questions(path, error.questions))
    assert [request.target.id for request in file.requests] == get_expected_subjects(path)


@parametrize_files("ordinary")
def test_an_ordinary_file_needs_no_option(path):
    file = read_requests(path.read_bytes(), path.name)
    assert [request.target.id for request in file.requests] == get_expected_subjects(path)
    assert {type(row) for row in file.rows} == {Request}


def make_file(name, *cells):
    rows = (f"person{number}@example.com,{cell}" for number, cell in enumerate(cells))
    return "\n".join([f"Email,{name}", *rows]).encode()


@pytest.mark.parametrize(
    "column",
    [
        ("Reason for contact", "Leaving", "Need my invoices"),
        ("Comments", "ok", "not this one"),
        ("ID check", "OK", "Expired"),
        ("Article", "17", "15"),
        ("Source", "deletion form", "access form"),
        ("Delete on", "2020-01-01", "2099-01-01"),
        ("Go", "✓", "✗"),
    ],
)
def test_a_cell_that_may_oppose_the_erasure_raises_a_question(column):
    with pytest.raises(Ambiguous, match="Row 3"):
        read_requests(make_file(*column))


@pytest.mark.parametrize(
    "column",
    [
        ("Reason", "I do not use it", "Unsubscribed long ago"),
        ("Export date", "2020-01-01", "2020-01-01"),
        ("Last access", "2020-01-01", ""),
        ("Homepage", "https://a.example/download", "https://b.example"),
        ("Trade", "Oil and gas", "Retail"),
    ],
)
def test_a_column_that_only_resembles_a_decision_needs_no_option(column):
    assert len(read_requests(make_file(*column)).requests) == 2
