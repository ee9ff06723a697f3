"""Decide whether a column with no known role may say that a row is not to be erased.

The evidence is the column's name, the words in its cells, and, for wordings and languages that
no word list covers, the structure of its cells.
"""

import re
from collections import Counter
from enum import Enum, auto
from itertools import permutations

from efface.request_files import dates
from efface.request_files import vocabulary as known
from efface.request_files.column_summary import MAX_SAMPLE_SIZE, ColumnSummary
from efface.request_files.topics import Topic, find_topics
from efface.request_files.verdicts import parse_flag, parse_verdict

_QUESTION = re.compile(r"[?\uff1f\u061f\u00bf\u2026]|\.\.\.")
_NOT_PROSE = re.compile(r"[\d@{\[]|://")
_MIN_UNCASED_SENTENCE_LENGTH = 6
_MAX_NEGATION_LENGTH = 6
_PERSON_WORDS = known.PERSON | known.PERSON_ID | known.NUMBER | known.EMAIL | known.ADDRESS
_ATTRIBUTE_CONTEXT = (
    _PERSON_WORDS | known.DATE | known.CREATED | (known.TYPE_OR_STATUS - {"decision"})
)


class FilterKind(Enum):
    DECISION = auto()
    """A type, status or flag. Every value must be known or settled by an option."""
    REQUEST_TEXT = auto()
    """Free text that states the request in some row. As DECISION, but it may be empty."""
    REMARK = auto()
    """Free text. Only a cell with another right, a refusal or a negation stops its row."""
    REASON = auto()
    """As REMARK, but a negation is expected: "I do not use it"."""
    ATTRIBUTE = auto()
    """A name, plan or team. Only a cell such as "Ana (do not delete)" stops its row."""
    OBSTACLE = auto()
    """Named like "Denial reason". Any value but "no" stops its row."""
    PREREQUISITE = auto()
    """Named like "Approved by". An empty cell or "no" stops its row."""
    SCHEDULE = auto()
    """Named like "Scheduled for". A future date stops its row."""
    GRACE_PERIOD = auto()
    """As SCHEDULE, but the current date stops its row too."""
    REPRESENTATION = auto()
    """Named like "On behalf of". Any value but "no" or "myself" stops its row."""


def is_attribute(name: str) -> bool:
    """Return whether `name` describes a person, as "First name" and "Customer type" do."""
    words = known.extract_words(name)
    return (
        words <= known.ATTRIBUTE | _ATTRIBUTE_CONTEXT | {"title"}
        and bool(words & (known.ATTRIBUTE | _PERSON_WORDS))
        and not words <= known.FREE_TEXT
    )


def classify_column(name: str, summary: ColumnSummary) -> FilterKind | None:
    """Return how the column filters rows, or None if no cell in it can stop a row."""
    if not summary.filled_count:
        return None
    is_access_field = known.normalise_phrase(name.partition(".")[0]) in known.ACCESS_FIELDS
    if is_access_field and " " not in name and not summary.requests_erasure:
        return FilterKind.OBSTACLE
    if kind := _classify_condition(name, summary):
        return kind
    if is_attribute(name):
        return _classify_attribute(name, summary)
    if kind := _classify_by_name(name, summary):
        return kind
    words = known.extract_words(name)
    if summary.varies and (words & known.DECISIVE or words >= {"reason", "contact"}):
        return FilterKind.DECISION
    if words & known.FREE_TEXT:
        if summary.mentions_erasure_alone:
            return FilterKind.REQUEST_TEXT
        if words & known.REASON:
            return FilterKind.REASON if summary.topics & Topic.OBSTACLE else None
        return classify_remarks(summary)
    if summary.topics or _has_choice_structure(name, summary):
        return FilterKind.DECISION
    return None


def is_activity_flag(name: str, summary: ColumnSummary) -> bool:
    """Return whether a column such as "Active" varies. Either value may be the one to erase."""
    words = known.extract_words(name) - known.PERSON - known.FLAG_CONTEXT - {"status", "still"}
    return bool(words) and words <= known.ACTIVE and summary.varies


def _classify_condition(name: str, summary: ColumnSummary) -> FilterKind | None:
    """Return the kind of a column about a restored account, a representative or a schedule."""
    phrase = f" {known.normalise_phrase(name)} "
    words = frozenset(phrase.split())
    if words & known.RESTORATION:
        return FilterKind.OBSTACLE
    is_staff = not words.isdisjoint({"sales", "support", "service"})
    if not is_staff and any(f" {term} " in phrase for term in known.REPRESENTATION):
        return FilterKind.REPRESENTATION
    is_schedule = words & known.SCHEDULE or " not before " in phrase
    if (
        is_schedule
        and not find_topics(name) & Topic.OBSTACLE
        and any(map(dates.parse_dates, summary.values))
    ):
        return FilterKind.GRACE_PERIOD if words & known.GRACE_PERIOD else FilterKind.SCHEDULE
    return None


def could_be_outcome(name: str, summary: ColumnSummary) -> bool:
    """Return whether an unrecognised column varies between words.

    Beside another unfamiliar column that states the request, it is likely to hold the decision.
    """
    recognised = known.ATTRIBUTE | known.FREE_TEXT | known.STAFF | _PERSON_WORDS
    texts = [value for value in summary.values if not _NOT_PROSE.search(value)]
    return len(texts) > 1 and known.extract_words(name).isdisjoint(recognised)


def classify_remarks(summary: ColumnSummary) -> FilterKind | None:
    return FilterKind.REMARK if summary.topics & (Topic.OBSTACLE | Topic.NEGATION) else None


def _classify_attribute(name: str, summary: ColumnSummary) -> FilterKind | None:
    if not summary.topics:
        return None
    words = known.extract_words(name)
    is_status = words & known.TYPE_OR_STATUS and words.isdisjoint(known.ATTRIBUTE)
    has_both_rights = summary.mentions_erasure_alone and Topic.OTHER_RIGHT in summary.topics
    is_type = summary.requests_erasure or (
        has_both_rights and len(summary.values) < MAX_SAMPLE_SIZE
    )
    if is_status or is_type or any(map(_states_a_request, summary.values)):
        return FilterKind.DECISION
    return (
        FilterKind.ATTRIBUTE
        if any(map(mentions_retention, summary.values)) or len(summary.values) == MAX_SAMPLE_SIZE
        else None
    )


def _states_a_request(text: str) -> bool:
    topics = find_topics(text)
    is_erasure = Topic.ERASURE in topics and Topic.REFUSAL not in topics
    is_other_right = Topic.OTHER_RIGHT in topics and parse_verdict(text) is not False
    return (is_erasure or is_other_right) and _is_sentence(text)


def mentions_retention(cell: str) -> bool:
    """Return whether a name, plan or team is annotated with a hold, a denial or a negation."""
    normalised = known.normalise_phrase(cell)
    is_negated = not known.NEGATION.isdisjoint(normalised.split())
    return (is_negated and Topic.ERASURE in find_topics(cell)) or any(
        f" {term} " in f" {normalised} " for term in known.RETENTION_TERMS
    )


def _classify_by_name(name: str, summary: ColumnSummary) -> FilterKind | None:
    topics = find_topics(name)
    is_flag = _holds_flags(summary)
    if topics & Topic.OBSTACLE and topics & (Topic.ERASURE | Topic.APPROVAL) and is_flag:
        return FilterKind.DECISION  # "Export before deletion?": neither answer is known.
    if Topic.REFUSAL in topics:
        # "Time approved/denied" is filled in either case.
        return None if Topic.APPROVAL in topics else FilterKind.OBSTACLE
    if (
        Topic.OTHER_RIGHT in topics
        and (summary.empty_count or is_flag)
        and "last" not in known.extract_words(name)
    ):
        return FilterKind.OBSTACLE
    words = frozenset(known.normalise_phrase(name).split())
    if not topics & (Topic.ERASURE | Topic.APPROVAL) or (words & known.FREE_TEXT and not is_flag):
        return None
    # "Delete protection" and "Delete after" mention erasure without being in favour of it.
    if (is_flag or Topic.ERASURE in topics) and not words - known.FILLER <= known.AFFIRMATIVE:
        return FilterKind.DECISION
    return (
        FilterKind.PREREQUISITE if is_flag or (summary.empty_count and not summary.topics) else None
    )


def _holds_flags(summary: ColumnSummary) -> bool:
    """Return whether every value is yes, no or a symbol such as a tick."""
    flags = known.YES | known.NO | {""}
    return all(known.normalise_phrase(value) in flags for value in summary.values)


def _has_choice_structure(name: str, summary: ColumnSummary) -> bool:
    """Return whether the cells look like answers that Efface cannot read."""
    words = known.extract_words(name)
    if words & known.ATTRIBUTE:
        return False
    if _holds_flags(summary):
        cells = summary.values | ({""} if summary.empty_count else set())
        return len({cell if (flag := parse_flag(cell)) is None else flag for cell in cells}) > 1
    texts = [value for value in summary.values if not _NOT_PROSE.search(value)]
    if words & known.CHOICE and words <= known.CHOICE | known.REQUEST | known.STEP | known.PERSON:
        return bool(texts) or (summary.varies and _is_categorical(summary))
    if not summary.varies:
        return False
    if words & known.TYPE_OR_STATUS:
        return True
    if not texts:
        return False
    is_foreign = not (name + "".join(texts)).isascii()
    return (
        bool(_QUESTION.search(name))
        or any(map(_is_sentence, texts))
        or _share_a_word(texts)
        or _has_negated_pair(texts)
        or (is_foreign and _is_categorical(summary))
    )


def _is_categorical(summary: ColumnSummary) -> bool:
    return len(summary.values) < min(summary.filled_count, MAX_SAMPLE_SIZE)


def _is_sentence(text: str) -> bool:
    """Return whether `text` is a sentence, as opposed to a proper name or a short label."""
    if text.lower() == text.upper():  # A script without case, which may have no spaces either.
        return sum(map(str.isalpha, text)) >= _MIN_UNCASED_SENTENCE_LENGTH
    lower_case = [
        word for word in text.split()[1:] if word[0].islower() and word not in {"and", "of"}
    ]
    return len(lower_case) > 1 or (not text.isascii() and any(len(w) > 3 for w in lower_case))


def _has_negated_pair(texts: list[str]) -> bool:
    """Return whether one value is another with a short affix, as "Niet akkoord" and "Akkoord"."""
    return any(
        len(short) > 3
        and 0 < len(long) - len(short) <= _MAX_NEGATION_LENGTH
        and (long.endswith(short) or not known.NEGATION.isdisjoint(long.split()))
        for short, long in permutations(map(known.normalise_phrase, texts), 2)
    )


def _share_a_word(texts: list[str]) -> bool:
    """Return whether two values differ in a verb but share an object, as a form's choices do."""
    endings = Counter(text.split()[-1] for text in texts if " " in text)
    return any(count > 1 and word.islower() for word, count in endings.items())
