"""The features of Efface's own memory: each one's input and result check, for all interfaces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import efface
from benchmarks.helpers import Corpus, Row, Stack, Timings
from benchmarks.interfaces.interface import TEAM_SCOPES, Interface
from benchmarks.interfaces.timer import Feature, FeatureTimer, Sizes

SCOPE = "org:everyone"
_LINEAGE_STEPS = 5
_REPLICA_SCOPES = 10


class Workload(FeatureTimer):
    def __init__(self, stack: Stack, corpus: Corpus, sizes: Sizes, max_calls: int) -> None:
        super().__init__(stack, corpus, sizes, max_calls)
        self._rows = corpus.generate_rows(
            corpus.generate_subjects(1), per_subject=sizes.scope_records, scopes=[SCOPE]
        )
        stack.load_rows(self._rows)
        self._team_rows = corpus.generate_rows(
            corpus.generate_subjects(1), per_subject=sizes.scope_records, scopes=TEAM_SCOPES
        )
        stack.load_rows(
            row | {"value": {"text": row["value"], "number": number}}
            for number, row in enumerate(self._team_rows)
        )
        self._client.search(SCOPE, "This loads the model")
        self._kept_subject = self._create_subject()
        self._original_key = self._generate_word()
        self._value = " ".join(row["value"] for row in self._rows)[: sizes.value_bytes]
        self._client.write(SCOPE, self._original_key, self._value)
        self._client.sync()
        self._scrubbed_request_id = self._client.forget_subject(
            self._create_subject(), wait="scrubbed"
        ).id

    def get_features(self) -> dict[str, Feature]:
        value, item_count = f"{self._sizes.value_bytes:,} bytes", f"{self._sizes.item_count:,}"
        forget, person = self._time_forget, f"a person with {item_count} records"
        record_count = self._sizes.scope_records
        audited_count = sum(
            1 for scope in self._client.scopes() for _ in self._client.records(scope)
        )
        search_teams = f"Search {record_count:,} records in {len(TEAM_SCOPES)} scopes"
        return {
            f"Audit {audited_count:,} records": self._time_audit,
            f"Search {record_count:,} records by a word, hybrid": self._time_search,
            search_teams: partial(self._time_team_search, None),
            f"{search_teams}, filtered to half": partial(self._time_team_search, record_count // 2),
            f"{search_teams}, filtered to one": partial(self._time_team_search, 1),
            f"Read {value}": self._time_read,
            f"Write {value}": partial(self._time_write, 0),
            f"Write {value} from {item_count} sources": partial(
                self._time_write, self._sizes.item_count
            ),
            f"Replicate {value}": self._time_replicate,
            f"Load {item_count} records until searchable": self._time_load,
            f"Preview {person}": self._time_preview,
            f"Export {person}": self._time_export,
            f"Forget {person}, to `erased`": partial(forget, self._create_subject, "erased"),
            f"Forget {person}, to `scrubbed`": partial(forget, self._create_subject, "scrubbed"),
            f"Forget a lineage of {item_count} records": partial(
                forget, self._create_lineage, "erased"
            ),
            f"Forget {item_count} copies of a record": partial(
                forget, self._create_replicas, "erased"
            ),
            f"Certify the forget of {person}": self._time_certificate,
        }

    def _time_audit(self, interface: Interface) -> Timings:
        return self._time_calls(
            lambda _: interface.audit(), tuple, lambda _, findings: not findings
        )

    def _time_search(self, interface: Interface) -> Timings:
        return self._time_calls(
            lambda row: interface.search(row["value"].partition(" ")[0], [SCOPE]),
            # The first rows' markers are also in the value that is read and written.
            lambda: self._rows[-1 - self._corpus.random.integers(len(self._rows) // 2)],
            lambda row, keys: row["key"] in keys and len(keys) == 10,
        )

    def _time_team_search(self, match_count: int | None, interface: Interface) -> Timings:
        """`match_count` is how many records pass the filter, or None for no filter."""
        members = {"number": {"$lt": match_count}} if match_count else None
        rows = self._team_rows[:match_count]
        matching_keys = {row["key"] for row in rows}
        return self._time_calls(
            lambda row: interface.search(row["value"].partition(" ")[0], TEAM_SCOPES, members),
            lambda: rows[self._corpus.random.integers(len(rows))],
            lambda row, keys: (
                row["key"] in keys
                and matching_keys >= set(keys)
                and len(keys) == min(10, len(rows))
            ),
        )

    def _time_read(self, interface: Interface) -> Timings:
        return self._time_calls(
            interface.read, lambda: self._original_key, lambda _, value: value == self._value
        )

    def _time_write(self, source_count: int, interface: Interface) -> Timings:
        addresses = [(SCOPE, row["key"]) for row in self._rows[:source_count]]
        return self._time_calls(
            lambda key: interface.write(key, self._value, addresses),
            self._generate_word,
            lambda key, generation: self._has_record(SCOPE, key, generation),
        )

    def _time_replicate(self, interface: Interface) -> Timings:
        return self._time_calls(
            lambda to: interface.replicate(self._original_key, to),
            lambda: f"team:{self._generate_word()}",
            lambda to, generation: self._has_record(to, self._original_key, generation),
        )

    def _has_record(self, scope: str, key: str, generation: int) -> bool:
        record = self._client.read(scope, key)
        return (record.generation, record.value) == (generation, self._value)

    def _time_load(self, interface: Interface) -> Timings:
        def prepare_load() -> Callable[[], int]:
            return interface.prepare_load(
                [row | {"vector": row["vector"].tolist()} for row in self._generate_rows()]
            )

        return self._time_calls(
            lambda load: load(), prepare_load, lambda _, count: count == self._sizes.item_count
        )

    def _time_preview(self, interface: Interface) -> Timings:
        return self._time_calls(
            interface.preview,
            lambda: self._kept_subject,
            lambda _, count: count == self._sizes.item_count,
        )

    def _time_export(self, interface: Interface) -> Timings:
        return self._time_calls(
            interface.export,
            lambda: self._kept_subject,
            lambda _, document: len(document["records"]) == self._sizes.item_count,
        )

    def _time_forget(
        self, make_input: Callable[[], str], wait: str, interface: Interface
    ) -> Timings:
        def is_correct(_: str, outcome: tuple[str, str]) -> bool:
            request_id, status = outcome
            return (
                status in (wait, "scrubbed")
                and self._client.receipt(request_id).records == self._sizes.item_count
            )

        self._stack.wait_until_scrubbed(force=True)
        return self._time_calls(
            lambda subject: interface.forget(subject, wait), make_input, is_correct
        )

    def _time_certificate(self, interface: Interface) -> Timings:
        key = self._client.public_key()
        return self._time_calls(
            interface.get_certificate,
            lambda: self._scrubbed_request_id,
            lambda request_id, certificate: efface.verify(certificate, key)["id"] == request_id,
        )

    def _generate_word(self) -> str:
        return self._corpus.generate_words(1)[0]

    def _generate_rows(self) -> list[Row]:
        return self._corpus.generate_rows(
            self._corpus.generate_subjects(1), per_subject=self._sizes.item_count
        )

    def _create_subject(self) -> str:
        self._stack.load_rows(rows := self._generate_rows())
        return rows[0]["subjects"][0]

    def _create_lineage(self) -> str:
        """Only the first record names the person. The rest descend from it, in several steps."""
        origin, *descendants = self._generate_rows()
        scope, step = f"team:{self._generate_word()}", max(1, len(descendants) // _LINEAGE_STEPS)
        self._stack.load_rows([origin])
        source = origin["scope"], origin["key"]
        for start in range(0, len(descendants), step):
            changes: dict[str, Any] = {"scope": scope, "subjects": [], "sources": [source]}
            self._client.write_many(row | changes for row in descendants[start : start + step])
            source = scope, descendants[start]["key"]
        return origin["subjects"][0]

    def _create_replicas(self) -> str:
        [origin] = self._corpus.generate_rows(self._corpus.generate_subjects(1), per_subject=1)
        self._stack.load_rows([origin])
        scopes = self._corpus.generate_words(_REPLICA_SCOPES)
        for number in range(self._sizes.item_count - 1):
            to = f"team:{scopes[number % _REPLICA_SCOPES]}"
            self._client.replicate(origin["scope"], origin["key"], to=to, as_key=str(number))
        return origin["subjects"][0]
