"""Conformance suites for stores and connectors. Subclass one in a pytest file, as `Test…`."""

import struct
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from efface_registry.identifiers import get_subject_spellings
from efface_stores.protocol import Connector, Entry, Residue, Selection, Store
from efface_workers.instances.store_config import to_canonical_subject

__all__ = ["DIMENSION", "ConnectorSuite", "StoreSuite"]

DIMENSION = 8
"""The dimension of the vectors that StoreSuite adds."""

_MAX_INT64 = 2**63 - 1
_MAX_SCRUB_STEPS = 100_000


def _assert_equal(actual: object, expected: object, description: str) -> None:
    if actual != expected:
        raise AssertionError(f"{description}: found {actual!r}, expected {expected!r}")


def _run_scrub(steps: Iterable[Residue | None]) -> list[Residue]:
    """Exhaust the scrub's `steps`, and return the residue that is neither blocking nor external."""
    residue = []
    for step_index, step in enumerate(steps):
        if step and (step_index > _MAX_SCRUB_STEPS or (step.blocking and step.lasting)):
            raise AssertionError(f"the scrub cannot finish: {step.text}")
        if step and not step.blocking and not step.external:
            residue.append(step)
    return residue


def _assert_export_size(
    connector: Connector, selection: Selection, expected_count: int, stage: str
) -> None:
    if (entries := connector.export(selection)) is not None:
        _assert_equal(len(list(entries)), expected_count, f"the entries exported {stage}")


def _assert_listed_ids(connector: Connector, expected_ids: Sequence[str], stage: str) -> None:
    if (pages := connector.iter_ids()) is not None:
        listed_ids = {id for page in pages for id in page}
        _assert_equal(sorted(listed_ids), sorted(set(expected_ids)), f"the ids listed {stage}")


def _read_all_files(directory: Path) -> bytes:
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def _make_entry(scope: int, generation: int) -> Entry:
    word = f"canary{generation}end"
    vector = struct.pack(
        f"<{DIMENSION}f", *(generation % 9973 + index / 7 for index in range(DIMENSION))
    )
    return Entry(generation, scope, f'"shared {word}"', f"shared {word}", vector)


class StoreSuite(ABC):
    """Tests of the `Store` protocol. A subclass implements `open`."""

    many = 2501
    """More entries than the store handles in one page."""

    @abstractmethod
    def open(self, folder: Path) -> Store:
        """Open and return the store in `folder`, which is a new, empty directory in each test."""

    def stored_bytes(self, folder: Path) -> bytes:
        """Return all stored bytes, decompressed. The default reads the files in `folder`."""
        return _read_all_files(folder)

    def _open_with_entries(
        self, directory: Path, scopes: dict[int, Iterable[int]]
    ) -> closing[Store]:
        store = self.open(directory)
        store.add(
            [
                _make_entry(scope, generation)
                for scope, generations in scopes.items()
                for generation in generations
            ]
        )
        return closing(store)

    def _assert_contents(self, store: Store, expected: dict[int, list[int]]) -> None:
        actual = {scope: sorted(store.generations(scope)) for scope in store.scopes()}
        _assert_equal(
            {scope: ids for scope, ids in actual.items() if ids}, expected, "what the store lists"
        )

    def _find_stored_generations(self, directory: Path, generations: Iterable[int]) -> list[int]:
        stored = self.stored_bytes(directory)
        return [
            generation
            for generation in generations
            if f"canary{generation}end".encode() in stored
            or (_make_entry(0, generation).vector or b"") in stored
        ]

    def test_a_new_store_is_empty(self, tmp_path: Path) -> None:
        with closing(self.open(tmp_path)) as store:
            self._assert_contents(store, {})
            _assert_equal(list(store.generations(1)), [], "the generations of an unknown scope")
            _assert_equal(store.purge({1: [5]}), set(), "a purge of nothing")

    def test_it_lists_what_was_added_by_scope(self, tmp_path: Path) -> None:
        with self._open_with_entries(tmp_path, {1: [1, 2], _MAX_INT64: [_MAX_INT64]}) as store:
            self._assert_contents(store, {1: [1, 2], _MAX_INT64: [_MAX_INT64]})

    def test_adding_twice_leaves_one_copy(self, tmp_path: Path) -> None:
        with self._open_with_entries(tmp_path, {1: [1, 2]}) as store:
            store.add([_make_entry(1, 2), _make_entry(1, 3)])
            self._assert_contents(store, {1: [1, 2, 3]})

    def test_a_purge_takes_exactly_its_targets_and_names_them(self, tmp_path: Path) -> None:
        with self._open_with_entries(tmp_path, {1: [1, 11, 12], 2: [21, 22]}) as store:
            _assert_equal(store.purge({}), set(), "a purge of no scope")
            _assert_equal(store.purge({1: []}), set(), "a purge of no generation")
            _assert_equal(store.purge({1: [1, 99], 2: [22]}), {1, 22}, "what the purge found")
            _assert_equal(store.purge({1: [1]}), set(), "what a repeated purge found")
            self._assert_contents(store, {1: [11, 12], 2: [21]})

    def test_a_purge_does_not_stop_at_a_page(self, tmp_path: Path) -> None:
        with self._open_with_entries(tmp_path, {1: range(1, self.many + 2)}) as store:
            purged = store.purge({1: range(2, self.many + 2)})
            _assert_equal(len(purged), self.many, "how many the purge found")
            self._assert_contents(store, {1: [1]})

    def test_a_drop_takes_one_scope(self, tmp_path: Path) -> None:
        with self._open_with_entries(tmp_path, {1: [1], 33: [2]}) as store:
            store.drop(1)
            store.drop(404)
            self._assert_contents(store, {33: [2]})

    def test_changes_outlast_the_process(self, tmp_path: Path) -> None:
        with self._open_with_entries(tmp_path, {1: [1, 2]}) as store:
            store.purge({1: [1]})
        with closing(self.open(tmp_path)) as store:
            self._assert_contents(store, {1: [2]})

    def test_a_scrub_leaves_no_bytes_even_after_a_restart(self, tmp_path: Path) -> None:
        all_generations = [7001, 7002, 7003]
        with self._open_with_entries(tmp_path, {1: [7001, 7002], 2: [7003]}) as store:
            _assert_equal(
                self._find_stored_generations(tmp_path, all_generations),
                all_generations,
                "what stored_bytes shows",
            )
            store.purge({1: [7001]})
            store.drop(2)
        with closing(self.open(tmp_path)) as store:
            _assert_equal(_run_scrub(store.scrub([1, 2])), [], "the residue")
            _assert_equal(
                self._find_stored_generations(tmp_path, all_generations),
                [7002],
                "whose bytes are there",
            )
            self._assert_contents(store, {1: [7002]})


class ConnectorSuite(ABC):
    """Tests of the `Connector` contract. A subclass implements `open` and `held`."""

    many = 2501
    """More entries than the store handles in one page."""
    text_ids = True
    """False for a store whose ids are integers."""

    @abstractmethod
    def open(self, folder: Path, ids: Sequence[str]) -> Connector:
        """Create a store in `folder` with one entry for each of `ids`, and return its connector."""

    @abstractmethod
    def held(self, folder: Path) -> Iterable[str]:
        """Return the id of every remaining entry, read without the connector."""

    def stored_bytes(self, folder: Path) -> bytes:
        """Return all stored bytes, decompressed. Called only if `scrubs` is True."""
        return _read_all_files(folder)

    def trace(self, id: str) -> bytes:
        """Return bytes that are in the store's files while it has an entry for `id`."""
        return id.encode()

    def _assert_purge(
        self,
        directory: Path,
        ids: Sequence[str],
        purged_ids: list[str],
        kept_ids: list[str],
        *,
        exact: bool,
    ) -> None:
        selection = Selection(frozenset(ids), None, {"request": ids})
        if not exact:
            selection = replace(
                selection, normalise=to_canonical_subject, get_spellings=get_subject_spellings
            )
        with closing(self.open(directory, purged_ids + kept_ids)) as connector:
            connector.check()
            if (count := connector.count(selection)) is not None:
                _assert_equal(count, len(purged_ids), "the count")
            _assert_export_size(connector, selection, len(purged_ids), "before the purge")
            _assert_listed_ids(connector, purged_ids + kept_ids, "before the purge")
            _assert_equal(
                sorted(self.held(directory)),
                sorted(purged_ids + kept_ids),
                "what a check, count, export and listing leave",
            )
            expected: dict[str | None, int] = {}
            for id in map(selection.match, purged_ids):
                expected[id] = expected.get(id, 0) + 1
            _assert_equal(dict(connector.purge(selection)), expected, "what the purge reports")
            _assert_equal(sorted(self.held(directory)), sorted(kept_ids), "what the purge leaves")
            _assert_export_size(connector, selection, 0, "after the purge")
            _assert_listed_ids(connector, kept_ids, "after the purge")
            connector.close()
            _assert_equal(dict(connector.purge(selection)), {}, "what a repeated purge reports")

    def test_subjects_are_purged_and_their_neighbours_kept(self, tmp_path: Path) -> None:
        self._assert_purge(
            tmp_path, ["7", "12", "404"], ["7", "12"], ["1", "70", "17"], exact=False
        )

    def test_references_are_purged_and_their_neighbours_kept(self, tmp_path: Path) -> None:
        self._assert_purge(tmp_path, ["7", "12", "404"], ["7", "12"], ["1", "70", "17"], exact=True)

    def test_an_empty_selection_is_not_everything(self, tmp_path: Path) -> None:
        self._assert_purge(tmp_path, [], [], ["1", "2"], exact=False)

    def test_another_spelling_of_a_number_is_another_id(self, tmp_path: Path) -> None:
        ids = ["007", "+7", "7.0", "\u0667", "seven", "9" * 30, "-0"]
        self._assert_purge(tmp_path, ids, [], ["7", "0"], exact=False)

    def test_an_id_is_never_a_pattern_or_a_query(self, tmp_path: Path) -> None:
        ids = ["*", "1*", "?", "[12]", "%", "_", "1' OR '1'='1", '1","2', "\\", "{1}", "NULL"]
        self._assert_purge(
            tmp_path, ids, ids if self.text_ids else [], ["1", "2", "12"], exact=False
        )

    def test_a_purge_does_not_stop_at_a_page(self, tmp_path: Path) -> None:
        ids = [str(number) for number in range(2, self.many + 2)]
        self._assert_purge(tmp_path, ids, ids, ["1"], exact=False)

    def test_subjects_match_by_effaces_rules(self, tmp_path: Path) -> None:
        uuid = "0a1b2c3d-0000-4000-8000-00000000000f"
        ids = ["ana@example.com", "zoë@example.com", "bob", "josé", uuid]
        equivalent_ids = ["Ana@Example.COM", " ana@example.com\u00a0", "ZOË@example.com", "bob\t"]
        equivalent_ids += [unicodedata.normalize("NFD", "josé"), uuid.upper()]
        other_ids = ["Bob", "JOSÉ", "jose", "ana@example.co", "zoe@example.com"]
        purged_ids, kept_ids = (equivalent_ids, other_ids) if self.text_ids else ([], ["1"])
        self._assert_purge(tmp_path, ids, purged_ids, kept_ids, exact=False)

    def test_subjects_match_in_wrapped_and_alternative_spellings(self, tmp_path: Path) -> None:
        uuid = "0a1b2c3d-0000-4000-8000-00000000000f"
        hyphenless_uuid = "0a1b2c3d00004000800000000000001f"
        ids = ["ana@example.com", "bo@bücher.example", "cy@xn--caf-dma.example", "dee"]
        ids += [uuid, hyphenless_uuid]
        equivalent_ids = ["Ana <Ana@example.com>", "<ana@example.com>", "MAILTO:ana%40example.com"]
        equivalent_ids += ["user:ana@example.com", "ana\u200e@example.com", "\u202adee\u202c"]
        equivalent_ids += [
            "bo@XN--BCHER-KVA.example",
            "cy@café.example",
            uuid.replace("-", "").upper(),
        ]
        equivalent_ids += [f"user:{uuid}", "0a1b2c3d-0000-4000-8000-00000000001f"]
        other_ids = ["Ana <eve@example.com>", "mailto:hana@example.com", "bo@bucher.example"]
        other_ids += ["user:dee", "0a1b2c3d00004000800000000000002f"]
        purged_ids, kept_ids = (equivalent_ids, other_ids) if self.text_ids else ([], ["1"])
        self._assert_purge(tmp_path, ids, purged_ids, kept_ids, exact=False)

    def test_a_check_passes_after_the_last_entry_is_purged(self, tmp_path: Path) -> None:
        with closing(self.open(tmp_path, ["7"])) as connector:
            connector.purge(Selection(frozenset(["7"]), None, {"request": ["7"]}))
            _assert_equal(list(self.held(tmp_path)), [], "what the purge leaves")
            connector.check()

    def test_references_match_only_as_they_were_tracked(self, tmp_path: Path) -> None:
        purged_ids, kept_ids = (
            (["Ana@example.com"], ["ana@example.com"]) if self.text_ids else ([], ["1"])
        )
        self._assert_purge(tmp_path, ["Ana@example.com"], purged_ids, kept_ids, exact=True)

    def test_an_export_has_only_the_selected_entries(self, tmp_path: Path) -> None:
        ids = ["731904562817", "582017493366"]
        with closing(self.open(tmp_path, ids)) as connector:
            for id, other_id in (ids, reversed(ids)):
                entries = connector.export(Selection(frozenset([id]), None, {"request": [id]}))
                if entries is None:
                    return
                exported = [repr((entry.table, dict(entry.data))) for entry in entries]
                _assert_equal(
                    [other_id in text for text in exported],
                    [False],
                    "whether each exported entry holds another person's id",
                )

    def test_one_that_says_it_scrubs_leaves_no_bytes(self, tmp_path: Path) -> None:
        purged_id, kept_id = "731904562817", "582017493366"
        with closing(self.open(tmp_path, [purged_id, kept_id])) as connector:
            if not connector.scrubs:
                _assert_equal(
                    list(connector.remove_bytes(again=False)), [], "a scrub, with scrubs False"
                )
                return

            def find_stored_ids() -> list[str]:
                stored = self.stored_bytes(tmp_path)
                return [id for id in (purged_id, kept_id) if self.trace(id) in stored]

            _assert_equal(find_stored_ids(), [purged_id, kept_id], "what stored_bytes shows")
            connector.purge(Selection(frozenset([purged_id]), None, {"request": [purged_id]}))
            _assert_equal(_run_scrub(connector.remove_bytes(again=False)), [], "the residue")
            _assert_equal(find_stored_ids(), [kept_id], "whose bytes are there")
