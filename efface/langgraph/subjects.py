"""Whom an item is about, from its namespace and key."""

import re
from collections.abc import Callable, Iterable
from urllib.parse import unquote

from efface.langgraph.namespaces import Namespace, label
from efface_registry.errors import InvalidInput
from efface_registry.identifiers import ignores_case, unwrap_subject

type SubjectMapping = int | Callable[[Namespace, str], str | Iterable[str] | None] | None

_ADDRESS_WITHOUT_DOTS = re.compile(r"[^@\s]+@[^@\s.]+")
_COLLECTION_NOUN = (
    r"(?:account|agent|app|assistant|chat|context|conversation|customer|data|doc|document|episode"
    r"|episodic|event|fact|feedback|file|filesystem|history|info|instruction|knowledge|member"
    r"|memories|memory|message|note|org|organi[sz]ation|pref|preference|procedural|profile"
    r"|project|prompt|semantic|session|setting|summaries|summary|task|team|tenant|thread|todo"
    r"|triple|user|workspace)s?"
)
_COLLECTION_NAME = re.compile(rf"{_COLLECTION_NOUN}(?:[_-]{_COLLECTION_NOUN})*", re.IGNORECASE)


def get_subjects(mapping: SubjectMapping, namespace: Namespace, key: str) -> list[str]:
    """Return the ids of the people whom the item at `namespace` and `key` is about.

    Raises InvalidInput if `mapping` does not determine them, or a forget would not match them.
    """
    if mapping is None:
        return _infer_subjects(namespace)
    if callable(mapping):
        result = mapping(namespace, key)
        ids = [] if result is None else [result] if isinstance(result, str) else result
        # The function receives escaped labels, so an id that it takes from one may be escaped.
        return [
            subject
            for id in ids
            for subject in (_decode_label(id) if _is_in_namespace(id, namespace) else [id])
        ]
    if not -len(namespace) <= mapping < len(namespace):
        raise InvalidInput(
            f"namespace has no label at position {mapping}, which is to be the subject. "
            "If some namespaces are about nobody, give subject= a function"
        )
    return _parse_subject_label(namespace[mapping])


def _infer_subjects(namespace: Namespace) -> list[str]:
    """Return the e-mail addresses and UUIDs in `namespace`, which are globally unique.

    Any other label, unless it is a collection name, may or may not be a person's id. Recording
    `7` would make a forget of user 7 erase organisation 7, and omitting it could miss user 7.
    """
    subjects = []
    for index, text in enumerate(namespace):
        if _COLLECTION_NAME.fullmatch(text):
            continue
        subject = _parse_subject_label(text)[0]
        if not ignores_case(unwrap_subject(subject)):
            raise _make_ambiguity_error(
                f"the label at position {index} is not an e-mail address, a UUID or a common "
                "collection name"
            )
        subjects.append(subject)
    if not subjects:
        raise _make_ambiguity_error("no label is an e-mail address or a UUID")
    return subjects


def _make_ambiguity_error(cause: str) -> InvalidInput:
    return InvalidInput(
        f"Cannot tell whom this item is about: {cause}. Give EffaceStore subject=, as the position "
        "of the person's label or a function of (namespace, key) that returns their id or None"
    )


def _is_in_namespace(id: object, namespace: Namespace) -> bool:
    return isinstance(id, str) and any(id in text for text in namespace)


def _decode_label(text: str) -> list[str]:
    """Return the ids that `text` may denote: the one that `label` escaped, then `text` itself."""
    id = unquote(text) if label(unquote(text)) == text else text
    return [id] if ignores_case(unwrap_subject(id)) else [id, text]


def _parse_subject_label(text: str) -> list[str]:
    ids = _decode_label(text)
    if _ADDRESS_WITHOUT_DOTS.fullmatch(unwrap_subject(ids[0])):
        raise InvalidInput(
            "A label looks like an e-mail address that has lost its dots, which no forget would "
            "find. Make it with efface.langgraph.label(), or give subject= a function"
        )
    return ids
