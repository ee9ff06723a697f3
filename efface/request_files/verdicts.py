"""Parse a type, status or flag. A cell has a verdict only if every word in it is known."""

import re
import string
from itertools import pairwise

from efface.request_files import dates
from efface.request_files import vocabulary as known
from efface.request_files.rows import Cause

_SYMBOL = re.compile(r"[^\w\s.,:/-]")
_HARMLESS_SYMBOLS = frozenset(string.punctuation + "\u2019\u2013\u2014") - {"?", "~"}
_EMPTY_COLLECTIONS = {"[]", "{}"}
_MAX_WORDS = 30
_MAX_TERM_WORDS = max(len(term.split()) for term in known.VERDICTS)
_OTHER_RIGHTS = {Cause.ACCESS, Cause.NOT_ERASURE}
_QUALIFIERS = {"keep", "retain", "test"}
_PRECEDENCE = list(Cause)

type Verdict = Cause | bool
"""A cause to leave the row out, True to let it through, or False for an unknown value."""


def normalise_value(cell: str) -> str:
    # Symbols are kept, so that "approved?" is not approved and a tick is not an empty cell.
    return known.normalise_phrase(cell) + "".join(_SYMBOL.findall(cell))


def parse_flag(cell: str) -> bool | None:
    """Return a flag's value, or None if it is unknown. A date, as under "Verified at", is True."""
    if not cell or cell in _EMPTY_COLLECTIONS:
        return False
    value = normalise_value(cell)
    if value in known.YES or dates.parse_dates(cell):
        return True
    return False if value in known.NO or not value else None


def get_first_cause(causes: set[Cause]) -> Cause | None:
    return min(causes, key=_PRECEDENCE.index, default=None)


def parse_verdict(cell: str, *, if_neutral: bool = False) -> Verdict:
    """Return the verdict of `cell`, or `if_neutral` if it has only words such as "GDPR request".

    "Delete my account" passes. "Delete my photos" and "Access and erasure" are unknown.
    """
    words = known.normalise_phrase(cell).split()
    if len(words) > _MAX_WORDS or not _HARMLESS_SYMBOLS.issuperset(_SYMBOL.findall(cell)):
        return False
    terms = _split_terms(words)
    if terms is None:
        return False
    causes = {cause for term in terms if (cause := known.VERDICTS[term])}
    if not known.ERASURE.isdisjoint(terms) and (
        (causes and causes <= _OTHER_RIGHTS) or not _QUALIFIERS.isdisjoint(terms)
    ):
        return False
    if cause := get_first_cause(causes):
        return cause
    return (bool(terms) or if_neutral) and not _is_about_a_request(words)


def _is_about_a_request(words: list[str]) -> bool:
    """Return whether `words` inquire about an erasure or, as "Delete my request", withdraw one."""
    return any(
        (word in known.POSSESSIVE and following in known.REQUEST)
        or (word in known.INQUIRY and (word, following) != ("about", "me"))
        for word, following in pairwise([*words, ""])
    )


def _split_terms(words: list[str]) -> list[str] | None:
    """Return the longest keys of `VERDICTS` in `words`, or None if another word is not neutral."""
    terms: list[str] = []
    start = 0
    while start < len(words):
        for end in range(min(len(words), start + _MAX_TERM_WORDS), start, -1):
            if (term := " ".join(words[start:end])) in known.VERDICTS:
                terms.append(term)
                start = end
                break
        else:
            if words[start] not in known.NEUTRAL and words[start] != "1":  # As in Art. 17(1).
                return None
            start += 1
    return terms
