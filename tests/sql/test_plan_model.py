"""Random schemas, keys and rows, compared with a model in which each row knows its people."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import pytest
from sql_helpers import create_store, erase
from sql_servers import create_database

ACTIONS = {"delete": "deleted", "mask": "masked", "retain": "retained"}
PEOPLE = [f"person{number}@example.com" for number in range(6)]


@dataclass
class ModelTable:
    name: str
    action: str
    key_type: str
    key_width: int
    parent: ModelTable | None = None
    rows: list = field(default_factory=list)
    """(key, reference, person), where the reference is the parent's key or an address."""

    def list_columns(self, prefix):
        return [f"{prefix}{index}" for index in range(self.key_width)]


def generate_tables(rng):
    tables = []
    for index in range(rng.randint(3, 6)):
        parent = rng.choice(tables) if tables and rng.random() < 0.85 else None
        action = "delete" if parent and parent.action == "delete" else rng.choice(list(ACTIONS))
        key_type = rng.choice(["integer", "varchar(9)"])
        table = ModelTable(f"t{index}", action, key_type, rng.randint(1, 2), parent)
        for number in range(rng.randint(4, 14)):
            key = (number,) if table.key_width == 1 else divmod(number, 3)
            key = key if key_type == "integer" else tuple(f"k{part}" for part in key)
            if parent:
                reference, _, person = rng.choice(parent.rows)
            else:
                person = rng.choice(PEOPLE)
                reference = (rng.choice([person, person.upper(), f"Name <{person}>"]),)
            if rng.random() < 0.1:
                reference, person = (None,) * len(reference), None
            table.rows.append((key, reference, person))
        tables.append(table)
    return tables


def format_row(values):
    return f"({', '.join('NULL' if value is None else repr(value) for value in values)})"


def describe_table(rng, table, has_children):
    """Return the SQL statements and the plan section of `table`."""
    keys, parent = table.list_columns("k"), table.parent
    references = parent.list_columns("r") if parent else ["email"]
    definitions = [f"{name} {table.key_type}" for name in keys]
    definitions += [f"{name} {parent.key_type if parent else 'varchar(60)'}" for name in references]
    definitions.append("secret varchar(9)")
    if has_children or rng.random() < 0.5:
        definitions.append(f"PRIMARY KEY ({', '.join(keys)})")
    if parent and rng.random() < 0.7:
        definitions.append(
            f"FOREIGN KEY ({', '.join(references)}) REFERENCES {parent.name} "
            f"({', '.join(parent.list_columns('k'))}) "
            f"ON DELETE {rng.choice(['CASCADE', 'SET NULL', 'RESTRICT', 'NO ACTION'])}"
        )
    values = ", ".join(format_row((*key, *reference, "x")) for key, reference, _ in table.rows)
    section = [f"[tables.{table.name}]", f'action = "{table.action}"', 'reason = "LAW"']
    if parent:
        pairs = (f'{name} = "{parent.name}.k{name[1:]}"' for name in references)
        section.append(f"join = {{ {', '.join(pairs)} }}")
    else:
        section.append('match = { email = "email" }')
    if table.action == "mask":
        section += ['set = { secret = "erased" }', f"keep = {keys + references}"]
    return [
        f"CREATE TABLE {table.name} ({', '.join(definitions)})",
        f"INSERT INTO {table.name} VALUES {values}",
    ], "\n".join(section)


@pytest.mark.parametrize(
    ("dialect", "seed"),
    [("sqlite", seed) for seed in range(20)]
    + [(dialect, seed) for dialect in ("postgresql", "mysql") for seed in range(20, 25)],
)
def test_all_of_the_peoples_rows_are_erased_and_nobody_elses(tmp_path, dialect, seed):
    rng, database = random.Random(seed), create_database(dialect, tmp_path)
    tables, erased = generate_tables(rng), rng.sample(PEOPLE, rng.randint(1, 3))
    descriptions = [
        describe_table(rng, table, any(other.parent is table for other in tables))
        for table in tables
    ]
    schema = [statement for statements, _ in descriptions for statement in statements]
    plan = "\n".join(rng.sample([section for _, section in descriptions], len(tables)))
    with closing(create_store(database, tmp_path, plan, schema)) as store:
        store.check()
        outcomes = erase(store, *erased)

    expected_counts = {}
    for table in tables:
        expected_rows = Counter()
        for key, reference, person in table.rows:
            action = table.action if person in erased else None
            if action:
                expected_counts.setdefault(person, Counter())[
                    f"{table.name} {ACTIONS[action]}"
                ] += 1
            if action != "delete":
                expected_rows[*key, *reference, "erased" if action == "mask" else "x"] += 1
        assert Counter(database.run_sql(f"SELECT * FROM {table.name}")) == expected_rows
    assert outcomes == expected_counts
