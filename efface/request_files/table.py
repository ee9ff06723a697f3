"""The table of text to which every file format is converted, and detection of its header."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from efface.request_files import ids, vocabulary
from efface.request_files.limits import MAX_COLUMNS, check_limit
from efface.request_files.names import Role, get_role
from efface.request_files.options import Ambiguous, Choice, Options
from efface_registry.errors import InvalidInput

HEAD_ROWS = 50


class Line(NamedTuple):
    """A non-empty row, or the error that prevented parsing it."""

    row: int
    cells: list[str]
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Table:
    names: list[str]
    """The column names, or empty strings if there is no header."""
    header_row: int | None
    lines: Callable[[], Iterator[Line]]
    """Parses the rows below the header on each call, so that cells are never all in memory."""
    exact: bool = False
    """The format keeps text as it was written: no spreadsheet can have changed an id."""
    guessed_encoding: str | None = None
    hidden_rows: Collection[int] = ()
    sheet_names: list[str] = field(default_factory=list)
    sheet_index: int | None = None
    uncalculated_cells: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """References such as `B2` of the formulas without a result, by row and column index."""
    title_lines: list[Line] = field(default_factory=list)
    """The rows above the header that belong to no earlier table."""

    def is_header(self, line: Line) -> bool:
        """Return whether `line` repeats the header, as in exports that were concatenated."""
        return self.header_row is not None and list(map(str.strip, line.cells)) == self.names


def has_text(cells: Iterable[str]) -> bool:
    return any(map(str.strip, cells))


def score_header(cells: list[str], options: Options) -> int:
    """Return how much `cells` resemble a header that has an id column, or 0 if they do not."""
    if len(cells) > MAX_COLUMNS or any(map(ids.looks_like_data, cells)):
        return 0
    # A known word among unknown ones proves nothing: "mail-7" and "Ana Post" are ids.
    roles = [
        role
        for cell in cells
        if (role := get_role(cell)) and (role is not Role.ADDRESS or vocabulary.is_quotable(cell))
    ]
    requested_name = vocabulary.normalise_phrase(options.column or "")
    chosen = bool(requested_name) and requested_name in [
        vocabulary.normalise_phrase(cell) for cell in cells
    ]
    names_an_id = not {Role.SUBJECT, Role.ADDRESS, Role.SCOPE}.isdisjoint(roles)
    only_an_id = roles == [Role.BARE_ID] and sum(map(bool, cells)) == 1
    if chosen or names_an_id or only_an_id or len(roles) > 1:
        return 2 * chosen + roles.count(Role.SUBJECT) + len(roles)
    return 0


def find_best_header(head: list[Line], options: Options) -> tuple[int, Line | None]:
    """Return the score and the line of the most likely header in `head`."""
    if options.header_row is not None:
        header = next((line for line in head if line.row == options.header_row), None)
        return (score_header(header.cells, options) if header else 0), header
    best_score, best = 0, None
    for line in head:
        if best and any(map(ids.is_address, line.cells)):
            break
        score = score_header(line.cells, options)
        # A later row wins a tie, since titles stand above headers; a mere repeat doesn't.
        if score and score >= best_score and not (best and best.cells == line.cells):
            best_score, best = score, line
    return best_score, best


def is_prose(lines: Iterator[Line]) -> bool:
    """Return whether `lines` are a few notes, with no header and no possible id."""
    head = list(islice(lines, HEAD_ROWS))
    cells = [cell.strip() for line in head for cell in line.cells if cell.strip()]
    return (
        len(head) < HEAD_ROWS
        and not find_best_header(head, Options())[0]
        and not any(map(ids.could_be_data, cells))
        and all(len(cell.split()) > 2 or vocabulary.is_quotable(cell) for cell in cells)
    )


def read_head(lines: Iterator[Line], options: Options) -> list[Line]:
    return list(islice(_skip_to_row(lines, options.header_row or 0), HEAD_ROWS))


def find_table(read_lines: Callable[[], Iterator[Line]], options: Options) -> Table:
    """Split the rows from `read_lines` into titles, a header and requests."""
    head = read_head(read_lines(), options)
    _, header = find_best_header(head, options)
    if options.header_row and not header:
        raise InvalidInput(f"--header-row names row {options.header_row}, which is empty.")
    if options.header_row is None:
        if header:
            _check_titles([line for line in head if line.row < header.row], header)
        else:
            _check_headless(head)
    if header:
        names = [cell.strip() for cell in header.cells]
    else:
        widths = [len(line.cells) for line in head if not line.error]
        names = [""] * max(widths, key=widths.count, default=1)
    check_limit(len(names), MAX_COLUMNS, "columns")
    start = header.row + 1 if header else 0
    return Table(
        names,
        header.row if header else None,
        lambda: _skip_to_row(read_lines(), start),
        title_lines=_read_title_lines(read_lines(), header.row) if header else [],
    )


def _read_title_lines(lines: Iterator[Line], header_row: int) -> list[Line]:
    titles: deque[Line] = deque(maxlen=HEAD_ROWS)
    has_earlier_table = False
    for line in takewhile(lambda line: line.row < header_row, lines):
        if has_earlier_table and any(map(ids.could_be_data, line.cells)):
            titles.clear()
        else:
            titles.append(line)
            has_earlier_table = has_earlier_table or score_header(line.cells, Options()) > 0
    return list(titles)


def _skip_to_row(lines: Iterator[Line], row: int) -> Iterator[Line]:
    return dropwhile(lambda line: line.row < row, lines)


def _check_titles(title_lines: list[Line], header: Line) -> None:
    """Rows above the header are dropped, so none of them may be a request."""
    is_list = len(header.cells) == 1
    for line in title_lines:
        first = line.cells[0].strip() if line.cells else ""
        if first.endswith(":") or first.startswith("# "):
            continue
        one_word = is_list and " " not in first and not vocabulary.is_quotable(first)
        if one_word or any(map(ids.is_address, line.cells)):
            raise _make_header_question(
                f"Row {header.row} looks like a header, but row {line.row} like a request.", header
            )


def _check_headless(head: list[Line]) -> None:
    """With no known column name, the first row is a request only if it is like the others."""
    readable = [line for line in head if not line.error]
    if len(readable) < 2:
        return
    is_data = [any(map(ids.could_be_data, line.cells)) for line in readable]
    if is_data[0]:
        return
    first_data = is_data.index(True) if True in is_data else 1
    is_list = all(len(line.cells) == 1 for line in readable)
    if not is_list or all(is_data[first_data:]):
        candidate = readable[first_data - 1]
        raise _make_header_question(
            f"Row {candidate.row} could be a header or a request.", candidate
        )


def _make_header_question(question: str, candidate: Line) -> Ambiguous:
    return Ambiguous(
        question,
        [
            Choice("header_row", candidate.row, "requests start below it"),
            Choice("header_row", 0, "every row is a request"),
        ],
    )
