"""Infer a column's role from its name."""

from enum import Enum, auto

from efface.request_files import vocabulary as known
from efface.request_files.rows import Cause


class Role(Enum):
    SUBJECT = auto()
    ADDRESS = auto()  # Somebody's e-mail address, perhaps not the requester's.
    SCOPE = auto()
    KEY = auto()
    TENANT = auto()
    REQUEST_ID = auto()
    BARE_ID = auto()  # "Id" numbers the requests in one export and the people in another.
    RECEIVED = auto()
    CREATED = auto()
    DATE = auto()
    LAW = auto()
    EXTENDED = auto()
    TYPE_OR_STATUS = auto()
    FLAG = auto()


# A name has a role if it has a word of the first set, and only words of the two sets.
_RULES: list[tuple[Role, frozenset[str], frozenset[str]]] = [
    (Role.SUBJECT, known.EMAIL, known.ADDRESS | known.PERSON | known.NUMBER),
    (Role.SUBJECT, known.PERSON_ID, known.PERSON | known.NUMBER),
    (Role.SCOPE, frozenset({"scope"}), frozenset()),
    (Role.KEY, frozenset({"key"}), frozenset()),
    (Role.TENANT, known.TENANT, known.NUMBER),
    (Role.BARE_ID, known.NUMBER | known.REFERENCE, frozenset()),
    (Role.REQUEST_ID, known.REQUEST_ID, frozenset()),
    (Role.REQUEST_ID, known.NUMBER | known.REFERENCE | {"ticket", "case"}, known.REQUEST),
    (Role.SUBJECT, known.NUMBER, known.PERSON),
    (Role.RECEIVED, known.RECEIVED, known.DATE | known.REQUEST),
    (Role.CREATED, known.CREATED, known.DATE | known.REQUEST),
    (Role.DATE, known.DATE - {"time", "utc"}, known.DATE | known.REQUEST),
    (Role.LAW, known.LAW, known.REQUEST),
    (Role.EXTENDED, known.EXTENDED, known.REQUEST | {"deadline"}),
    (Role.TYPE_OR_STATUS, known.TYPE_OR_STATUS, known.REQUEST | known.STEP),
]


def get_role(name: str) -> Role | None:
    words = known.extract_words(name)
    for role, keywords, allowed in _RULES:
        if words & keywords and words <= keywords | allowed:
            return role
    if words & known.TYPE_OR_STATUS and words & known.REQUEST:
        return Role.TYPE_OR_STATUS
    if get_flag_meaning(name):
        return Role.FLAG
    return Role.ADDRESS if words & known.EMAIL else None


def get_flag_meaning(name: str) -> tuple[Cause | None, Cause | None] | None:
    """Return the causes that yes and no imply under a flag such as "Is test request", or None."""
    keywords = known.extract_words(name) - known.FLAG_CONTEXT
    meaning = known.FLAGS.get(known.normalise_phrase(name)) or known.FLAGS.get(
        " ".join(sorted(keywords))
    )
    is_timestamp = not known.extract_words(name).isdisjoint({"date", "time", "timestamp"})
    # "Export date" says when the file was made, not that its rows ask for an export.
    return None if meaning and meaning[0] is Cause.NOT_ERASURE and is_timestamp else meaning
