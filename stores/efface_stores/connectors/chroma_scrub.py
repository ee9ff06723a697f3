"""Remove the bytes of deleted entries from a Chroma directory.

Every step leaves a directory that Chroma can open. The index is replaced before the queue is
cleaned, because replaying a deletion on an index that lacks the entry has no effect.
"""

import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from efface_stores.connectors import chroma_hnsw
from efface_stores.connectors.chroma_directory import (
    DATABASE_NAME,
    DELETE_OPERATION,
    Address,
    ChromaDirectory,
    DirectoryInUse,
    open_directory,
)
from efface_stores.connectors.exclusive_files import exchange_directories
from efface_stores.protocol import Residue, StoreError
from efface_stores.segments.files import sync_path

_PLACEHOLDER_PREFIX = "efface-placeholder-"


def scrub_directory(path: Path, address: Address, *, is_served: bool) -> Iterator[Residue]:
    """Scrub the collection at `address`. `is_served` says that a server normally has it open."""
    try:
        with open_directory(path, address, writable=True) as directory:
            _replace_index(directory)
            _clear_uninitialised_bytes(directory)
            _clean_tables(directory)
            _vacuum_database(directory)
            _verify_database(directory)
    except DirectoryInUse as error:
        yield Residue(f"deleted documents and vectors remain: {error}", lasting=is_served)
    except chroma_hnsw.UnsupportedIndex as error:
        yield Residue(f"deleted documents and vectors remain: {error}", lasting=True)


def _replace_index(directory: ChromaDirectory) -> None:
    index_path = directory.path / directory.vector_segment
    temp_path = directory.path / f".efface-{directory.vector_segment}"
    if temp_path.exists():
        shutil.rmtree(temp_path)
    if not chroma_hnsw.has_elements(index_path):
        return
    records = directory.connection.execute(
        "SELECT id FROM embeddings_queue WHERE topic = ? AND operation = ? AND seq_id > ?",
        (
            directory.topic,
            DELETE_OPERATION,
            directory.get_applied_sequence(directory.vector_segment),
        ),
    )
    try:
        chroma_hnsw.copy_index(index_path, temp_path, {entry_id for (entry_id,) in records})
        directory.require_closed_indexes()
        exchange_directories(temp_path, index_path)
        sync_path(str(directory.path))
    finally:
        if temp_path.exists():
            shutil.rmtree(temp_path)
    sync_path(str(directory.path))


def _clear_uninitialised_bytes(directory: ChromaDirectory) -> None:
    """Chroma writes uninitialised memory, which can hold any collection's data, to each index."""
    segments = directory.connection.execute(
        "SELECT id, collection FROM segments WHERE scope = 'VECTOR'"
    )
    for segment_id, collection_id in segments.fetchall():
        settings = [
            directory.connection.execute(query, (key,)).fetchall()
            for query, key in (
                ("SELECT * FROM collections WHERE id = ?", collection_id),
                ("SELECT * FROM collection_metadata WHERE collection_id = ?", collection_id),
                ("SELECT * FROM segment_metadata WHERE segment_id = ?", segment_id),
            )
        ]
        # Chroma's releases keep the space in any of these tables.
        may_be_cosine = "cosine" in repr(settings).lower()
        chroma_hnsw.clear_unused_bytes(directory.path / segment_id, keep_norms=may_be_cosine)


def _clean_tables(directory: ChromaDirectory) -> None:
    connection, topic = directory.connection, directory.topic
    directory.apply_queued_deletions()
    directory.delete_orphan_rows()
    last_sequence = directory.query_scalar("SELECT max(seq_id) FROM embeddings_queue")
    connection.execute(
        """CREATE TEMP TABLE last_records (id TEXT PRIMARY KEY, deleted_at INT, written_at INT)"""
    )
    connection.execute(
        """INSERT INTO last_records SELECT id, max(iif(operation = ?, seq_id, 0)), max(seq_id)
        FROM embeddings_queue WHERE topic = ? GROUP BY id""",
        (DELETE_OPERATION, topic),
    )
    connection.execute(
        """DELETE FROM embeddings_queue AS q WHERE topic = ?
        AND seq_id <= (SELECT deleted_at FROM last_records r WHERE r.id = q.id)""",
        (topic,),
    )
    # A superseded record can name an entry's previous subject. Only its vector is still replayed.
    connection.execute(
        """UPDATE embeddings_queue AS q SET metadata = '{}' WHERE topic = ? AND seq_id <= ?
        AND seq_id < (SELECT written_at FROM last_records r WHERE r.id = q.id)""",
        (topic, directory.get_applied_sequence(directory.metadata_segment)),
    )
    # SQLite would reuse the highest sequence number, and Chroma would ignore those writes.
    if last_sequence is not None:
        connection.execute(
            """INSERT OR IGNORE INTO embeddings_queue (seq_id, operation, topic, id, metadata)
            VALUES (?, ?, ?, ?, '{}')""",
            (last_sequence, DELETE_OPERATION, topic, f"{_PLACEHOLDER_PREFIX}{uuid.uuid4()}"),
        )
    # FTS5 keeps a deleted document's trigrams until all of its segments are merged.
    connection.execute(
        "INSERT INTO embedding_fulltext_search (embedding_fulltext_search) VALUES ('optimize')"
    )
    _verify_tables(directory)
    connection.commit()


def _verify_tables(directory: ChromaDirectory) -> None:
    if deletion_count := directory.query_scalar(
        "SELECT count(*) FROM embeddings_queue WHERE topic = ? AND operation = ? AND id NOT GLOB ?",
        *(directory.topic, DELETE_OPERATION, f"{_PLACEHOLDER_PREFIX}*"),
    ):
        raise StoreError(f"embeddings_queue still names {deletion_count} deleted entries")
    segment_count = directory.query_scalar(
        "SELECT count(DISTINCT segid) FROM embedding_fulltext_search_idx"
    )
    if segment_count > 1:
        raise StoreError(f"the full-text index still has {segment_count} segments, not 1")


def _vacuum_database(directory: ChromaDirectory) -> None:
    """SQLite's own locks and journal make this safe if Chroma has started since the commit."""
    directory.connection.execute("VACUUM")
    if directory.query_scalar("PRAGMA wal_checkpoint(TRUNCATE)"):
        raise DirectoryInUse(directory.path)


def _verify_database(directory: ChromaDirectory) -> None:
    directory.connection.execute("BEGIN IMMEDIATE")  # No other writer has a journal meanwhile.
    journals = (directory.path / f"{DATABASE_NAME}-{suffix}" for suffix in ("journal", "wal"))
    if directory.query_scalar("PRAGMA freelist_count") or any(
        journal.exists() and journal.stat().st_size for journal in journals
    ):
        raise DirectoryInUse(directory.path)
