"""Writing TOML that stays valid whatever characters a name has."""

import json
import re
import textwrap
from collections.abc import Mapping

_LINE_WIDTH = 100


def format_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else format_value(name)


def format_value(value: object) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, Mapping):
        pairs = (f"{format_key(name)} = {format_value(item)}" for name, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return str(value)


def format_entry(key: str, value: object) -> list[str]:
    """Return the lines of `key = value`, with one item on each line if they do not fit on one."""
    line = f"{key} = {format_value(value)}"
    if len(line) > _LINE_WIDTH and isinstance(value, Mapping):
        return [f"{key}.{format_key(name)} = {format_value(item)}" for name, item in value.items()]
    if len(line) > _LINE_WIDTH and isinstance(value, list):
        return [f"{key} = [", *(f"    {format_value(item)}," for item in value), "]"]
    return [line]


def format_comment(text: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return [
        f"# {line}" for line in textwrap.wrap(printable, _LINE_WIDTH - 2, break_on_hyphens=False)
    ]
