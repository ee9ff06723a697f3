"""The mapping between namespaces and scopes."""

from langgraph.store.base import MatchCondition

from efface_registry.errors import InvalidInput

type Namespace = tuple[str, ...]

MAX_LABELS = 64
_SCOPE_PREFIX = "langgraph:"


def label(id: str) -> str:
    """Return `id` as a namespace label, with its dots escaped. A forget of `id` matches it."""
    return id.replace("%", "%25").replace(".", "%2E")


def scope_of(namespace: Namespace) -> str:
    """Return the scope of `namespace`. It is unique, because labels cannot contain dots.

    Raises InvalidInput if `namespace` is a string or has more than MAX_LABELS labels.
    """
    if isinstance(namespace, str) or len(namespace) > MAX_LABELS:
        raise InvalidInput(f"namespace must be a tuple of up to {MAX_LABELS} labels")
    return _SCOPE_PREFIX + ".".join(namespace)


def parse_namespace(scope: str) -> Namespace | None:
    return (
        tuple(scope.removeprefix(_SCOPE_PREFIX).split("."))
        if scope.startswith(_SCOPE_PREFIX)
        else None
    )


def matches_condition(namespace: Namespace, condition: MatchCondition) -> bool:
    if condition.match_type not in ("prefix", "suffix"):
        raise InvalidInput("match_type must be prefix or suffix")
    if (extra_count := len(namespace) - len(condition.path)) < 0:
        return False
    labels = namespace[extra_count:] if condition.match_type == "suffix" else namespace
    return all(
        expected in ("*", actual) for expected, actual in zip(condition.path, labels, strict=False)
    )
