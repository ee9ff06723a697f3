"""Converts text in any script to terms, for indexing and for queries. There are no stop words.

- A word is folded (case, width, and Latin and Greek accents) and stemmed.
- A compound, such as "e-mail", "doesn't" or "XK-42", gives its parts, their concatenation, and an
  exact term that keeps its punctuation.
- Scripts that put no spaces between words are indexed by each character and each pair of
  neighbours, which needs no dictionary.
"""

import unicodedata
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import regex
import Stemmer

from efface_stores.keyword.languages import DEFAULT_LANGUAGE, NO_STEMMING
from efface_stores.keyword.whoosh_terms import accent_map

_MAX_STEMMED_LENGTH = 64

_UNSPACED = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Yi}"
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{Nl}]]"
)
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_WORD = rf"{_SPACED}[{_SPACED}\p{{M}}]*+"
_RUN = regex.compile(
    rf"({_WORD}(?:[\-'_.@+/:]{_WORD})*+|\p{{Extended_Pictographic}})"
    rf"|({_UNSPACED}[{_UNSPACED}\p{{M}}]*+)",
    regex.V1,
)
_CONNECTOR = regex.compile(r"[\-'_.@+/:]")
_CODE_SEPARATOR = regex.compile(r"['/:]")
"""These may also just adjoin a code, as in "mailto:ana@example.com" or "XK-42's"."""
_CODE_CHARACTER = regex.compile(r"[\d_.@]")
_JOINABLE = regex.compile(r"[^_.@+/:]+|\p{L}(?:\.\p{L})+")
"""Words joined by hyphens or apostrophes, or an initialism such as "U.S.A"."""
_CHARACTER = regex.compile(r".\p{M}*+")
_IDEOGRAPH = regex.compile(r"\p{Han}")

# Invisible characters, bar the zero-width space; what Arabic and Hebrew may leave unwritten; and
# the trade mark signs, which would turn into letters at the end of a name.
_OPTIONAL = regex.compile(
    r"[[\p{Default_Ignorable_Code_Point}--\u200b]\u0640\u064b-\u0652\u0670\u2120\u2122"
    r"[\p{Hebrew}&&\p{Mn}]]+",
    regex.V1,
)
# Normalising a run of marks takes quadratic time. No language has more than 30 (UAX #15).
_MARK_RUN = regex.compile(r"([\p{M}\uff9e\uff9f]{30})[\p{M}\uff9e\uff9f]+")
# In other scripts a mark makes another letter. The exception is the diaeresis of Cyrillic "io".
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}])\p{Mn}+|(?<=\u0435)\u0308")
_LATIN_LETTERS = {
    code: replacement
    for code, replacement in accent_map.items()
    if replacement.isascii() and unicodedata.name(chr(code), "").startswith("LATIN SMALL")
} | str.maketrans({"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th"})
# Typographic apostrophes and hyphens, and Turkish's dotless i, whose capital is "I".
_VARIANTS = str.maketrans("\u2018\u2019\u02bc\u2010\u2011\u2012\u2013\u2212\u0131", "'''-----i")
_SENTENCE_PUNCTUATION = '.,;:!?"()'


class QueryTerms(NamedTuple):
    terms: set[bytes]
    exact_terms: set[bytes]
    """Those of `terms` that rank a record above every record with fewer of them."""


class Analyzer:
    """Not thread-safe. It caches every word, so use one for a single batch or query."""

    def __init__(self, language: str = DEFAULT_LANGUAGE) -> None:
        self._stem: Callable[[str], str] = (
            str if language == NO_STEMMING else Stemmer.Stemmer(language, 0).stemWord
        )
        self._cache: dict[str, bytes] = {}

    def encode_text(self, text: str) -> bytes:
        """Return the terms to index for `text`, with duplicates, separated by single spaces."""
        get_cached = self._cache.get
        terms = [get_cached(token) or self._encode_token(token) for token in text.split()]
        return b" ".join(filter(None, terms))

    def parse_query(self, query: str) -> QueryTerms:
        """A compound is an exact term if it is a code or an address, or is the whole query."""
        tokens = set(query.split())
        terms = {term for token in tokens for term in self._analyse_token(token, is_query=True)}
        exact_terms = {
            term
            for term in terms
            if not term.isalnum()
            and _CONNECTOR.search(term)
            and (len(tokens) == 1 or _CODE_CHARACTER.search(term))
        }
        return QueryTerms(set(map(str.encode, terms)), set(map(str.encode, exact_terms)))

    def _encode_token(self, token: str) -> bytes:
        terms = " ".join(self._analyse_token(token, is_query=False))
        encoded = self._cache[token] = terms.encode()
        return encoded

    def _analyse_token(self, token: str, *, is_query: bool) -> list[str]:
        word = token.strip(_SENTENCE_PUNCTUATION)
        if word.isascii() and word.isalnum():
            return [self._stem_word(word.lower())]
        terms = []
        for compound, run in _RUN.findall(_fold_case(token)):
            if compound:
                terms += self._analyse_compound(compound, is_query=is_query)
                continue
            characters = _CHARACTER.findall(run)
            # In a query's unspaced run, only ideographs are also unigrams.
            emits_unigrams = not is_query or len(characters) == 1
            terms += characters if emits_unigrams else filter(_IDEOGRAPH.match, characters)
            terms += map("".join, pairwise(characters))
        return terms

    def _analyse_compound(self, compound: str, *, is_query: bool) -> list[str]:
        words = _CONNECTOR.split(compound)
        parts = _CONNECTOR.split(_remove_clitics(compound)) if is_query else words
        terms = [term for part in parts for term in self._analyse_word(part)]
        if len(words) == 1:
            return terms
        extra_terms = self._analyse_word("".join(words)) if _JOINABLE.fullmatch(compound) else []
        exact_term = _fold_accents(compound)
        if "'" not in exact_term or "@" in exact_term:
            extra_terms.append(exact_term)
        extra_terms += filter(_CONNECTOR.search, _CODE_SEPARATOR.split(exact_term))
        stems = set(terms)
        return terms + [term for term in dict.fromkeys(extra_terms) if term not in stems]

    def _analyse_word(self, word: str) -> list[str]:
        """A stemmer's rules use accents, which a query may omit, so such a word has two stems."""
        unaccented = _fold_accents(word)
        stem = self._stem_word(unaccented)
        if unaccented == word:
            return [stem]
        return list(dict.fromkeys([stem, _fold_accents(self._stem_word(word))]))

    def _stem_word(self, word: str) -> str:
        return (len(word) <= _MAX_STEMMED_LENGTH and self._stem(word)) or word


def _remove_clitics(compound: str) -> str:
    """Drop single letters that an apostrophe sets off: the "s" of "Ana's" would match "Bo's"."""
    segments = compound.split("'")
    return "'".join(segment for segment in segments if len(segment) > 1) or compound


def _fold_case(text: str) -> str:
    if text.isascii():
        return text.lower()
    text = _MARK_RUN.sub(r"\1", _OPTIONAL.sub("", text))
    folded = unicodedata.normalize("NFKC", text).casefold()
    # Turkish's dotted capital folds to "i" and a dot.
    return unicodedata.normalize("NFKC", folded.replace("i\u0307", "i").translate(_VARIANTS))


def _fold_accents(text: str) -> str:
    if text.isascii():
        return text
    unmarked = _ACCENTS.sub("", unicodedata.normalize("NFD", text))
    return unicodedata.normalize("NFC", unmarked).translate(_LATIN_LETTERS)
