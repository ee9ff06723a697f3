"""A Chroma collection in a directory, through its SQLite file.

Chroma's client would load the whole vector index, and migrate the application's files to its own
version. A deletion here follows Chroma's protocol: it appends to the write-ahead queue, from which
the vector index catches up when it is next loaded.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from efface_stores.connectors.exclusive_files import is_any_file_open, wait_until_closed
from efface_stores.connectors.ownership import require_owner
from efface_stores.protocol import CollectionMissing, StoreError

DATABASE_NAME = "chroma.sqlite3"
DELETE_OPERATION = 3

_INDEX_HEADERS = "*/header.bin"
_PAGE_SIZE = 5000
_BUSY_TIMEOUT_SECONDS = 5
_MAX_MIGRATIONS = {"sysdb": 10, "metadb": 6, "embeddings_queue": 2}
"""The latest schema versions whose tables this module knows."""
_VALUE = "coalesce(string_value, int_value, float_value)"
_ENTRY_TABLES = {
    "embedding_metadata": "id",
    "embedding_metadata_array": "id",
    "embedding_fulltext_search": "rowid",
    "embeddings": "id",
}


class DirectoryInUse(StoreError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"an application or server has {path} open, and Chroma does not support a second "
            "writer. This continues when it closes the directory"
        )


class Address(NamedTuple):
    tenant: str
    database: str
    collection: str

    def make_missing_error(self) -> StoreError:
        return CollectionMissing(
            f"there is no collection named {self.collection} in {self.tenant}/{self.database}"
        )


class ChromaDirectory:
    def __init__(self, path: Path, connection: sqlite3.Connection, address: Address) -> None:
        self.path, self.connection = path, connection
        self._check_schema_version()
        segments = connection.execute(
            """SELECT s.scope, s.id, c.id FROM collections c
            JOIN databases d ON d.id = c.database_id JOIN segments s ON s.collection = c.id
            WHERE d.tenant_id = ? AND d.name = ? AND c.name = ?""",
            address,
        ).fetchall()
        if not segments:
            raise address.make_missing_error()
        segment_ids = {scope: segment_id for scope, segment_id, _ in segments}
        self.collection_id: str = segments[0][2]
        self.metadata_segment: str = segment_ids["METADATA"]
        self.vector_segment: str = segment_ids["VECTOR"]
        self.topic = f"persistent://default/default/{self.collection_id}"
        self._has_arrays = bool(
            self.query_scalar("SELECT 1 FROM sqlite_master WHERE name = 'embedding_metadata_array'")
        )

    def _check_schema_version(self) -> None:
        versions = self.connection.execute("SELECT dir, max(version) FROM migrations GROUP BY dir")
        for name, version in versions.fetchall():
            if version > _MAX_MIGRATIONS.get(name, 0):
                raise StoreError(
                    f"{self.path} has version {version} of Chroma's {name} schema, which this "
                    "release of Efface does not support. Upgrade Efface, or use only `url`"
                )

    def query_scalar(self, query: str, *arguments: object) -> Any:
        rows = self.connection.execute(query, arguments).fetchall()
        return rows[0][0] if rows else None

    def get_applied_sequence(self, segment_id: str) -> int:
        """Return the sequence number of the last queue record that `segment_id` has persisted."""
        value = self.query_scalar("SELECT seq_id FROM max_seq_id WHERE segment_id = ?", segment_id)
        return int.from_bytes(value) if isinstance(value, bytes) else value or 0

    def iter_values(self, field: str | None) -> Iterator[Sequence[tuple[str, object]]]:
        # The queue is read first: a record that is applied meanwhile is then seen in the tables.
        yield [
            (entry_id, value)
            for entry_id, metadata in self._read_unapplied_records().items()
            if (value := metadata.get(field) if field else entry_id) is not None
        ]
        if field is None:
            yield from self._iter_pages("embedding_id", "")
            return
        yield from self._iter_pages(
            _VALUE, "CROSS JOIN embedding_metadata m ON m.id = e.id AND key = :field", field
        )
        if self._has_arrays and self.query_scalar("SELECT 1 FROM embedding_metadata_array LIMIT 1"):
            elements = f"""(SELECT json_group_array({_VALUE}) FROM embedding_metadata_array a
                WHERE a.id = e.id AND key = :field)"""
            for page in self._iter_pages(elements, "", field):
                yield [(entry_id, json.loads(text)) for entry_id, text in page if text != "[]"]

    def _iter_pages(
        self, column: str, join: str, field: str | None = None
    ) -> Iterator[list[tuple[str, Any]]]:
        """Each page is one query, so that no read lock blocks the application between pages."""
        query = f"""SELECT e.id, embedding_id, {column} FROM embeddings e {join}
            WHERE e.id > :after AND +segment_id = :segment ORDER BY e.id LIMIT {_PAGE_SIZE}"""
        arguments = {"after": 0, "segment": self.metadata_segment, "field": field}
        while rows := self.connection.execute(query, arguments).fetchall():
            yield [row[1:] for row in rows]
            arguments["after"] = rows[-1][0]

    def _read_unapplied_records(self) -> dict[str, dict[str, Any]]:
        """Return the metadata, by entry id, of writes that Chroma has queued but not applied."""
        records = self.connection.execute(
            """SELECT id, operation, metadata FROM embeddings_queue
            WHERE topic = ? AND seq_id > ? ORDER BY seq_id""",
            (self.topic, self.get_applied_sequence(self.metadata_segment)),
        )
        entries: dict[str, dict[str, Any]] = {}
        for entry_id, operation, metadata in records:
            if operation == DELETE_OPERATION:
                entries.pop(entry_id, None)
            else:
                entries.setdefault(entry_id, {}).update(json.loads(metadata or "{}") or {})
        return entries

    def is_field_known(self, field: str) -> bool:
        cursor = self.connection.execute(
            "SELECT * FROM collections WHERE id = ?", (self.collection_id,)
        )
        row = dict(sqlite3.Row(cursor, cursor.fetchall()[0]))
        return field in json.loads(row.get("schema_str") or "{}").get("keys", {}) or (
            not self.query_scalar(
                "SELECT 1 FROM embeddings WHERE segment_id = ? LIMIT 1", self.metadata_segment
            )
        )

    def read_entries(self, entry_ids: Sequence[str]) -> Iterator[dict[str, object]]:
        unapplied = self._read_unapplied_records()
        for entry_id in entry_ids:
            metadata: dict[str, Any] = dict(self._read_metadata("embedding_metadata", entry_id))
            if self._has_arrays:
                for key, value in self._read_metadata("embedding_metadata_array", entry_id):
                    metadata.setdefault(key, []).append(value)
            metadata |= unapplied.get(entry_id, {})
            yield {
                "id": entry_id,
                "document": metadata.pop("chroma:document", None),
                "uri": metadata.pop("chroma:uri", None),
                "metadata": metadata,
            }

    def _read_metadata(self, table: str, entry_id: str) -> list[tuple[str, object]]:
        rows = self.connection.execute(
            f"""SELECT key, {_VALUE}, bool_value FROM embeddings JOIN {table} m USING (id)
            WHERE segment_id = ? AND embedding_id = ? ORDER BY m.rowid""",
            (self.metadata_segment, entry_id),
        )
        return [(key, value if flag is None else bool(flag)) for key, value, flag in rows]

    def delete_entries(self, entry_ids: Sequence[str]) -> None:
        last_sequence = self.query_scalar(
            """SELECT max((SELECT coalesce(max(seq_id), 0) FROM embeddings_queue), ?, ?)""",
            *map(self.get_applied_sequence, (self.metadata_segment, self.vector_segment)),
        )
        self.connection.executemany(
            f"""INSERT INTO embeddings_queue (seq_id, operation, topic, id, metadata)
            VALUES (?, {DELETE_OPERATION}, ?, ?, '{{}}')""",
            (
                (sequence, self.topic, entry_id)
                for sequence, entry_id in enumerate(entry_ids, last_sequence + 1)
            ),
        )
        self.apply_queued_deletions()
        self.connection.commit()
        remaining_count = self.query_scalar(
            """SELECT count(*) FROM embeddings
            WHERE segment_id = ? AND embedding_id IN (SELECT value FROM json_each(?))""",
            *(self.metadata_segment, json.dumps(entry_ids)),
        )
        if remaining_count:
            raise StoreError(f"{remaining_count} entries are still there after their deletion")

    def apply_queued_deletions(self) -> None:
        """Delete the rows of each entry with a deletion that the metadata segment has not applied.

        The segment's sequence number stays, so Chroma replays these records, and later ones.
        """
        self.connection.execute(
            f"""CREATE TEMP TABLE deleted_rows AS SELECT DISTINCT e.id FROM embeddings_queue q
            CROSS JOIN embeddings e ON e.segment_id = ? AND e.embedding_id = q.id
            WHERE q.topic = ? AND q.operation = {DELETE_OPERATION} AND q.seq_id > ?""",
            (self.metadata_segment, self.topic, self.get_applied_sequence(self.metadata_segment)),
        )
        for table, column in _ENTRY_TABLES.items():
            if self._has_arrays or table != "embedding_metadata_array":
                self.connection.execute(f"DELETE FROM {table} WHERE {column} IN deleted_rows")
        self.connection.execute("DROP TABLE deleted_rows")

    def delete_orphan_rows(self) -> None:
        """Delete the metadata and documents of entries that no longer exist."""
        for table, column in _ENTRY_TABLES.items():
            if table != "embeddings" and (self._has_arrays or table != "embedding_metadata_array"):
                self.connection.execute(
                    f"DELETE FROM {table} WHERE {column} NOT IN (SELECT id FROM embeddings)"
                )

    def require_closed_indexes(self) -> None:
        """Raise DirectoryInUse if Chroma has loaded a vector index, which keeps its files open."""
        if is_any_file_open(list(self.path.glob(_INDEX_HEADERS))):
            raise DirectoryInUse(self.path)


@contextmanager
def open_directory(
    path: Path, address: Address, *, writable: bool = False
) -> Iterator[ChromaDirectory]:
    """Open the collection at `address`. If `writable`, begin an exclusive transaction.

    A Chroma client reads the SQLite file before it loads an index, so it waits for the commit.
    Raises DirectoryInUse if `writable` and the directory is already open.
    """
    database_path = path.resolve() / DATABASE_NAME
    if not database_path.is_file():
        raise StoreError(f"{path} is not a Chroma directory: it has no {DATABASE_NAME}")
    if writable:
        require_owner(database_path)
        if not wait_until_closed([database_path, *path.glob(_INDEX_HEADERS)]):
            raise DirectoryInUse(path)
    # Only a writable connection can roll back the journal of a killed writer.
    needs_recovery = database_path.with_name(f"{DATABASE_NAME}-journal").exists()
    mode = "rw" if writable or (needs_recovery and not is_any_file_open([database_path])) else "ro"
    uri = f"{database_path.as_uri()}?mode={mode}"
    try:
        with closing(
            sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True, isolation_level=None)
        ) as connection:
            if writable:
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute("BEGIN EXCLUSIVE")
            directory = ChromaDirectory(path, connection, address)
            if writable:
                directory.require_closed_indexes()
            yield directory
    except sqlite3.Error as error:
        cause = getattr(error, "sqlite_errorname", type(error).__name__)
        raise StoreError(f"SQLite failed on {database_path}: {cause}") from None
