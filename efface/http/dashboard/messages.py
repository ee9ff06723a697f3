"""The client's messages in the dashboard's terms: form labels in place of parameters and flags."""

import re
from typing import NamedTuple

OPTION_LABELS = {
    "column": "Column of ids",
    "ticket_column": "Column of ticket ids",
    "date_column": "Column of received dates",
    "ignore_column": "Ignore column",
    "sheet": "Sheet",
    "header_row": "Header row",
    "separator": "Separator",
    "encoding": "Encoding",
}
"""The upload's text fields, by the name of a field of `Options`."""

_PARAMETER_LABELS = {
    "subject": "The person's id",
    "alias": "The other id",
    "scope": "The scope",
    "key": "The key",
    "reason": "The reason",
    "case": "The case",
    "search": "The search",
    "received": "The received date",
    "law": "The law",
    "terms": "The other names",
    "id_type": "The kind of id",
    "grace_period": "The delay",
}
_REPLACEMENTS = {
    "that of --tenant": "the one that you are signed in to",
    "--repeat": "“Repeat rows”",
    "Confirm that (confirm=True, or --yes)": "Check the box if that is intended",
    "subject and alias are": "These are",
    "id must be the id of a request or batch, which is a UUID": "This address is not valid",
    "before must be the `next` of an earlier page": "This address is not valid",
    "require_approval is set": "approval is required",
} | {f"--{name.replace('_', '-')}": f"“{label}”" for name, label in OPTION_LABELS.items()}
_LEADING_PARAMETER = re.compile(rf"^({'|'.join(_PARAMETER_LABELS)})\b")
_REMEDY_SEPARATOR = re.compile(r"[.:;] |, which ")


class Message(NamedTuple):
    text: str
    remedy: str
    """The final clauses, from the first that cites a command. Only an operator can use them."""


def translate_message(message: object) -> str:
    text = str(message)
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    return _LEADING_PARAMETER.sub(lambda match: _PARAMETER_LABELS[match[1]], text)


def split_remedy(message: object) -> Message:
    text = str(message)
    separators = list(_REMEDY_SEPARATOR.finditer(text, 0, max(text.find("`efface "), 0)))
    if not separators:
        return Message(text, "")
    return Message(text[: separators[-1].start()], text[separators[-1].end() :])
