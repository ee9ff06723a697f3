"""The erasure plan of LangGraph's checkpointer and store tables, in Postgres or SQLite."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product

from sqlalchemy import case, func, literal_column

from efface_stores.sql.fields import Expression
from efface_stores.sql.plan import Join, Match, TablePlan

THREAD_TABLES = ("checkpoint_blobs", "checkpoint_writes", "writes")
"""Tables that name only a thread. SQLite has `writes`, and Postgres has the others."""
LABEL_TYPE = "namespace_label"
"""The id type of a namespace label, which is an id with its dots replaced."""

_MAX_AMBIGUOUS_POSITIONS = 6


@dataclass(frozen=True)
class LabelExtractor:
    """Builds the label at `index` of a namespace whose first label is in `roots`, if given."""

    index: int
    roots: tuple[str, ...] | None

    def __call__(self, prefix: Expression, dialect_name: str) -> Expression:
        label = _build_label(prefix, self.index, dialect_name)
        if self.roots is None:
            return label
        return case((_build_label(prefix, 0, dialect_name).in_(self.roots), label))


def _build_label(prefix: Expression, index: int, dialect_name: str) -> Expression:
    """Return the label at `index`, or an empty string if the namespace is shorter."""
    dot: Expression = literal_column("'.'")
    if dialect_name == "postgresql":
        return func.split_part(prefix, dot, literal_column(str(index + 1)))
    # SQLite has no split_part. JSON quoting never adds or changes a dot.
    labels = func.replace(func.json_quote(prefix), dot, literal_column("""'","'"""))
    array = func.printf(literal_column("'[%s]'"), labels)
    return func.coalesce(func.json_extract(array, literal_column(f"'$[{index}]'")), "")


def build_checkpoint_tables(field: str, id_type: str) -> list[TablePlan]:
    """Select every row, in all subgraph namespaces, of each thread that names a person."""
    if field == "thread_id":
        matches = (Match(field, id_type),)
        return [TablePlan(name, "delete", matches) for name in ("checkpoints", *THREAD_TABLES)]
    # Later checkpoints repeat the state of earlier ones, so part of a thread cannot be erased.
    joins = (Join(("thread_id",), "checkpoints", ("thread_id",), exclusive=True),)
    return [
        TablePlan("checkpoints", "delete", (Match(f"metadata.{field}", id_type),), joins=joins),
        *(TablePlan(name, "delete", joins=joins) for name in THREAD_TABLES),
    ]


def build_store_tables(indexes: Sequence[int], roots: Sequence[str] | None) -> list[TablePlan]:
    """Select the items whose namespace has a person's label at one of `indexes`."""
    matches = tuple(
        Match("prefix", LABEL_TYPE, LabelExtractor(index, None if roots is None else tuple(roots)))
        for index in indexes
    )
    # SqliteStore does not enable foreign keys, so a vector can outlive its item.
    join = Join(("prefix", "key"), "store", ("prefix", "key"))
    return [
        TablePlan("store", "delete", matches),
        TablePlan("store_vectors", "delete", matches, joins=(join,)),
    ]


def list_label_sources(label: str, dot_replacement: str) -> set[str]:
    """Return the ids that become `label` when their dots are replaced by `dot_replacement`."""
    first, *others = label.split(dot_replacement)
    if len(others) > _MAX_AMBIGUOUS_POSITIONS:
        return {label, label.replace(dot_replacement, ".")}
    candidates = (
        first + "".join(chain.from_iterable(zip(separators, others, strict=True)))
        for separators in product((dot_replacement, "."), repeat=len(others))
    )
    return {candidate for candidate in candidates if candidate == candidate.strip(".")}
