"""Remove the bytes of deleted rows from a LanceDB table.

Every change is one of LanceDB's own commits, which are atomic and detect conflicting writes.
"""

import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from efface_stores.connectors.lancedb_indexes import build_index_config, rebuild_index
from efface_stores.connectors.ownership import copy_file_ownership, require_owner
from efface_stores.protocol import Residue
from efface_stores.segments.files import sync_path

_COMPACTION_OPTIONS = {
    "materialize_deletions": True,
    "materialize_deletions_threshold": 0.0,
    "defer_index_remap": False,
    "num_threads": 1,
    "batch_size": 1024,
    "io_buffer_size": 2**24,
}
_KEEP_ALL_VERSIONS = timedelta(days=10_000)
MAX_COMMIT_SECONDS = 60
"""An older uncommitted file is not waited for: it is reported as needing an operator."""
_COMMIT_WAIT_SECONDS = 0.5


class TableScrub:
    """One table's scrub. A retry does not repeat a rewrite that has completed."""

    def __init__(self, table_path: Path, max_write_seconds: float) -> None:
        self._path, self._max_write_seconds = table_path, max_write_seconds
        self._clean_version: int | None = None
        self._rewritten_version: tuple[int, object] | None = None
        self._cleaned_at = 0.0
        self._earlier_files: list[Path] = []

    def reset(self) -> None:
        """Record that rows were deleted since the last rewrite."""
        self._clean_version = None

    def run_steps(self, table: Any) -> Iterator[Residue | None]:
        if self._clean_version is None:
            if obstacles := list(find_references(table)):
                yield from obstacles
                return
            # A table with no commit since its last rewrite has no deleted rows.
            if _identify_version(table) != self._rewritten_version and (
                residue := self._rewrite_table(table)
            ):
                yield from residue
                return
            self._record_clean_version()
        if not self._wait_for_commits():
            yield Residue("earlier versions of the table remain until a write in progress commits")
            return
        with preserve_ownership(self._path):
            _remove_old_versions(table, self._cleaned_at)
            self._remove_failed_commits()
            self._remove_abandoned_files(table)
        yield from self._verify_files(table)

    def _rewrite_table(self, table: Any) -> list[Residue]:
        """Commit a version with no trace of the rows deleted so far, or return the obstacles."""
        with preserve_ownership(self._path):
            table.optimize(
                cleanup_older_than=_KEEP_ALL_VERSIONS, compaction_options=_COMPACTION_OPTIONS
            )
        table.checkout_latest()
        if deleted_count := table.stats()["num_deleted_rows"]:
            return [Residue(f"{deleted_count} deleted rows remain after a concurrent write")]
        residue = [
            obstacle
            for index in table.list_indices()
            if (obstacle := self._rebuild_index(table, index))
        ]
        if residue:
            return residue
        # A manifest embeds its transaction, which can hold a predicate or name replaced files.
        with preserve_ownership(self._path):
            version = table.delete("false").version
            self._cleaned_at = time.time()
        self._rewritten_version = _identify_version(table, version)
        return []

    def _record_clean_version(self) -> None:
        assert self._rewritten_version is not None
        self._clean_version = self._rewritten_version[0]
        self._earlier_files = [
            path
            for name in ("data", "_indices", "_transactions", "_deletions")
            for path in (self._path / name).glob("*")
        ]

    def _rebuild_index(self, table: Any, index: Any) -> Residue | None:
        if (config := build_index_config(index)) is None:
            return _make_index_residue(index, "Efface cannot read its settings")
        try:
            with preserve_ownership(self._path):
                rebuild_index(table, index, config)
        except (RuntimeError, ValueError, NotImplementedError) as error:
            if "conflict" in str(error).lower():
                raise
            return _make_index_residue(
                index, f"LanceDB cannot rebuild it from {table.count_rows()} rows"
            )
        return None

    def _wait_for_commits(self) -> bool:
        """Return whether the writes that began before the clean version have committed.

        A commit succeeds if its version has no manifest. If that version were removed first, the
        write would succeed as an old version, and be lost.
        """
        deadline = time.monotonic() + _COMMIT_WAIT_SECONDS
        pending = [path for path in self._earlier_files if _get_age(path) < MAX_COMMIT_SECONDS]
        while pending := self._find_uncommitted(pending):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _find_uncommitted(self, paths: list[Path]) -> list[Path]:
        """Return those of `paths` that exist, and that no manifest refers to."""
        names = {path: _get_manifest_name(path) for path in paths if _has_content(path)}
        for manifest_path in self._path.glob("_versions/*.manifest"):
            if not names:
                break
            with suppress(FileNotFoundError):
                manifest = manifest_path.read_bytes()
                names = {path: name for path, name in names.items() if name not in manifest}
        return list(names)

    def _remove_failed_commits(self) -> None:
        """Remove the transaction file and indexes of each commit that failed or was killed."""
        uncommitted = self._find_uncommitted(
            [path for path in self._earlier_files if _get_age(path) > MAX_COMMIT_SECONDS]
        )
        indexes = [path for path in uncommitted if path.parent.name == "_indices"]
        for transaction_path in (path for path in uncommitted if path.suffix == ".txn"):
            transaction = transaction_path.read_bytes()
            for path in indexes:
                if _get_manifest_name(path) in transaction and path.exists():
                    shutil.rmtree(path)
            transaction_path.unlink()

    def _remove_abandoned_files(self, table: Any) -> None:
        """Remove uncommitted files that are older than `max_write_seconds`."""
        paths = [path for path in self._earlier_files if _get_age(path) > self._max_write_seconds]
        if not (abandoned := self._find_uncommitted(paths)):
            return
        # If the manifests were in an unknown format, live files would look uncommitted.
        table.checkout_latest()
        expected_count = int(table.list_versions()[-1]["metadata"]["total_data_files"])
        data_paths = list(self._path.glob("data/*.lance"))
        if len(data_paths) - len(self._find_uncommitted(data_paths)) < expected_count:
            return
        for path in abandoned:
            if path.parent.name == "_indices":
                shutil.rmtree(path)
            elif path.parent.name == "data" and path.is_file():
                path.unlink()

    def _verify_files(self, table: Any) -> Iterator[Residue]:
        table.checkout_latest()
        versions = [version["version"] for version in table.list_versions()]
        if old_count := sum(version < self._clean_version for version in versions):
            yield from list(find_references(table)) or [
                Residue(f"{old_count} earlier versions of the table remain")
            ]
            return
        # A deletion file holds only row offsets.
        paths = [path for path in self._earlier_files if path.parent.name != "_deletions"]
        if orphans := self._find_uncommitted(paths):
            yield Residue(
                f"{len(orphans)} files belong to an unfinished or failed write, and may hold "
                f"deleted rows. They are removed when they are {self._max_write_seconds:.0f} s "
                "old. Lower `max_write_seconds` if the application's writes are always shorter",
                lasting=True,
            )


def _identify_version(table: Any, version: int | None = None) -> tuple[int, object]:
    """Return the number and commit time of `version`, or the latest: a restore reuses numbers."""
    times = {item["version"]: item["timestamp"] for item in table.list_versions()}
    version = version or max(times)
    return version, times.get(version)


def _remove_old_versions(table: Any, cutoff_time: float) -> None:
    """Remove the versions from before `cutoff_time`. The row budget prevents a compaction."""
    min_age = timedelta(seconds=max(0.001, time.time() - cutoff_time))
    # With `delete_unverified`, it would also delete the files of a write in progress.
    table.optimize(cleanup_older_than=min_age, compaction_options={"max_source_rows": 1})


def _get_manifest_name(path: Path) -> bytes:
    """Return the bytes by which a manifest refers to the file or index at `path`."""
    with suppress(ValueError):
        if path.parent.name == "_indices":
            return uuid.UUID(path.name).bytes
        if path.parent.name == "_deletions":
            return _encode_varint(int(path.stem.rpartition("-")[2]))
    return path.name.encode()


def _encode_varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _get_age(path: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime
    return 0


def _has_content(path: Path) -> bool:
    return path.is_file() or any(child.is_file() for child in path.rglob("*"))


def _make_index_residue(index: Any, cause: str) -> Residue:
    return Residue(
        f"index {index.name} may hold deleted values, and {cause}. Drop the index, and create it "
        "again after the scrub",
        lasting=True,
    )


def find_references(table: Any) -> Iterator[Residue]:
    """Yield a residue for each tag and branch, which keeps the files of its version."""
    for kind, names in (("tag", table.tags.list()), ("branch", table.branches.list())):
        for name in sorted(names):
            yield Residue(
                f"the {kind} {name} keeps a version of the table, with the rows deleted since. "
                f"Delete the {kind}, or connect the table with scrub = false",
                lasting=True,
            )


@contextmanager
def preserve_ownership(table_path: Path) -> Iterator[None]:
    """Give the files written in the block the table's owner and modes, and sync them."""
    require_owner(table_path)
    directory_stat = table_path.stat()
    file_mode = stat.S_IFREG | (directory_stat.st_mode & 0o666)
    file_stat = os.stat_result((file_mode, *directory_stat[1:]))
    existing_paths = set(table_path.rglob("*"))
    # The application reads a new manifest at once, so it must not be private even briefly.
    previous_umask = os.umask(0o777 & ~stat.S_IMODE(directory_stat.st_mode))
    try:
        yield
    finally:
        os.umask(previous_umask)
        for path in table_path.rglob("*"):
            with suppress(FileNotFoundError):  # The application's temporary files are renamed.
                path_stat = path.stat()
                is_new = path not in existing_paths or path.suffix == ".json"  # Replaced in place.
                # A killed worker that ran as root leaves files with the wrong owner.
                if path_stat.st_uid == os.geteuid() and (
                    is_new or path_stat.st_uid != directory_stat.st_uid
                ):
                    copy_file_ownership(path, directory_stat if path.is_dir() else file_stat)
                if is_new or path.is_dir():
                    sync_path(str(path))
        sync_path(str(table_path))
