"""Extract an id from a key, with patterns such as `cart:{id}:*`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from efface_stores.protocol import Selection, StoreError

_GLOB_METACHARACTERS = re.compile(r"[\\*?\[\]]")
_EXTRA_SEGMENTS_ERROR = (
    "a key has more segments than its pattern, so it may be another id's. End the pattern in ** "
    "if such keys are this id's, or set ids_hold_separator if they are not"
)
_AMBIGUOUS_KEY_ERROR = (
    "a key could belong to this id or to a shorter one, so it was left. Set ids_hold_separator if "
    "no * spans segments, or check the key manually and use `efface confirm`"
)


class KeyParse(NamedTuple):
    """One way to parse a key: the id that it would hold, and that id's offset in the key."""

    stored: str
    start: int
    is_exact: bool
    """Whether every `*` is then just one segment."""

    @property
    def end(self) -> int:
        return self.start + len(self.stored)

    def conflicts_with(self, other: KeyParse) -> bool:
        """Return whether `other` overlaps this id without containing it."""
        overlaps = other.start < self.end and self.start < other.end
        return overlaps and not (other.start <= self.start and self.end <= other.end)


class KeyPattern:
    """`{id}` is the id, `*` is one segment, and `**` at the end is the rest of the key."""

    def __init__(self, text: str, separator: str) -> None:
        if text.count("{id}") != 1:
            raise ValueError(f"the pattern {text} must hold {{id}} once")
        self._prefix, self._suffix = prefix, suffix = text.split("{id}")
        if "**" in text.removesuffix("**"):
            raise ValueError(f"the pattern {text} may have ** only at its end")
        if ("*" in prefix and separator not in prefix.rpartition("*")[2]) or (
            "*" in suffix and separator not in suffix.partition("*")[0]
        ):
            raise ValueError(
                f"the pattern {text} needs {separator} between {{id}} and *, or it would match "
                "longer ids too"
            )
        self.literal_prefix = prefix.partition("*")[0]
        """The text with which every matching key starts."""
        self.is_literal = "*" not in text
        self.id_slice = slice(len(prefix.encode()), -len(suffix.encode()) or None)
        """Where the id is in a key's bytes, if the pattern is literal."""
        self.glob = "*".join(
            _GLOB_METACHARACTERS.sub(r"\\\g<0>", part) for part in re.split(r"\*+|\{id\}", text)
        )
        segment = f"[^{re.escape(separator)}]*"
        self._head = _compile_part(prefix, segment)
        self._tail = _compile_part(suffix, segment)
        self._loose_tail = _compile_part(suffix, ".*")
        self._delimiter = suffix.partition("*")[0]

    def format_keys(self, ids: Iterable[str]) -> list[bytes]:
        prefix, suffix = self._prefix, self._suffix
        return [f"{prefix}{id}{suffix}".encode() for id in ids]

    def parse_key(self, key: str) -> Iterator[KeyParse]:
        """Yield each possible parse of `key`."""
        if not (head := self._head.match(key)):
            return
        start = end = head.end()
        if not self._suffix:
            yield KeyParse(key[start:], start, True)
            return
        while (end := key.find(self._delimiter, end + 1)) != -1:
            if self._loose_tail.fullmatch(key, end):
                yield KeyParse(key[start:end], start, self._tail.fullmatch(key, end) is not None)


class KeyMatch(NamedTuple):
    ids: set[str]
    """The selected ids to which the key belongs."""
    stored_values: list[str]
    """Every id that the key may name."""
    errors: dict[str, StoreError]
    """The selected ids for which the key is ambiguous."""


class KeyMatcher:
    """All of a store's patterns. Raises ValueError for invalid settings."""

    def __init__(self, keys: Sequence[str], separator: str, ids_hold_separator: bool) -> None:
        if not keys or len(separator) != 1:
            raise ValueError("`keys` must list a pattern, and `separator` be one character")
        if ids_hold_separator and any(text.endswith("**") for text in keys):
            raise ValueError("with `ids_hold_separator`, ** would also take longer ids' keys")
        self.patterns = [KeyPattern(text, separator) for text in keys]
        self._ids_hold_separator = ids_hold_separator

    def parse_key(self, key: str) -> list[KeyParse]:
        """Return the parses of `key` that the settings allow."""
        return [
            parse
            for pattern in self.patterns
            for parse in pattern.parse_key(key)
            if parse.is_exact or not self._ids_hold_separator
        ]

    def match_key(self, key: str, selection: Selection) -> KeyMatch:
        parses = self.parse_key(key)
        match = KeyMatch(set(), [parse.stored for parse in parses], {})
        for parse in parses:
            if (id := selection.match(parse.stored)) is None:
                continue
            if any(map(parse.conflicts_with, parses)):
                match.errors[id] = StoreError(_AMBIGUOUS_KEY_ERROR)
            elif parse.is_exact:
                match.ids.add(id)
            elif parse._replace(is_exact=True) not in parses:
                match.errors[id] = StoreError(_EXTRA_SEGMENTS_ERROR)
        return match


def _compile_part(part: str, wildcard: str) -> re.Pattern[str]:
    expression = wildcard.join(map(re.escape, part.removesuffix("**").split("*")))
    return re.compile(expression + ".*" * part.endswith("**"), re.DOTALL)
