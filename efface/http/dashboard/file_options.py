"""The options for reading an uploaded file: typed fields, and answers to its questions."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import FormData

from efface.http.dashboard.messages import OPTION_LABELS
from efface.request_files import Ambiguous, Choice, DateOrder, Options, RequestFile, read_requests
from efface_registry.deadlines import Law
from efface_registry.errors import InvalidInput

_OPTION_TYPES = {"date_order": DateOrder, "law": Law, "header_row": int}
_ANSWER_LABELS = OPTION_LABELS | {"accept": "Erase rows with", "leave_out": "Leave out rows with"}
_STATUS_ROLE = "type and status"
_MAX_REREADS = 4


class Answer(NamedTuple):
    """A choice that the user made. It is kept in the browser's form, and can be undone."""

    option: str
    value: str
    label: str
    text: str
    """What `value` stands for. It may quote the file."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def make_answer(choice: Choice) -> Answer:
    option, value = choice.option, str(choice.value)
    label = _ANSWER_LABELS.get(option, option.replace("_", " ").capitalize())
    if option == "law":
        text = value.upper()
    elif option in ("accept", "leave_out"):
        text = choice.excerpt or choice.file_text or "an empty cell"
    else:
        text = choice.excerpt or choice.label or value
    return Answer(option, value, label, text)


def read_answers(form: FormData) -> list[Answer]:
    """Return the form's answers, without the one that `undo` names and any that is malformed."""
    answers = []
    for text in dict.fromkeys(form.getlist("answer")):
        if isinstance(text, str) and text != form.get("undo"):
            with suppress(msgspec.DecodeError):
                answers.append(msgspec.json.decode(text, type=Answer))
    return answers


def parse_options(form: FormData) -> Options:
    """Combine the typed fields and the answers. A single-valued option keeps its last value."""
    answers = read_answers(form)
    values: dict[str, Any] = {}
    for field in fields(Options):
        texts = [text for text in form.getlist(field.name) if text and isinstance(text, str)]
        texts += [answer.value for answer in answers if answer.option == field.name]
        if texts and field.default == ():
            values[field.name] = tuple(sorted(set(texts)))
        elif texts:
            try:
                values[field.name] = _OPTION_TYPES.get(field.name, str)(texts[-1])
            except ValueError:
                label = field.name.replace("_", " ")
                raise InvalidInput(f"The {label} is not valid") from None
    return Options(**values)


def find_ignored_statuses(
    content: bytes, name: str | None, options: Options, file: RequestFile
) -> list[str]:
    """Return the ignored columns that would decide which rows of `file` are erased.

    Each is found by reading `content` again with that column. Past `_MAX_REREADS`, all count.
    """

    def is_status(column: str) -> bool:
        others = tuple(other for other in options.ignore_column if other != column)
        try:
            reread = read_requests(content, name, replace(options, ignore_column=others))
        except Ambiguous as error:
            choices = (choice for question in error.questions for choice in question.choices)
            return any(choice.option == "accept" for choice in choices)
        except InvalidInput:
            return False
        return reread.columns.get(_STATUS_ROLE) != file.columns.get(_STATUS_ROLE)

    return [
        column
        for index, column in enumerate(options.ignore_column)
        if index >= _MAX_REREADS or is_status(column)
    ]
