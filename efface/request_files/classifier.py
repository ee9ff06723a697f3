"""Classify each line of a table as a request, a duplicate, a row left out or an error."""

from dataclasses import replace
from datetime import date

from efface.request_files import dates, ids, titles
from efface.request_files import vocabulary as known
from efface.request_files.columns import Columns
from efface.request_files.filter_kinds import FilterKind, mentions_retention
from efface.request_files.labels import format_label, make_choice
from efface.request_files.options import Choice, DateOrder, Options, Question
from efface.request_files.reversals import ReversalIndex
from efface.request_files.row_filters import RowFilters
from efface.request_files.rows import (
    BadRow,
    Cause,
    Duplicate,
    Key,
    LeftOut,
    Request,
    Row,
    Subject,
    Target,
)
from efface.request_files.table import Line, Table, has_text, score_header
from efface.request_files.topics import Topic, find_topics
from efface.request_files.verdicts import parse_flag
from efface_registry.deadlines import Law, check_received, compute_due_date, get_received_date
from efface_registry.errors import InvalidInput
from efface_registry.identifiers import (
    check_key,
    get_canonical_subject,
    get_scope_subject,
    normalise_scope,
)

_MAX_REQUEST_ID_LENGTH = 128
_MAX_CACHED_CLOCKS = 10_000

type _Clock = tuple[date | None, Law, bool, date | None]
"""The `received`, `law`, `extended` and `due` of a request."""


class RowClassifier:
    def __init__(
        self, table: Table, columns: Columns, options: Options, questions: list[Question]
    ) -> None:
        """`classify_rows` appends to `questions`, and its result is valid only if none is added."""
        self._questions = questions
        self._question_keys: set[str] = set()
        self._obstacle_heading_row: int | None = None
        self._is_under_refusal = False
        self._table = table
        self._columns = columns
        self._options = options
        self._filters = RowFilters(table, columns.filters, options)
        self._named_width = max((i + 1 for i, name in enumerate(table.names) if name), default=0)
        self._reversals = ReversalIndex(table, columns)
        opposing_titles = titles.find_opposing_titles(table)
        questions += titles.find_title_questions(opposing_titles, options)
        self._left_out_titles = {title.reference for title in opposing_titles} & {
            *options.leave_out
        }
        self._refusing_titles = {
            title.reference for title in opposing_titles if titles.is_refusal(title.text)
        }
        self._personal_request_id_count = 0
        self._clocks: dict[tuple[str, str, str], _Clock] = {}
        date_name = "" if columns.received is None else table.names[columns.received]
        self._times_are_utc = not known.extract_words(date_name).isdisjoint({"utc", "gmt"})

    def classify_rows(self) -> list[Row]:
        rows: list[Row] = []
        previous: Line | None = None
        for line in self._table.lines():
            if not self._is_header(line):
                rows.append(self._classify_under_heading(line))
                previous = line
            elif previous:
                if titles.is_table_title(previous):
                    rows.pop()
                    self._start_table(previous)
                previous = None
        self._reject_reversed_requests(rows)
        _merge_duplicates(rows)
        if self._personal_request_id_count > sum(row.request_id is not None for row in rows):
            # The column holds people's ids, so those that we couldn't recognise are personal too.
            return [replace(row, request_id=None) for row in rows]
        return rows

    def _start_table(self, title: Line) -> None:
        """Apply `title`, instead of the titles above the first header, to the rows below it."""
        self._left_out_titles &= {titles.SHEET_NAME_REFERENCE}
        if titles.opposes_erasure(text := " ".join(title.cells)):
            self._obstacle_heading_row = title.row
            self._is_under_refusal = titles.is_refusal(text)

    def _is_header(self, line: Line) -> bool:
        """Return whether `line` repeats the header. Raise InvalidInput if it is another header."""
        if self._table.header_row is None or any(map(ids.looks_like_data, line.cells)):
            return False
        if self._table.is_header(line):
            return True
        if len(line.cells) > 1 and score_header(line.cells, Options()) > 2:
            raise InvalidInput(f"A second table starts at row {line.row}. Give it its own file.")
        return False

    def _is_obstacle_heading(self, line: Line, row: Row) -> bool:
        """Return whether `line` is a heading such as "Do not delete:" over the rows below it."""
        if isinstance(row, Request) and not titles.is_heading_in_id_list(line.cells):
            return False
        texts = {column: cell.strip() for column, cell in enumerate(line.cells) if cell.strip()}
        if len(texts) != 1:
            return False
        [(column, text)] = texts.items()
        if "@" in text or self._columns.filters.get(column) is FilterKind.DECISION:
            return False
        return bool(find_topics(text) & Topic.OBSTACLE) or mentions_retention(text)

    def _classify_under_heading(self, line: Line) -> Row:
        row = self._classify_line(line)
        if self._is_obstacle_heading(line, row):
            self._obstacle_heading_row = line.row
            self._is_under_refusal = titles.is_refusal(" ".join(line.cells))
        if isinstance(row, Request) and (heading := self._obstacle_heading_row):
            if self._is_under_refusal:
                target = _canonicalise_target(row.target)
                self._reversals.add_reversal(line, row.request_id, target, Cause.ON_HOLD)
            error = f"Row {heading} looks like a heading of rows that are not to be erased."
            return BadRow(row.row, row.request_id, error)
        return row

    def _classify_line(self, line: Line) -> Row:
        if error := line.error or self._find_width_error(line.cells):
            return BadRow(line.row, None, error)
        line.cells.extend([""] * (len(self._table.names) - len(line.cells)))
        request_id = self._parse_request_id(line)
        cause = self._filters.get_cause(line)
        reversal = self._filters.get_reversal(line) if cause else None
        if line.row in self._table.hidden_rows:
            cause = Cause.HIDDEN
        elif self._left_out_titles:
            cause = cause or Cause.CHOSEN
            reversal = reversal or self._get_title_reversal()
        try:
            target = self._parse_target(line)
            if cause is None:
                return self._build_request(line, request_id, target)
            if reversal:
                canonical = _canonicalise_target(target)
                self._reversals.add_reversal(line, request_id, canonical, reversal)
        except InvalidInput as invalid:
            if cause is None:
                return BadRow(line.row, request_id, str(invalid))
        return LeftOut(line.row, request_id, cause)

    def _get_title_reversal(self) -> Cause | None:
        """A table of holds or denials opposes other rows. A table of access requests does not."""
        return Cause.ON_HOLD if self._left_out_titles & self._refusing_titles else None

    def _find_width_error(self, cells: list[str]) -> str | None:
        width = len(self._table.names)
        # Some exports end every row, or only the header, with a separator.
        has_usual_width = len(cells) == self._columns.usual_width >= self._named_width
        if len(cells) == width or (has_usual_width and not has_text(cells[width:])):
            return None
        return f"The row has {len(cells)} cells instead of {width}, so they may have shifted."

    def _parse_request_id(self, line: Line) -> str | None:
        text = _get_cell(line, self._columns.request_id).strip()
        if not text or len(text) > _MAX_REQUEST_ID_LENGTH or not text.isprintable():
            return None
        scope_name = _get_cell(line, self._columns.scope).partition(":")[2]
        subject_ids = [line.cells[column] for column in self._columns.personal] + [scope_name]
        folded = text.casefold()
        if "@" in text or any(
            person == folded or (len(person) > 3 and person in folded)
            for person in (person.strip().casefold() for person in subject_ids)
        ):
            self._personal_request_id_count += 1
            return None
        return str(text)

    def _parse_target(self, line: Line) -> Target:
        columns, exact = self._columns, self._table.exact
        for column in columns.commented:
            if ids.has_comment_prefix(line.cells[column]):
                raise InvalidInput(ids.COMMENT_ERROR)
        person, scope, key = (
            _get_cell(line, i) for i in (columns.subject, columns.scope, columns.key)
        )
        if not has_text((scope, key)):
            address = columns.subject_is_address
            return Subject(ids.read_id(person, exact=exact, must_be_address=address))
        if person.strip():
            raise InvalidInput(
                "The row names both a person and a scope or key. Keep one, or use --ignore-column."
            )
        if not key.strip():
            raise InvalidInput("The row has no key. A file never erases a whole scope.")
        ids.check_intact(key, "key", exact=exact)
        if key != key.strip() and not exact:
            raise InvalidInput("The key has spaces around it, which would make it another key.")
        return Key(normalise_scope(scope.strip()), check_key(key))

    def _build_request(self, line: Line, request_id: str | None, target: Target) -> Request:
        self._questions += self._filters.find_questions(line)
        self._check_decoding(line, target)
        columns = self._columns
        key = (
            _get_cell(line, columns.received),
            _get_cell(line, columns.law),
            _get_cell(line, columns.extended),
        )
        if (clock := self._clocks.get(key)) is None:
            clock = self._parse_clock(line)
            if len(self._clocks) < _MAX_CACHED_CLOCKS:
                self._clocks[key] = clock
        return Request(line.row, request_id, target, *clock)

    def _parse_clock(self, line: Line) -> _Clock:
        law = self._parse_law(line)
        received = self._parse_received(line, law)
        extended = parse_flag(_get_cell(line, self._columns.extended))
        if extended is None:
            self._ask_about_cell(line, self._columns.extended, "neither yes nor no")
            extended = False
        due = compute_due_date(received, law, extended) if received else None
        return received, law, extended, due

    def _check_decoding(self, line: Line, target: Target) -> None:
        """Legacy encodings can only be guessed, and an id decoded wrongly would match nothing."""
        guess = self._table.guessed_encoding
        text = target.id if isinstance(target, Subject) else target.scope + target.key
        if guess and not text.isascii():
            self._ask_once(
                "encoding",
                f"The file is not UTF-8, and the id in row {line.row} depends on its encoding. "
                "Save it as UTF-8, or name the encoding.",
                [Choice("encoding", name) for name in dict.fromkeys([guess, "cp1252", "cp1250"])],
            )

    def _parse_received(self, line: Line, law: Law) -> date | None:
        cell = _get_cell(line, self._columns.received)
        if not cell.strip():
            return None
        candidates = dates.parse_dates(cell)
        if not candidates:
            raise InvalidInput("The received date can't be read. Write it as 2027-01-31.")
        if len(days := set(candidates.values())) == 1:
            day = days.pop()
        elif self._columns.date_order is not None:
            day = candidates[DateOrder(self._columns.date_order)]
        else:
            self._ask_once(
                "date_order",
                f"The day and the month in row {line.row} could be swapped.",
                [
                    Choice("date_order", DateOrder.DAY_FIRST, "day first"),
                    Choice("date_order", DateOrder.MONTH_FIRST, "month first"),
                ],
            )
            return None
        moment = dates.attach_time(day, cell, is_utc=self._times_are_utc)
        return check_received(get_received_date(moment, law), "The received date")

    def _parse_law(self, line: Line) -> Law:
        cell = _get_cell(line, self._columns.law).strip()
        if not cell:
            return Law(self._options.law or Law.GDPR)
        if law := known.LAWS.get(known.normalise_phrase(cell), self._options.law):
            return Law(law)
        clocks = [Choice("law", law, "use its clock for such rows") for law in Law]
        self._ask_about_cell(line, self._columns.law, "a law that Efface doesn't know", *clocks)
        return Law.GDPR

    def _ask_about_cell(
        self, line: Line, column: int | None, description: str, *choices: Choice
    ) -> None:
        assert column is not None  # A missing column reads as empty, which is never unknown.
        names = self._table.names
        self._ask_once(
            description,
            f"Row {line.row} has {description} in {format_label(names, column)}.",
            [*choices, make_choice("ignore_column", names, column)],
        )

    def _ask_once(self, key: str, text: str, choices: list[Choice]) -> None:
        if key not in self._question_keys:
            self._question_keys.add(key)
            self._questions.append(Question(text, tuple(choices)))

    def _reject_reversed_requests(self, rows: list[Row]) -> None:
        """An export of events can approve a request in one row and withdraw it in another."""
        for index, row in enumerate(rows if self._reversals else ()):
            if isinstance(row, Request) and (
                error := self._reversals.find_error(row, _canonicalise_target(row.target))
            ):
                rows[index] = BadRow(row.row, row.request_id, error)


def _get_cell(line: Line, column: int | None) -> str:
    return "" if column is None else line.cells[column]


def _canonicalise_target(target: Target) -> Target:
    """Return a value that is equal for every spelling of the same target."""
    if isinstance(target, Subject):
        canonical = get_canonical_subject(target.id)
        return target if canonical == target.id else Subject(canonical)
    subject = get_scope_subject(target.scope)
    return Key(f"user:{get_canonical_subject(subject)}", target.key) if subject else target


def _merge_duplicates(rows: list[Row]) -> None:
    """Keep the first row of each target, with the earliest due date among its duplicates."""
    first_by_target: dict[Target, tuple[int, Request]] = {}
    for index, row in enumerate(rows):
        if not isinstance(row, Request):
            continue
        target = _canonicalise_target(row.target)
        first_index, first = first_by_target.setdefault(target, (index, row))
        if first_index != index:
            rows[index] = Duplicate(row.row, row.request_id, first.row)
            if (row.due or date.max) < (first.due or date.max):
                rows[first_index] = first = replace(row, row=first.row, request_id=first.request_id)
                first_by_target[target] = first_index, first
