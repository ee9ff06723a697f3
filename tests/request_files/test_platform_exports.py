"""The shapes that privacy platforms and webhooks export, with made-up values."""

import json
import pickle

import pytest

from efface.request_files import Ambiguous, Cause, Duplicate, Options, limits, read_requests
from efface_registry.errors import InvalidInput

ANA, BO, CY = "ana@example.com", "bo@example.com", "cy@example.com"


def read_file(content, **options):
    return read_requests(content.encode(), None, Options(**options))


def read_subjects(content, **options):
    return [request.target.id for request in read_file(content, **options).requests]


def get_error(content, **options):
    with pytest.raises(Ambiguous) as raised:
        read_file(content, **options)
    return raised.value


@pytest.mark.parametrize("serialise", [repr, json.dumps])
def test_an_identity_cell_that_holds_an_object_is_read_as_columns(serialise):
    def make_cell(address):
        return '"' + serialise({"phone_number": None, "email": address}).replace('"', '""') + '"'

    content = (
        "Status,Subject Identity,Extra,Denial Reason\n"
        f"approved,{make_cell(ANA)},{{}},\ndenied,{make_cell(BO)},{{}},Unpaid bill\n"
    )
    assert read_subjects(content) == [ANA]
    assert read_file(content).rows[1].cause is Cause.DENIED


def test_columns_that_repeat_the_same_ids_raise_no_question():
    assert read_subjects(f"Email,Core Identifier,email\n{ANA},{ANA},{ANA}\n") == [ANA]
    assert get_error(f"Email,email\n{ANA},{ANA}\n{BO},{CY}\n").choices[0].option == "column"


def test_all_questions_are_asked_at_once():
    content = (
        "User ID,Email,Status,Type,Received,Law\n"
        f"1,{ANA},in progress,erasure,01/02/2026,LGPD\n"
        f"2,{BO},Canary,access+erasure,01/02/2026,LGPD\n"
        f"3,{CY},in progress,erasure,01/02/2026,LGPD\n"
    )
    error = get_error(content)
    question_options = [question.choices[0].option for question in error.questions]
    assert question_options == ["column", "accept", "law", "date_order", "accept", "accept"]
    assert error.questions[4].choices[0].file_text == "Canary"
    assert b"Canary" not in pickle.dumps(error)
    assert pickle.loads(pickle.dumps(error)).questions == error.questions
    resolved_options = {"accept": ("in progress", "access+erasure"), "leave_out": ("r3c3",)}
    assert read_subjects(
        content, column="Email", law="gdpr", date_order="dmy", **resolved_options
    ) == [
        ANA,
        CY,
    ]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        [ANA, BO],
        [{"email": ANA}, {"email": BO}],
        {"emails": [ANA, BO]},
        {"total": 2, "data": [{"user": {"email": ANA}}, {"user": {"email": BO}}]},
    ],
)
def test_json_documents_are_read(document, indent):
    assert read_subjects(json.dumps(document, indent=indent)) == [ANA, BO]


def test_a_single_object_is_one_request_whatever_arrays_it_has():
    document = {"customer": {"email": ANA}, "orders": [{"id": 1}, {"id": 2}]}
    assert read_subjects(json.dumps(document, indent=2)) == [ANA]


@pytest.mark.parametrize(
    "document", [{"access_requests": [{"email": ANA}]}, {"type": "access", "users": [ANA]}]
)
def test_the_envelope_of_an_array_applies_to_each_row(document):
    assert [row.cause for row in read_file(json.dumps(document)).rows] == [Cause.ACCESS]


def test_a_document_with_two_arrays_of_people_is_refused():
    with pytest.raises(InvalidInput, match="several arrays"):
        read_file(json.dumps({"erase": [ANA], "keep": [BO]}))


def test_a_document_past_the_limit_is_refused():
    with pytest.raises(InvalidInput, match="bytes in a JSON document"):
        read_file(f'["{ANA}"' + " " * limits.MAX_JSON_DOCUMENT_BYTES + "]")


def test_an_access_webhook_is_not_erased_alone_or_among_erasure_webhooks():
    erasure = json.dumps({"customer": {"email": ANA}, "orders_to_redact": []})
    access = json.dumps({"customer": {"email": BO}, "data_request": {"id": 5}})
    assert get_error(access).question.startswith("Row 1")
    mixed = f"{erasure}\n{access}\n"
    choice = get_error(mixed).choices[1]
    assert read_subjects(mixed, leave_out=(choice.value,)) == [ANA]


def test_the_result_lists_the_ignored_columns():
    file = read_file(f"Email,Plan,Canary\n{ANA},Pro,7\n")
    assert file.columns["ignored"] == 'column "Plan", column 3'
    assert file.screen_columns["ignored"] == 'column "Plan", column "Canary"'


def test_other_spellings_of_an_id_are_duplicates():
    uuid = "5b1e0c7a-0000-4000-8000-00000000000a"
    spellings = [uuid, uuid.replace("-", "").upper(), "a@bücher.example", "a@xn--bcher-kva.example"]
    rows = read_file("\n".join(["subject", *spellings, BO])).rows
    assert [row for row in rows if isinstance(row, Duplicate)] == [
        Duplicate(3, None, 2),
        Duplicate(5, None, 4),
    ]
    assert rows[4].target.id == BO


def test_a_comment_above_a_document_does_not_make_its_lines_ids():
    assert read_subjects("// exported\n" + json.dumps([ANA, BO], indent=2)) == [ANA, BO]
