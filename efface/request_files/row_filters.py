"""Types, statuses and flags: the cells that decide whether a row is erased at all."""

import re
from collections import Counter

from efface.request_files import dates
from efface.request_files import vocabulary as known
from efface.request_files.filter_kinds import FilterKind, mentions_retention
from efface.request_files.labels import format_label, make_choice
from efface.request_files.names import get_flag_meaning
from efface.request_files.options import Choice, Options, Question
from efface.request_files.rows import Cause
from efface.request_files.table import Line, Table
from efface.request_files.topics import Topic, find_topics
from efface.request_files.verdicts import (
    Verdict,
    get_first_cause,
    normalise_value,
    parse_flag,
    parse_verdict,
)
from efface_registry.deadlines import get_current_date
from efface_registry.errors import InvalidInput

MAX_QUESTIONS_PER_COLUMN = 20

_CELL = re.compile(r"r(\d{1,9})c(\d{1,9})", re.IGNORECASE)
_REVERSALS = (Cause.ON_HOLD, Cause.DENIED, Cause.WITHDRAWN, Cause.CHOSEN)


class RowFilters:
    def __init__(self, table: Table, kinds: dict[int, FilterKind], options: Options) -> None:
        self._names = table.names
        self._kinds = kinds
        self._flags = {column: get_flag_meaning(table.names[column]) for column in kinds}
        self._accepted = self._resolve_option_values(table, options.accept)
        self._left_out = self._resolve_option_values(table, options.leave_out)
        self._verdicts: dict[tuple[int, str], Verdict] = {}
        self._asked: set[tuple[int, str]] = set()
        self._question_counts: Counter[int] = Counter()

    def get_cause(self, line: Line) -> Cause | None:
        """Return why `line` is left out, or None if none of its cells excludes it."""
        causes = {
            verdict
            for column in self._kinds
            if isinstance(verdict := self._get_verdict(column, line.cells[column]), Cause)
        }
        return get_first_cause(causes) if causes else None

    def get_reversal(self, line: Line) -> Cause | None:
        """Return the cause for which `line` also opposes other rows with its target, or None."""
        causes: set[Cause] = set()
        for column, kind in self._kinds.items():
            cell = line.cells[column]
            verdict = self._get_verdict(column, cell)
            if not isinstance(verdict, Cause):
                continue
            meaning = self._flags[column]
            if meaning and meaning[0] is verdict is Cause.ON_HOLD:
                return verdict  # A "Legal hold" flag applies to the person, in any type of request.
            if meaning and meaning[1] is verdict is Cause.NOT_ERASURE:
                verdict = Cause.DENIED  # "No" under "Delete?".
            elif verdict is Cause.CHOSEN:
                verdict = _infer_cause(kind, self._names[column], cell)
            causes.add(verdict)
        if not causes.isdisjoint({Cause.TEST, Cause.ACCESS, Cause.NOT_ERASURE}):
            return None
        return next((cause for cause in _REVERSALS if cause in causes), None)

    def find_questions(self, line: Line) -> list[Question]:
        """Return a question for each unknown value in `line` that no earlier line had."""
        questions = []
        for column in self._kinds:
            cell = line.cells[column]
            if (
                self._get_verdict(column, cell) is False
                and self._question_counts[column] < MAX_QUESTIONS_PER_COLUMN
                and (key := (column, normalise_value(cell))) not in self._asked
            ):
                self._asked.add(key)
                self._question_counts[column] += 1
                questions.append(self._make_question(line, column))
        return questions

    def _get_verdict(self, column: int, cell: str) -> Verdict:
        if (verdict := self._verdicts.get((column, cell))) is None:
            verdict = self._verdicts[column, cell] = self._apply_options(column, cell)
        return verdict

    def _apply_options(self, column: int, cell: str) -> Verdict:
        key = column, normalise_value(cell)
        if key in self._left_out:
            return Cause.CHOSEN
        verdict = self._evaluate_cell(column, cell.strip())
        return True if key in self._accepted and verdict in (False, Cause.PENDING) else verdict

    def _evaluate_cell(self, column: int, cell: str) -> Verdict:
        match self._kinds[column]:
            case FilterKind.DECISION:
                return self._evaluate_decision(column, cell)
            case FilterKind.REQUEST_TEXT:
                return parse_verdict(cell, if_neutral=True)
            case FilterKind.REMARK:
                return not find_topics(cell) & (Topic.OBSTACLE | Topic.NEGATION)
            case FilterKind.REASON:
                return not find_topics(cell) & Topic.OBSTACLE
            case FilterKind.ATTRIBUTE:
                return not mentions_retention(cell)
            case FilterKind.OBSTACLE:
                return parse_flag(cell) is False
            case FilterKind.PREREQUISITE:
                is_missing = parse_flag(cell) is False or not known.normalise_phrase(cell)
                return cell == "[]" or not is_missing
            case FilterKind.REPRESENTATION:
                return parse_flag(cell) is False or known.normalise_phrase(cell) in known.SELF
            case FilterKind.SCHEDULE | FilterKind.GRACE_PERIOD as kind:
                if not (days := dates.parse_dates(cell).values()):
                    return not cell
                day, today = max(days), get_current_date()
                return day < today or (day == today and kind is FilterKind.SCHEDULE)

    def _evaluate_decision(self, column: int, cell: str) -> Verdict:
        meaning = self._flags[column]
        if meaning and (flag := parse_flag(cell)) is not None:
            days = dates.parse_dates(cell).values()
            is_scheduled = bool(days) and min(days) > get_current_date()  # As under "Delete on".
            return meaning[0 if flag else 1] or not is_scheduled
        verdict = parse_verdict(cell)
        # "Approved" under "Legal hold" may well approve the hold.
        return False if verdict is True and meaning and meaning[0] else verdict

    def _resolve_option_values(
        self, table: Table, answers: tuple[str, ...]
    ) -> set[tuple[int, str]]:
        """Return the `(column, normalised value)` pairs that the option values `answers` select."""
        values: set[tuple[int, str]] = set()
        for answer in answers:
            if not (reference := _CELL.fullmatch(answer)):
                values.update((column, normalise_value(answer)) for column in self._kinds)
                continue
            row, column = int(reference[1]), int(reference[2]) - 1
            cells = next((line.cells for line in table.lines() if line.row == row), [])
            if column not in self._kinds or column >= len(cells):
                raise InvalidInput(f"Cell {answer} is not a type, a status or a flag.")
            values.add((column, normalise_value(cells[column])))
        return values

    def _make_question(self, line: Line, column: int) -> Question:
        text = line.cells[column].strip()
        # A word counts in every column, so a flag's value is referenced by cell instead.
        by_word = known.is_quotable(text) and parse_flag(text) is None
        answer = text if by_word else f"r{line.row}c{column + 1}"
        value_text = f'"{text}", a value' if known.is_quotable(text) else "a value"
        description = f"{value_text} that Efface doesn't know" if text else "nothing"
        return Question(
            f"Row {line.row} has {description} in {format_label(self._names, column)}.",
            (
                Choice("accept", answer, "erase the rows that have the same", text),
                Choice("leave_out", answer, "leave them out", text),
                make_choice("ignore_column", self._names, column),
            ),
        )


def _infer_cause(kind: FilterKind, name: str, cell: str) -> Cause:
    """Return the likely meaning of a `cell` that `leave_out` selects in the column `name`."""
    if mentions_retention(f"{name} {cell}"):
        return Cause.ON_HOLD
    is_other_right = (find_topics(name) | find_topics(cell)) == Topic.OTHER_RIGHT
    is_other_request = is_other_right or kind is FilterKind.REPRESENTATION
    return Cause.NOT_ERASURE if is_other_request else Cause.CHOSEN
