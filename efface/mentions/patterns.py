"""What counts as a mention: the normal forms of text, and the boundaries of each kind of pattern.

`fold_text` is the loosest normal form. Every match of a pattern contains its `anchor` in that form.
"""

import json
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import regex

from efface_registry.errors import InvalidInput
from efface_registry.identifiers import (
    check_key,
    get_subject_spellings,
    ignores_case,
    split_subject,
)

MAX_TERMS = 100
MIN_TERM_LENGTH = 2
MIN_ID_LENGTH = 4
MIN_NUMERIC_ID_LENGTH = 9
"""Shorter numbers also occur as amounts, counts and dates such as 20270131."""

_INVISIBLE = r"\p{Default_Ignorable_Code_Point}"
_IGNORED = regex.compile(rf"[\u0300-\u036f{_INVISIBLE}]+")
_INVISIBLE_RUN = regex.compile(rf"{_INVISIBLE}+")
# These letters have no decomposition.
_VARIANTS = {
    "\u2019": "'",
    "\u02bc": "'",
    "\u2010": "-",
    "\u0131": "i",
    "ø": "o",
    "ł": "l",
    "đ": "d",
}
_ESCAPE = regex.compile(r"(?:\\\\u[0-9a-fA-F]{4})+|\\u[0-9a-f]{4}|\\.")

# These scripts put no space between a name and the next word or particle.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]"
# JSON inside a string still has escapes such as `\n` after one decoding.
_START = rf"(?:(?<!{_WORD})|(?!{_WORD})|(?<=\\[nrt]))(?!(?<=\d\.)\d)"
_END = rf"(?:(?!{_WORD})|(?<!{_WORD}))(?!(?<=\d)\.\d)"


class _Rule(NamedTuple):
    normalise: Callable[[str], str]
    start: regex.Pattern[str]
    end: regex.Pattern[str]


def fold_text(text: str) -> str:
    """Return `text` without case, accents, compatibility forms or invisible characters."""
    if text.isascii():
        return text.lower()
    text = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    for variant, replacement in _VARIANTS.items():
        text = text.replace(variant, replacement)
    return text


def unescape_json(text: str) -> str:
    """Decode the escapes in the JSON `text`, and the `\\u` escapes of JSON inside its strings."""
    return _ESCAPE.sub(_decode_escape, text) if "\\" in text else text


def _decode_escape(match: regex.Match[str]) -> str:
    decoded: str = json.loads(f'"{match[0].replace("\\\\u", "\\u")}"')
    return decoded.encode(errors="replace").decode().replace("\0", " ")


def _normalise_words(text: str) -> str:
    return " ".join(fold_text(text).split())


def _normalise_exact(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", _INVISIBLE_RUN.sub("", text))


def _normalise_caseless(text: str) -> str:
    return _normalise_exact(text.lower())


def _make_rule(normalise: Callable[[str], str], start: str = "", end: str = "") -> _Rule:
    return _Rule(
        normalise, regex.compile(_START + start, regex.V1), regex.compile(_END + end, regex.V1)
    )


_TERM_RULE = _make_rule(_normalise_words, end=r"(?!(?<=n)'t\b)")  # "Don" is not in "don't".
_UUID_RULE = _make_rule(_normalise_caseless)
# Punctuation between word characters makes a longer address or id, which is another person's.
_ADDRESS_RULE = _make_rule(_normalise_caseless, rf"(?<!{_WORD}[._%+'\-]+)", rf"(?![.\-]+{_WORD})")
_ID_RULE = _make_rule(_normalise_exact, rf"(?<!{_WORD}[._@+\-])", rf"(?![._@+\-]{_WORD})")


class Pattern(NamedTuple):
    text: str
    rule: _Rule
    is_identifier: bool

    def __repr__(self) -> str:
        return f"Pattern(is_identifier={self.is_identifier})"

    @property
    def anchor(self) -> str:
        return max(fold_text(self.text).split(), key=len, default="")

    def find_offset(self, text: str) -> int | None:
        """Return the approximate offset of the first whole match in `text`, or None."""
        normalised, offset = self.rule.normalise(text), -1
        while (offset := normalised.find(self.text, offset + 1)) >= 0:
            if self.rule.start.match(normalised, offset) and self.rule.end.match(
                normalised, offset + len(self.text)
            ):
                return offset * len(text) // len(normalised)
        return None


def make_identifier_patterns(subject: str) -> list[Pattern]:
    """Return a pattern for each spelling of the normalised `subject`, or none if it is too short.

    An id matches as Efface compares ids: only an address or a UUID ignores case. Text has no id
    type, so the type of a qualified `subject` is dropped.
    """
    _, subject = split_subject(subject)
    if ignores_case(subject):
        spellings = get_subject_spellings(subject)
        if "@" not in subject:
            return [Pattern(text, _UUID_RULE, True) for text in spellings]
        encoded = (text.replace("@", "%40") for text in spellings)
        return [Pattern(text, _ADDRESS_RULE, True) for text in (*spellings, *encoded)]
    has_letter = any(map(str.isalpha, subject))
    if sum(map(str.isalnum, subject)) < (MIN_ID_LENGTH if has_letter else MIN_NUMERIC_ID_LENGTH):
        return []
    return [Pattern(_normalise_exact(subject), _ID_RULE, True)]


def make_term_patterns(terms: object) -> list[Pattern]:
    """Validate `terms`, a list of strings. Raises InvalidInput, which quotes none of them."""
    if not isinstance(terms, list | tuple | set | frozenset) or len(terms) > MAX_TERMS:
        raise InvalidInput(f"terms must be a list of at most {MAX_TERMS} strings")
    patterns: list[Pattern] = []
    for number, term in enumerate(terms, 1):
        text = _normalise_words(check_key(term, f"term {number}"))
        if sum(map(str.isalnum, text)) < MIN_TERM_LENGTH:
            raise InvalidInput(
                f"term {number} must have at least {MIN_TERM_LENGTH} letters or digits"
            )
        if ignores_case(text):
            spellings = make_identifier_patterns(_normalise_caseless(term.strip()))
            patterns += (pattern._replace(is_identifier=False) for pattern in spellings)
        else:
            patterns.append(Pattern(text, _TERM_RULE, False))
    return patterns
