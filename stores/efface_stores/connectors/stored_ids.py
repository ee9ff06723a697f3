"""The text form of ids that a store keeps as typed values."""

from collections.abc import Iterator


def iter_id_texts(value: object) -> Iterator[str]:
    """Yield each id in `value`, which is a string, a whole number or a list of them."""
    match value:
        case str():
            yield value
        case list():
            for item in value:
                yield from iter_id_texts(item)
        case int() if not isinstance(value, bool):
            yield str(value)
        # From 2**53, a float may be the rounded form of another id.
        case float() if value.is_integer() and abs(value) < 2**53:
            yield str(int(value))
