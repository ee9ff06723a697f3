"""How messages and options refer to columns and sheets."""

from efface.request_files import vocabulary as known
from efface.request_files.options import Ambiguous, Choice

MAX_CHOICES = 30


def format_label(
    names: list[str], index: int, noun: str = "column", *, on_screen: bool = False
) -> str:
    """Return the label of `names[index]`. Unless `on_screen`, it quotes only known words."""
    name = names[index]
    is_shown = known.is_quotable(name) or (on_screen and name)
    return f'{noun} "{name}"' if is_shown else f"{noun} {index + 1}"


def make_choice(option: str, names: list[str], index: int) -> Choice:
    """Return the choice of a column or sheet: by name if that is unique and safe to display."""
    name, number = names[index], str(index + 1)
    if known.is_quotable(name) and names.count(name) == 1 and not name.isdecimal():
        return Choice(option, name)
    is_also_a_name = number in map(known.normalise_phrase, names)
    return Choice(option, f"#{number}" if is_also_a_name else number, "counted from the left", name)


def find_by_name(names: list[str], requested: str, option: str) -> int:
    """Return the index of the column or sheet `requested`. `#2` is always the second."""
    numbers = [str(number) for number in range(1, len(names) + 1)]
    if requested.startswith("#") and requested[1:] in numbers:
        return int(requested[1:]) - 1
    plain = known.normalise_phrase(requested)
    matches = [i for i, name in enumerate(names) if name == requested] or [
        i for i, name in enumerate(names) if plain and known.normalise_phrase(name) == plain
    ]
    if len(matches) == 1:
        return matches[0]
    if not matches and requested in numbers:
        return int(requested) - 1
    raise Ambiguous(
        f"--{option.replace('_', '-')} matches {'more than one name' if matches else 'nothing'}.",
        [
            make_choice(option, names, index)
            for index in (matches or range(len(names)))[:MAX_CHOICES]
        ],
    )
