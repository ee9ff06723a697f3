"""Deciding which of a file's ticket ids may be stored.

A ticket column can hold anything, and no forget reaches a stored ticket id. So only a value that
has the form of a reference is kept: an allowlist, not a search for personal data.
"""

import re
from collections import Counter

from efface.request_files import vocabulary
from efface.request_files.rows import Request, RequestFile, Subject

_REFERENCE = re.compile(r"(?=.*[0-9])#?[A-Za-z0-9]+(?:[-_/#:.][A-Za-z0-9]+)*")
# Fides puts `pri_` before its UUIDs.
_UUID = re.compile(r"(pri_)?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
# Longer or grouped numbers may be telephone, card or national numbers, addresses or birth dates.
_NUMBER = re.compile(r"#?([0-9]{1,7}|20[0-9]{2}[-_/]?[0-9]{1,6})")
_LONG_NUMBER = re.compile(r"[0-9]{9}")
_WORD = re.compile(r"[A-Za-z]+")
_KNOWN_WORDS = (
    vocabulary.REQUEST | vocabulary.REFERENCE | {"gdpr", "ccpa", "req", "pri", "priv", "tkt"}
)
_MAX_LENGTH = 64
_MAX_PREFIX_LENGTH = 4
_MIN_SHARED_ROWS = 3


def select_storable_ticket_ids(file: RequestFile) -> dict[int, str]:
    """Return the ticket ids of `file` that name nobody, by row number."""
    rows = [row for row in file.rows if row.request_id]
    subjects = {
        request.row: request.target.id.casefold()
        for request in (file.requests if rows else ())
        if isinstance(request.target, Subject)
    }
    subject_ids = set(subjects.values())
    request_count = sum(isinstance(row, Request) for row in rows)
    word_counts = Counter(
        word
        for row in rows
        if isinstance(row, Request)
        for word in set(_WORD.findall(str(row.request_id).lower()))
    )
    # A word in most of these people's ticket ids is the help desk's prefix, and not a name.
    min_count = max(_MIN_SHARED_ROWS, request_count // 2 + 1)
    prefixes = _KNOWN_WORDS | {word for word, count in word_counts.items() if count >= min_count}
    return {
        row.row: row.request_id
        for row in rows
        if row.request_id
        and row.request_id.removeprefix("#").casefold() not in subject_ids
        and _is_reference(row.request_id, prefixes, subjects.get(row.row, ""))
    }


def _is_reference(text: str, prefixes: frozenset[str], subject: str) -> bool:
    if len(text) > _MAX_LENGTH or not _REFERENCE.fullmatch(text):
        return False
    if _UUID.fullmatch(text) or _NUMBER.fullmatch(text):
        return True
    if not (words := _WORD.findall(text)):
        return False
    if words[0].lower() in prefixes and all(
        len(word) == 1 or word.lower() in prefixes for word in words
    ):
        return True
    subject_words = _WORD.findall(subject.partition("@")[0])
    first, *others = words
    return (
        len(first) <= _MAX_PREFIX_LENGTH
        and first.isupper()
        and (len(first) == 1 or first.lower() not in subject_words)
        and not _LONG_NUMBER.search(text)
        and all(len(word) == 1 or word.lower() in prefixes for word in others)
    )
