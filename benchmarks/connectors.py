"""Connected stores.

Each connector purges 10,000 subjects from a store of 100,000, and reads back. The baseline is a
hand-written bulk delete of the same matches, which does not read back. The figures are
medians of fresh stores. The last three are of whole batches, with fences, ledger and receipts.
"""

import os
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import faiss
import numpy as np
import psycopg
import redis

from benchmarks.helpers import Bench, Figure, check_result, time_call
from efface import Connector, Selection
from efface.local.servers import Postgres, Redis
from efface_stores.connectors.faiss_file import FaissFile
from efface_stores.connectors.postgres_table import PostgresTable
from efface_stores.connectors.redis_keys import RedisKeys
from efface_stores.connectors.whoosh_index import WhooshIndex, fields, index
from efface_workers.instances.store_config import to_canonical_subject

_TABLE_SETTINGS = """
[stores.users]
type = "postgres"
by = "subject"
url = "{url}"
table = "users"
column = "email"
scrub = false
"""


@dataclass
class Case:
    name: str
    populate: Callable[[], object]
    delete_manually: Callable[[], object]
    count_remaining: Callable[[], int]
    connector: Connector
    selection: Selection


@dataclass
class People:
    numbers: list[int]
    erased_numbers: list[int]

    def __post_init__(self) -> None:
        self.addresses = [f"person{number}@example.com" for number in self.numbers]
        self.erased_addresses = [self.addresses[number] for number in self.erased_numbers]
        self.exact_selection = Selection(frozenset(self.erased_addresses))
        self.case_insensitive_selection = Selection(
            frozenset(self.erased_addresses), to_canonical_subject
        )
        self.integer_selection = Selection(
            frozenset(map(str, self.erased_numbers)), to_canonical_subject
        )


def run(bench: Bench) -> Iterator[Figure]:
    numbers = list(range(bench.select_size(10_000, 100_000)))
    people = People(numbers, random.Random(bench.seed).sample(numbers, len(numbers) // 10))
    with ExitStack() as cleanup:
        postgres, cache = Postgres(bench.directory / "app"), Redis(bench.directory / "app")
        for server in (postgres, cache):
            server.start()
            cleanup.callback(server.stop)
        database = cleanup.enter_context(psycopg.connect(postgres.url, autocommit=True))
        tables = list(_build_postgres_cases(database, postgres.url, people))
        for case in (
            *tables,
            *_build_redis_cases(cache.url.replace("redis+socket", "unix"), people),
            _build_faiss_case(bench.directory / "vectors.faiss", people),
            _build_whoosh_case(bench.directory / "words", people),
        ):
            yield from _compare_with_manual_delete(
                case, people, repetitions=bench.select_size(3, 5)
            )
        yield from _measure_batches(bench, tables[0], postgres.url, people)


def _compare_with_manual_delete(case: Case, people: People, repetitions: int) -> Iterator[Figure]:
    def time_delete[R](delete: Callable[[], R]) -> tuple[float, R]:
        case.populate()
        seconds, result = time_call(delete)
        check_result(
            case.count_remaining() == len(people.numbers) - len(people.erased_numbers),
            f"{case.name} to be purged",
        )
        return seconds * 1000, result

    manual_ms, connector_ms = [], []
    with closing(case.connector) as connector:
        for _ in range(repetitions):
            manual_ms.append(time_delete(case.delete_manually)[0])
            milliseconds, purged = time_delete(lambda: connector.purge(case.selection))
            check_result(purged == dict.fromkeys(case.selection.ids, 1), "a count for each subject")
            connector_ms.append(milliseconds)
    baseline_ms = statistics.median(manual_ms)
    yield Figure(case.name, baseline_ms, "ms", column="By hand")
    yield Figure(
        *(case.name, statistics.median(connector_ms), "ms"),
        at_most=2 * baseline_ms,
        basis="2x by hand",
        column="Connector",
    )


def _measure_batches(bench: Bench, table: Case, url: str, people: People) -> Iterator[Figure]:
    durations = []
    for name, settings in (
        ("no store", ""),
        ("the Postgres table", _TABLE_SETTINGS.format(url=url)),
    ):
        table.populate()
        with bench.start_stack(settings) as stack:
            seconds, batch = time_call(
                lambda: stack.client.forget_subjects(people.erased_addresses, timeout=3600)
            )
            check_result(
                all(receipt.has_reached("erased") for receipt in batch),
                "every request to be erased",
            )
        deleted_count = len(people.numbers) - table.count_remaining()
        check_result(
            deleted_count == (len(people.erased_addresses) if settings else 0),
            "the table to be purged if connected",
        )
        yield Figure(f"`forget_subjects` until erased, with {name} connected", seconds, "s")
        durations.append(seconds)
    yield Figure(
        "A batch with a table connected",
        durations[1] / durations[0],
        "times as long",
        at_most=1.3,
        baseline="the same without",
        is_headline=True,
    )


def _build_postgres_cases(database: psycopg.Connection, url: str, people: People) -> Iterator[Case]:
    def populate() -> None:
        database.execute("DROP TABLE IF EXISTS users")
        database.execute("CREATE TABLE users (id bigint PRIMARY KEY, email text UNIQUE, name text)")
        with database.cursor().copy("COPY users FROM STDIN") as copy:
            for number, address in enumerate(people.addresses):
                copy.write_row((number, address, f"Person {number}"))
        database.execute("VACUUM ANALYZE users")

    def build_case(name: str, column: str, condition: str, ids: list, selection: Selection) -> Case:
        return Case(
            f"Postgres, {name}",
            populate,
            lambda: database.execute(f"DELETE FROM users WHERE {condition}", (ids,), prepare=False),
            lambda: database.execute("SELECT count(*) FROM users").fetchall()[0][0],
            PostgresTable(url, "users", column),
            selection,
        )

    erased_addresses = people.erased_addresses
    yield build_case(
        "any case",
        "email",
        "lower(email) = ANY (%s)",
        erased_addresses,
        people.case_insensitive_selection,
    )
    yield build_case(
        "`normalised_ids`", "email", "email = ANY (%s)", erased_addresses, people.exact_selection
    )
    yield build_case(
        "integers", "id", "id = ANY (%s::bigint[])", people.erased_numbers, people.integer_selection
    )


def _build_redis_cases(url: str, people: People) -> Iterator[Case]:
    client = redis.Redis.from_url(url)

    def populate() -> None:
        for page in batched(people.addresses, 10_000, strict=False):
            client.mset({f"user:{address}": "cached" for address in page})

    def delete_by_key() -> None:
        client.unlink(*(f"user:{address}" for address in people.erased_addresses))

    def delete_by_scan() -> None:
        target_keys = {f"user:{address}".encode() for address in people.erased_addresses}
        client.unlink(
            *(key for key in client.scan_iter("user:*", 5000) if key.lower() in target_keys)
        )

    connector = RedisKeys(url, ["user:{id}"])
    yield Case(
        "Redis, any case",
        populate,
        delete_by_scan,
        client.dbsize,
        connector,
        people.case_insensitive_selection,
    )
    yield Case(
        "Redis, `normalised_ids`",
        populate,
        delete_by_key,
        client.dbsize,
        connector,
        people.exact_selection,
    )


def _build_faiss_case(path: Path, people: People) -> Case:
    full_index = faiss.index_factory(384, "IDMap2,Flat")
    vectors = np.random.default_rng(0).random((len(people.numbers), 384), "float32")
    full_index.add_with_ids(vectors, np.array(people.numbers))

    def save_index(vectors: faiss.Index) -> None:
        faiss.write_index(vectors, str(path))
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def delete_manually() -> None:
        loaded_index = faiss.read_index(str(path))
        loaded_index.remove_ids(np.array(people.erased_numbers))
        save_index(loaded_index)

    def count_remaining() -> int:
        return faiss.read_index(str(path)).ntotal

    return Case(
        "FAISS",
        lambda: save_index(full_index),
        delete_manually,
        count_remaining,
        FaissFile(path),
        people.integer_selection,
    )


def _build_whoosh_case(directory: Path, people: People) -> Case:
    directory.mkdir()
    with index.create_in(directory, fields.Schema(owner=fields.ID)).writer() as writer:
        for address in people.addresses:
            writer.add_document(owner=address)
    files = {file: file.read_bytes() for file in directory.iterdir()}

    def populate() -> None:
        for file in directory.iterdir():
            file.unlink()
        for file, contents in files.items():
            file.write_bytes(contents)

    def delete_manually() -> None:
        writer = index.open_dir(directory).writer()
        with writer.searcher() as searcher:
            for address in people.erased_addresses:
                writer.delete_by_term("owner", address, searcher)
        writer.commit(merge=False)

    def count_remaining() -> int:
        return index.open_dir(directory).doc_count()

    connector = WhooshIndex(directory, "owner")
    return Case(
        "Whoosh, `normalised_ids`",
        populate,
        delete_manually,
        count_remaining,
        connector,
        people.exact_selection,
    )
