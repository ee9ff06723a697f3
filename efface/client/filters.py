"""Compiles a search's filter to a predicate on a value. Errors never quote the filter."""

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from efface_registry.errors import InvalidInput
from efface_registry.values import MAX_DEPTH

type Predicate = Callable[[Any], bool]

MAX_FILTER_VALUES = 1000
MAX_FILTER_CHARACTERS = 65_536
FILTER_DESCRIPTION = (
    "Members of the value, each with what it must equal or with conditions that use $eq, $ne, $gt, "
    '$gte, $lt and $lte. For example: {"kind": "note", "year": {"$gte": 2024}}'
)

_EQUALITIES = {"$eq": operator.eq, "$ne": operator.ne}
_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_LOGICAL_OPERATORS = {"$and", "$or", "$nor", "$not"}
_UNKNOWN_OPERATOR = "filter's operators are $eq, $ne, $gt, $gte, $lt and $lte"


def compile_filter(members: object) -> Predicate | None:
    """Return a predicate for the filter `members`, or None if it is None or empty.

    Raises InvalidInput if it is not a JSON object, exceeds a limit, or has an unknown operator.
    """
    if members is None:
        return None
    if not isinstance(members, Mapping):
        raise InvalidInput("filter must be an object that maps member names to conditions")
    document = _JsonCopier().copy_value(members, MAX_DEPTH)
    if document.keys() & _LOGICAL_OPERATORS:  # As member names, they would match nothing.
        raise InvalidInput(_UNKNOWN_OPERATOR)
    if document.keys() & (_EQUALITIES | _ORDERINGS):
        raise InvalidInput('filter needs a member name before an operator: {"year": {"$gt": 2024}}')
    return _compile_members(document) if document else None


class _JsonCopier:
    """Copies one filter to JSON's types, and enforces its limits."""

    def __init__(self) -> None:
        self._value_count = self._character_count = 0

    def copy_value(self, value: object, remaining_depth: int) -> Any:
        self._value_count += 1
        if self._value_count > MAX_FILTER_VALUES:
            raise InvalidInput(f"filter has more than {MAX_FILTER_VALUES:,} JSON values")
        if isinstance(value, Mapping | list | tuple):
            if remaining_depth == 0:
                raise InvalidInput(f"filter is nested more than {MAX_DEPTH} deep")
            if not isinstance(value, Mapping):
                return [self.copy_value(element, remaining_depth - 1) for element in value]
            return {
                self._check_string(name): self.copy_value(member, remaining_depth - 1)
                for name, member in value.items()
            }
        if isinstance(value, str):
            return self._check_string(value)
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidInput("filter holds NaN or infinity")
        if value is not None and not isinstance(value, int | float):
            raise InvalidInput(f"filter holds a {type(value).__name__}, which is not JSON")
        return value

    def _check_string(self, text: object) -> str:
        if not isinstance(text, str):
            raise InvalidInput("filter has an object key that is not a string")
        self._character_count += len(text)
        if self._character_count > MAX_FILTER_CHARACTERS:
            raise InvalidInput(f"filter's strings exceed {MAX_FILTER_CHARACTERS:,} characters")
        return text


def _compile_members(members: dict[str, Any]) -> Predicate:
    predicates = [(name, _compile_condition(expected)) for name, expected in members.items()]
    return lambda value: (
        isinstance(value, dict)
        and all(predicate(value.get(name)) for name, predicate in predicates)
    )


def _compile_condition(expected: Any) -> Predicate:
    if isinstance(expected, dict):
        if not any(name.startswith("$") for name in expected):
            return _compile_members(expected)
        if expected.keys() - _EQUALITIES.keys() - _ORDERINGS.keys():
            raise InvalidInput(_UNKNOWN_OPERATOR)
        return lambda value: all(
            _evaluate_operator(name, value, operand) for name, operand in expected.items()
        )
    if isinstance(expected, list):
        predicates = [_compile_condition(element) for element in expected]
        return lambda value: (
            isinstance(value, list)
            and len(value) == len(predicates)
            and all(map(operator.call, predicates, value, strict=True))
        )
    return lambda value: bool(value == expected)


def _evaluate_operator(name: str, value: Any, operand: Any) -> bool:
    """Apply operator `name`. Orderings compare numbers, or else strings; other pairs are False."""
    if name in _EQUALITIES:
        return bool(_EQUALITIES[name](value, operand))
    with suppress(TypeError, ValueError):
        return bool(_ORDERINGS[name](_to_number(value), _to_number(operand)))
    return isinstance(value, str) and isinstance(operand, str) and _ORDERINGS[name](value, operand)


def _to_number(value: Any) -> float:
    """An integer stays exact, since a float rounds those above 2**53."""
    return value if isinstance(value, int) else float(value)
