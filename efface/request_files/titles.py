"""Sheet names and titles above the header, which may say that the rows are not to be erased."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efface.request_files import vocabulary as known
from efface.request_files.filter_kinds import mentions_retention
from efface.request_files.options import Choice, Options, Question
from efface.request_files.table import Line, Table
from efface.request_files.topics import Topic, find_topics

SHEET_NAME_REFERENCE = "sheet-name"

_HEADING_WORDS = known.REQUEST | {"holds", "antrage", "anfragen", "demandes", "solicitudes"}
_ADDRESS = re.compile(r"(?<!\S)[^\s@]*@\S*")
# Both patterns match the output of `normalise_phrase`.
_FILE_DESCRIPTION = re.compile(
    r"\b(?:export|downloaded|^copy of|^kopie von|^copie de|^copia de|no \d+"
    r"|not (?:edit|modify|distribute|forward))\b"
)
_TITLE_OBSTACLE = re.compile(
    r"\b(?:(?:data|and|or|for|to|type) export|export (?:requests?|only|and|or|my)|exportan\w+"
    r"|datenexport\w*|exceptions?|excluded?|exclusions?|held|protected|suspended|invalid|spam"
    r"|(?:allow|white) ?list|ausnahmen?)\b"
)


class Title(NamedTuple):
    reference: str
    """The value of `accept` or `leave_out` that selects the title."""
    location: str
    text: str


def opposes_erasure(title: str) -> bool:
    """Return whether `title` mentions another right, a refusal or a negation.

    Words that describe the file itself, as in "CRM export" and "Copy of Sheet1", do not count.
    """
    phrase = known.normalise_phrase(_ADDRESS.sub("", title))
    if _TITLE_OBSTACLE.search(phrase):
        return True
    phrase = _FILE_DESCRIPTION.sub("", phrase)
    has_obstacle = bool(find_topics(phrase) & (Topic.OBSTACLE | Topic.NEGATION))
    return has_obstacle or mentions_retention(phrase)


def is_refusal(title: str) -> bool:
    """Return whether an opposing `title` denies or holds erasures, and names no other right."""
    return Topic.OTHER_RIGHT not in find_topics(title)


def is_heading_in_id_list(cells: list[str]) -> bool:
    """Return whether `cells`, which hold a valid id, are a heading such as "Access requests"."""
    text = cells[0]
    if text.endswith(":"):
        return True
    if " " not in text or any(cells[1:]):
        return False
    return mentions_retention(text) or not known.extract_words(text).isdisjoint(_HEADING_WORDS)


def is_table_title(line: Line) -> bool:
    """Return whether `line`, which is directly above a repeated header, is a title and no id."""
    texts = [cell.strip() for cell in line.cells if cell.strip()]
    if len(texts) != 1 or "@" in texts[0]:
        return False
    is_phrase = " " in texts[0] or texts[0].removesuffix(":").isalpha()
    return is_phrase and (Topic.ERASURE in find_topics(texts[0]) or opposes_erasure(texts[0]))


def find_opposing_titles(table: Table) -> list[Title]:
    return [title for title in _list_titles(table) if opposes_erasure(title.text)]


def find_title_questions(titles: list[Title], options: Options) -> list[Question]:
    """Return a question for each of `titles` that `options` neither accepts nor leaves out."""
    return [
        Question(
            f"{title.location} may say that the rows below it are not to be erased.",
            (
                Choice("accept", title.reference, "read the rows as erasure requests", title.text),
                Choice("leave_out", title.reference, "leave them out", title.text),
            ),
        )
        for title in titles
        if title.reference not in (*options.accept, *options.leave_out)
    ]


def _list_titles(table: Table) -> Iterator[Title]:
    if table.sheet_index is not None:
        yield Title(SHEET_NAME_REFERENCE, "The sheet name", table.sheet_names[table.sheet_index])
    lines = table.title_lines
    if table.header_row is not None and len(table.names) == 1:
        lines = [*lines, Line(table.header_row, table.names)]  # A list's header is its title.
    for line in lines:
        text = " ".join(filter(None, map(str.strip, line.cells)))
        yield Title(f"row-{line.row}", f"The title in row {line.row}", text)
