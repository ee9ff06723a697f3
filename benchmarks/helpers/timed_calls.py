"""A process that times calls to one version of Efface, through the released interface only.

Each line on stdin names an operation. The reply is the duration of each call, in seconds.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from corpus import RECORDS_PER_SUBJECT, Corpus, Row, build_query

import efface

type Calls = Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]
"""Each call to time, and the check of its result."""


class Workload:
    def __init__(self, client: efface.Client, seed: int) -> None:
        self._client = client
        self._corpus = Corpus(seed)
        self._subjects: list[str] = []
        self._rows: list[Row] = []

    def _generate_rows(self, subject_count: int) -> list[Row]:
        subjects = self._corpus.generate_subjects(subject_count)
        self._subjects += subjects
        return self._corpus.generate_rows(subjects)

    def load_rows(self) -> Calls:
        rows = self._generate_rows(50)
        yield partial(self._client.write_many, rows), lambda result: result.written == len(rows)

    def write_rows(self) -> Calls:
        self._rows = self._generate_rows(5)
        for row in self._rows:
            yield partial(self._client.write, **row), bool

    def read_rows(self) -> Calls:
        for row in self._rows * 3:
            call = partial(self._client.read, row["scope"], row["key"])
            yield call, lambda record, row=row: record.value == row["value"]

    def search_rows(self) -> Calls:
        for row in self._rows[:40]:
            call = partial(
                self._client.search, row["scope"], build_query(row), vector=row["vector"]
            )
            yield call, lambda hits, row=row: hits[0].key == row["key"]

    def _forget_subjects(self, count: int, status: str) -> Calls:
        for _ in range(count):
            call = partial(self._client.forget_subject, self._subjects.pop(0), wait=status)
            yield call, lambda receipt: receipt.records == RECORDS_PER_SUBJECT

    def erase_subjects(self) -> Calls:
        return self._forget_subjects(15, "erased")

    def scrub_subjects(self) -> Calls:
        return self._forget_subjects(4, "scrubbed")


def serve_operations(home: str, seed: int) -> None:
    with efface.connect(home, "default") as client:
        workload = Workload(client, seed)
        print(json.dumps(efface.__file__), flush=True)
        for line in sys.stdin:
            durations = []
            for call, is_correct in getattr(workload, line.strip())():
                start_time = time.perf_counter()
                result = call()
                durations.append(time.perf_counter() - start_time)
                if not is_correct(result):
                    sys.exit(f"{line.strip()} returned an incorrect result")
            # Leave no background work that would slow the other version.
            client.sync(timeout=600)
            if client.status().scrub_watermark < client.ticket():
                client.forget("bench:settle", str(time.time()), wait="scrubbed", timeout=600)
            print(json.dumps(durations), flush=True)


if __name__ == "__main__":
    serve_operations(sys.argv[1], int(sys.argv[2]))
