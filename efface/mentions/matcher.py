"""Matching many people's patterns against a page of records in one pass."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from ahocorasick_rs import AhoCorasick

from efface.mentions.patterns import Pattern, fold_text, unescape_json


class Matcher[Owner]:
    """An Aho-Corasick automaton finds the anchors. Each pattern then verifies its own matches."""

    def __init__(self, patterns: Iterable[tuple[Owner, Pattern]]) -> None:
        by_anchor = defaultdict[str, list[tuple[Owner, Pattern]]](list)
        for owner, pattern in patterns:
            by_anchor[pattern.anchor].append((owner, pattern))
        self._patterns = list(by_anchor.values())
        self._automaton = AhoCorasick(list(by_anchor))

    def find_matches(
        self, records: Sequence[tuple[str, str, str, str]], owners_by_scope: dict[str, Owner]
    ) -> Iterator[tuple[int, Owner]]:
        """Yield the index and owner of each match in `records`, which are `ScanPage.fields`.

        A record in one of `owners_by_scope` is not verified against that owner's patterns, and the
        name of its scope is not searched.
        """
        # NUL cannot occur in a field, so no pattern matches across two.
        texts = [
            f"{'' if scope in owners_by_scope else scope}\0{key}\0{unescape_json(value)}\0"
            for scope, key, _, value in records
        ]
        folded_texts = list(map(fold_text, texts))
        ends = list(accumulate(map(len, folded_texts)))
        anchors = self._automaton.find_matches_as_indexes("".join(folded_texts), overlapping=True)
        matches = set()
        for index, anchor_index in dict.fromkeys(
            (bisect_right(ends, start), anchor_index) for anchor_index, start, _ in anchors
        ):
            scope_owner = owners_by_scope.get(records[index][0])
            for owner, pattern in self._patterns[anchor_index]:
                if (
                    owner != scope_owner
                    and (index, owner) not in matches
                    and pattern.find_offset(texts[index]) is not None
                ):
                    matches.add((index, owner))
                    yield index, owner
