"""One pass over a table, which summarises the cells of each column."""

from collections import Counter
from dataclasses import dataclass, field

from efface.request_files import ids
from efface.request_files.table import Table
from efface.request_files.topics import Topic, find_topics
from efface.request_files.verdicts import parse_verdict
from efface_registry.errors import InvalidInput

MAX_SAMPLE_SIZE = 50


@dataclass(slots=True)
class ColumnSummary:
    filled_count: int = 0
    empty_count: int = 0
    address_count: int = 0
    hash_prefixed_count: int = 0
    """The number of cells that start with `#`."""
    has_spaces: bool = False
    checksum: int = 0
    """Equal for two columns that have the same value in every row."""
    values: set[str] = field(default_factory=set, repr=False)
    """The first `MAX_SAMPLE_SIZE` distinct values."""
    topics: Topic = Topic.NONE
    mentions_erasure_alone: bool = False
    """A cell mentions erasure and no obstacle to it."""
    requests_erasure: bool = False
    """A cell is a known request for erasure, such as "Delete my account"."""

    def add_cell(self, cell: str) -> None:
        text = cell.strip()
        self.checksum = hash((self.checksum, text))
        if not text:
            self.empty_count += 1
            return
        self.filled_count += 1
        if text[0] == "#":
            self.hash_prefixed_count += 1
        if ids.is_address(text):
            self.address_count += 1
        elif text not in self.values:
            self.has_spaces = self.has_spaces or " " in text
            self._add_topics(text)
        if len(self.values) < MAX_SAMPLE_SIZE:
            self.values.add(text)

    def _add_topics(self, text: str) -> None:
        if topics := find_topics(text):
            self.topics |= topics
            if Topic.ERASURE in topics and not topics & Topic.OBSTACLE:
                self.mentions_erasure_alone = True
                self.requests_erasure = self.requests_erasure or parse_verdict(text) is True

    @property
    def mostly_addresses(self) -> bool:
        return self.address_count * 2 > self.filled_count

    @property
    def varies(self) -> bool:
        """Whether the column distinguishes some rows from others."""
        return len(self.values) + bool(self.empty_count) > 1


def summarise_columns(table: Table) -> tuple[list[ColumnSummary], int]:
    """Return a summary of each column, and the most common number of cells in a row."""
    summaries = [ColumnSummary() for _ in table.names]
    widths: Counter[int] = Counter()
    for line in table.lines():
        widths[len(line.cells)] += 1
        cells = line.cells
        # A ragged row's cells may be under the wrong names.
        if line.error or any(map(str.strip, cells[len(summaries) :])) or table.is_header(line):
            continue
        # A footer or a heading has one cell, and does not make the other columns sparse.
        is_single_cell = sum(map(bool, cells)) == 1 and not any(map(ids.could_be_data, cells))
        for summary, cell in zip(summaries, cells, strict=False):
            if cell or not is_single_cell:
                summary.add_cell(cell)
    if not widths:
        raise InvalidInput("The file has no requests in it.")
    return summaries, widths.most_common(1)[0][0]
