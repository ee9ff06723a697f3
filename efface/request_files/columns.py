"""Assign a role to each column, from its name and its cells."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from efface.request_files import dates
from efface.request_files import vocabulary as known
from efface.request_files.column_summary import ColumnSummary, summarise_columns
from efface.request_files.filter_kinds import (
    FilterKind,
    classify_column,
    classify_remarks,
    could_be_outcome,
    is_activity_flag,
    is_attribute,
)
from efface.request_files.labels import MAX_CHOICES, find_by_name, format_label, make_choice
from efface.request_files.names import Role, get_role
from efface.request_files.options import Ambiguous, DateOrder, Options, Question
from efface.request_files.table import Table
from efface_registry.errors import InvalidInput

_WHICH_SUBJECT = "It isn't clear which column names the people to erase."


@dataclass(frozen=True, slots=True)
class Columns:
    """Indexes into a row's cells."""

    subject: int | None
    subject_is_address: bool
    scope: int | None
    key: int | None
    request_id: int | None
    personal: list[int]
    """Columns that may hold a person's id."""
    received: int | None
    date_order: DateOrder | None
    law: int | None
    extended: int | None
    filters: dict[int, FilterKind]
    """Types, statuses and flags: a row is erased only if it passes every one."""
    unused: list[int]
    """Columns that have values and no role."""
    usual_width: int
    commented: list[int]
    """The first column and the id column, if only some of their cells start with `#`."""


def find_columns(table: Table, options: Options, questions: list[Question]) -> Columns:
    """Return the role of each column. Each ambiguity is appended to `questions`.

    If a question is appended, the result is provisional: it only serves to find further questions.
    """
    names = table.names
    ignored = {find_by_name(names, name, "ignore_column") for name in options.ignore_column}
    chosen = find_by_name(names, options.column, "column") if options.column is not None else None
    attributes = {i for i, name in enumerate(names) if is_attribute(name) and not get_role(name)}
    _check_formulas(table, set(range(len(names))) - ignored - attributes)
    summaries, usual_width = summarise_columns(table)
    roles: defaultdict[Role | None, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        if index not in ignored and index != chosen:
            roles[get_role(name)].append(index)

    def list_filled(*expected_roles: Role | None) -> list[int]:
        return sorted(
            i for role in expected_roles for i in roles[role] if summaries[i].filled_count
        )

    def add_question(text: str, option: str, indexes: list[int]) -> None:
        choices = (make_choice(option, names, index) for index in indexes[:MAX_CHOICES])
        questions.append(Question(text, tuple(choices)))

    def find_single_column(role: Role) -> int | None:
        if len(matches := list_filled(role)) > 1:
            text = "Several columns say the same kind of thing, and Efface reads one."
            add_question(text, "ignore_column", matches)
        return matches[0] if matches else None

    for index in list_filled(Role.TENANT):
        text = "The file names tenants, but all of it would be erased in one: that of --tenant."
        add_question(f"{text} Split it by tenant first.", "ignore_column", [index])

    scope = find_single_column(Role.SCOPE)
    key = next(iter(roles[Role.KEY]), None) if scope is not None else None
    unnamed_addresses = [
        i for i in list_filled(None, Role.BARE_ID) if summaries[i].mostly_addresses
    ]
    candidates = sorted(list_filled(Role.SUBJECT, Role.ADDRESS) + unnamed_addresses)
    if any(
        summaries[i].address_count for i in candidates
    ):  # "Marketing emails" may hold yes and no.
        candidates = [
            i for i in candidates if summaries[i].address_count or i in roles[Role.SUBJECT]
        ]
    subject = chosen
    if subject is None and (candidates or scope is None):
        others = list_filled(*roles)
        distinct = _drop_copies(candidates, summaries, roles[Role.SUBJECT])
        subject = _find_subject(names, summaries, distinct, others, roles[Role.SUBJECT])
        if subject is None:
            add_question(_WHICH_SUBJECT, "column", distinct)
            subject = max(distinct, key=lambda index: summaries[index].address_count)
    _check_formulas(table, {subject})
    if subject is not None and not summaries[subject].filled_count and scope is None:
        raise InvalidInput(f"The file has no ids: {format_label(names, subject)} is empty.")

    about_requests = any(
        known.extract_words(name) & (known.REQUEST | known.HELP_DESK) for name in names
    )
    request_ids = list_filled(Role.REQUEST_ID) + (
        list_filled(Role.BARE_ID) if about_requests else []
    )
    if options.ticket_column is not None:
        request_ids = [find_by_name(names, options.ticket_column, "ticket_column")]
    request_id = next((i for i in request_ids if i != subject), None)
    if options.date_column is not None:
        received_columns = [find_by_name(names, options.date_column, "date_column")]
    else:
        received_columns = (
            list_filled(Role.RECEIVED) or list_filled(Role.CREATED) or list_filled(Role.DATE)
        )
    if len(received_columns) > 1:
        text = "It isn't clear which column says when a request was received."
        add_question(text, "date_column", received_columns)
    received = received_columns[0] if len(received_columns) == 1 else None
    law, extended = find_single_column(Role.LAW), find_single_column(Role.EXTENDED)

    # Even when empty: a column of approvals that nobody filled in approves nothing.
    filters = dict.fromkeys(roles[Role.TYPE_OR_STATUS] + roles[Role.FLAG], FilterKind.DECISION)
    # In a mailing list, "Active" describes the subscription.
    is_mailing_list = any(known.extract_words(name) & known.MAILING_LIST for name in names)
    for index in set(list_filled(*roles)) - {*filters, subject, scope, key, received, extended}:
        if index in (request_id, law) and not summaries[index].requests_erasure:
            kind = classify_remarks(summaries[index])
        elif not is_mailing_list and is_activity_flag(names[index], summaries[index]):
            kind = FilterKind.DECISION
        else:
            kind = classify_column(names[index], summaries[index])
        if kind:
            filters[index] = kind
    if any(filters.get(index) is FilterKind.DECISION for index in roles[None]):
        outcomes = [i for i in list_filled(None) if could_be_outcome(names[i], summaries[i])]
        filters = dict.fromkeys(outcomes, FilterKind.DECISION) | filters
    used = {*filters, subject, scope, key, request_id, received, law, extended}
    return Columns(
        subject=subject,
        subject_is_address=subject is not None and _holds_addresses(names, summaries, subject),
        scope=scope,
        key=key,
        request_id=request_id,
        personal=[i for i in {*candidates, subject} if i is not None],
        received=received,
        date_order=options.date_order or _find_date_order(table, received),
        law=law,
        extended=extended,
        filters={index: filters[index] for index in sorted(filters) if index != subject},
        unused=[i for i, summary in enumerate(summaries) if summary.filled_count and i not in used],
        usual_width=usual_width,
        commented=[
            i
            for i in {0, subject or 0} - ignored
            if not table.exact and 0 < summaries[i].hash_prefixed_count < summaries[i].filled_count
        ],
    )


def _check_formulas(table: Table, columns: Collection[int | None]) -> None:
    """Raise InvalidInput if the header, or a cell of `columns`, is a formula with no result."""
    header_row = table.header_row or 0
    for (row, column), reference in table.uncalculated_cells.items():
        if row == header_row or (row > header_row and column in columns):
            raise InvalidInput(
                f"Cell {reference} is a formula with no calculated value. Open the workbook in a "
                "spreadsheet program, recalculate it and save it, or replace formulas with values."
            )


def _drop_copies(
    candidates: list[int], summaries: list[ColumnSummary], preferred: list[int]
) -> list[int]:
    """Return one index for each group of `candidates` that agree in every row."""
    by_checksum: dict[int, int] = {}
    for index in sorted(candidates, key=lambda index: index not in preferred):
        by_checksum.setdefault(summaries[index].checksum, index)
    return sorted(by_checksum.values())


def _find_subject(
    names: list[str],
    summaries: list[ColumnSummary],
    candidates: list[int],
    filled: list[int],
    named: list[int],
) -> int | None:
    """Return the column of ids, or None if it is one of several `candidates`."""
    if len(filled) == 1 and (candidates or not named):
        (index,) = filled
        listable = get_role(names[index]) in {Role.SUBJECT, Role.ADDRESS, Role.BARE_ID, None}
        if listable and not known.extract_words(names[index]) & known.STAFF:
            return index
    if len(candidates) == 1 and candidates[0] in named:
        (index,) = candidates
        in_help_desk = any(
            known.extract_words(name) & (known.HELP_DESK | {"ticket"}) for name in names
        )
        could_be_title = known.extract_words(names[index]) == {"subject"} and (
            summaries[index].has_spaces or (in_help_desk and not summaries[index].mostly_addresses)
        )
        if not could_be_title:
            return index
    if not filled or (len(named) == 1 and not candidates):
        raise InvalidInput("No row has an id in its place, or the rows don't match the header.")
    if len(candidates) > 1:
        return None
    raise Ambiguous(_WHICH_SUBJECT, [make_choice("column", names, i) for i in filled[:MAX_CHOICES]])


def _holds_addresses(names: list[str], summaries: list[ColumnSummary], index: int) -> bool:
    """Whether anything but an address in this column is a mistake, such as a footer."""
    words = known.extract_words(names[index])
    return bool(words & known.EMAIL) and (
        summaries[index].address_count > 0 or get_role(names[index]) is Role.SUBJECT
    )


def _find_date_order(table: Table, column: int | None) -> DateOrder | None:
    """Return the order that dates such as 31/01/2027 imply, or None if they conflict."""
    if column is None:
        return None
    cells = {line.cells[column] for line in table.lines() if column < len(line.cells)}
    orders = set(map(dates.infer_date_order, cells)) - {None}
    return orders.pop() if len(orders) == 1 else None
