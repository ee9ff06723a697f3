"""The languages that the inverted index can stem."""

import Stemmer

from efface_stores.protocol import StoreError

DEFAULT_LANGUAGE = "english"
NO_STEMMING = "none"
_ANALYSIS_VERSION = 3
"""Increase it when a text's terms change, so that existing indexes are rebuilt."""


def list_languages() -> list[str]:
    return [NO_STEMMING, *Stemmer.algorithms()]


def get_index_kind(language: str) -> str:
    """Return a name for the terms of `language`, or raise StoreError if it has no stemmer."""
    if language not in list_languages():
        raise StoreError(f"language must be one of {', '.join(list_languages())}, not {language!r}")
    stemmer_version = ".".join(Stemmer.version().split(".")[:2])
    return f"{language} terms (analysis {_ANALYSIS_VERSION}, Snowball {stemmer_version})"


def get_language(index_kind: str) -> str:
    return index_kind.partition(" ")[0]
