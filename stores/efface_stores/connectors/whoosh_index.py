"""The application's own Whoosh index. Opening one unpickles it, as the application does."""

import os
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from efface_stores.connectors.ownership import copy_file_ownership, require_owner
from efface_stores.connectors.shared_entries import summarise_purge
from efface_stores.connectors.whoosh_documents import Matches, find_documents, iter_live_ids
from efface_stores.protocol import Connector, ExportedEntry, Purged, Residue, Selection, StoreError
from efface_stores.segments.files import sync_path

with warnings.catch_warnings():
    warnings.simplefilter("ignore", SyntaxWarning)
    from whoosh import analysis, fields, index, writing

_PAGE_SIZE = 2000


@dataclass
class WhooshIndex(Connector):
    path: Path
    field: str
    index_name: str = "MAIN"
    scrub: bool = True
    parents: str | bool | None = None
    """The `FIELD:TERM` that marks parent documents, or False if the index has no groups."""

    def __post_init__(self) -> None:
        if self.parents is True or (isinstance(self.parents, str) and ":" not in self.parents):
            raise ValueError('`parents` must be a field and a term, as in "kind:post", or false')

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def check(self) -> None:
        whoosh_index = self._open_index()
        require_owner(self._get_toc_path(whoosh_index))
        with closing(whoosh_index.reader()) as reader:
            self._check_parent_term(reader)

    def _check_parent_term(self, reader: Any) -> None:
        """Raise StoreError if no document has the term in `parents`."""
        if isinstance(self.parents, str) and reader.doc_count():
            field, _, term = self.parents.partition(":")
            if field not in reader.schema or (field, term) not in reader:
                raise StoreError("no document has the term in `parents`: is it misspelt?")

    def find_scrub_obstacles(self) -> list[Residue]:
        return list(_find_spelling_residue(self._open_index())) if self.scrub else []

    def count(self, selection: Selection) -> int:
        with closing(self._open_index().reader()) as reader:
            return len(self._find_documents(reader, selection).removable)

    def purge(self, selection: Selection) -> Purged:
        whoosh_index = self._open_index()
        with self._open_writer(whoosh_index) as writer:
            with closing(writer.reader()) as reader:
                self._check_parent_term(reader)
                matches = self._find_documents(reader, selection)
            removable = matches.removable
            for document_number in removable:
                writer.delete_document(document_number)
            writer.commit(merge=False) if removable else writer.cancel()
        if removable and self.count(selection):
            raise StoreError("documents are there again after their deletion")
        return summarise_purge(matches.ids, matches.errors)

    def export(self, selection: Selection) -> Iterator[ExportedEntry]:
        """An unstored field has only postings, so its name is exported without a value."""
        with closing(self._open_index().reader()) as reader:
            matches = self._find_documents(reader, selection)
            unstored = sorted(set(reader.schema.names()) - set(reader.schema.stored_names()))
            for number in sorted(matches.ids):
                data = {"fields": reader.stored_fields(number), "unstored_fields": unstored}
                yield ExportedEntry(self.index_name, data)
        for error in matches.errors.values():
            raise error

    def iter_ids(self) -> Iterator[tuple[str, ...]]:
        with closing(self._open_index().reader()) as reader:
            if reader.doc_count():
                yield from batched(iter_live_ids(reader, self.field), _PAGE_SIZE, strict=False)

    def remove_bytes(self, *, again: bool) -> Iterator[Residue | None]:
        """A deletion only marks a document: its words stay until its segment is rewritten."""
        if not self.scrub:
            return
        whoosh_index = self._open_index()
        # Rewriting a segment that has a spelling list can drop the other documents' words from it.
        if residue := list(_find_spelling_residue(whoosh_index)):
            yield from residue
            return
        has_deletions = any(segment.has_deletions() for segment in whoosh_index._segments())
        # A commit also deletes the files that a cancelled or killed writer has left.
        if has_deletions or self._has_unused_files(whoosh_index):
            with self._open_writer(whoosh_index) as writer:
                writer.commit(mergetype=_rewrite_segments_with_deletions)
        if self._has_unused_files(whoosh_index):
            yield Residue("Whoosh has yet to remove an old segment file. Its next commit does")

    def _has_unused_files(self, whoosh_index: Any) -> bool:
        segment_ids = tuple(segment.segment_id() for segment in whoosh_index._segments())
        return any(
            not path.name.startswith(segment_ids) for path in self.path.glob(self._segment_glob)
        )

    @property
    def _segment_glob(self) -> str:
        return f"{self.index_name}_{'[0-9a-z]' * 16}.*"

    def _open_index(self) -> Any:
        if not index.exists_in(str(self.path), self.index_name):
            raise StoreError(f"{self.path} holds no Whoosh index named {self.index_name}")
        whoosh_index = index.open_dir(str(self.path), self.index_name)
        field_type = dict(whoosh_index.schema.items()).get(self.field)
        # Any other field splits or folds its values, so its terms do not identify the subject.
        if (
            not isinstance(field_type, fields.ID)
            or type(field_type.analyzer) is not analysis.IDTokenizer
        ):
            raise StoreError(f"the index needs {self.field} to be an ID field, with no analyzer")
        return whoosh_index

    def _find_documents(self, reader: Any, selection: Selection) -> Matches:
        if not reader.doc_count():
            return Matches({}, {})
        return find_documents(reader, self.field, self.parents, selection)

    def _get_toc_path(self, whoosh_index: Any) -> Path:
        return self.path / f"_{self.index_name}_{whoosh_index.latest_generation()}.toc"

    @contextmanager
    def _open_writer(self, whoosh_index: Any) -> Iterator[Any]:
        """Yield a writer that, unlike Whoosh's, syncs before unlocking and unlocks on failure."""
        require_owner(toc_path := self._get_toc_path(whoosh_index))
        template, existing_files = toc_path.stat(), set(self.path.iterdir())
        try:
            writer = whoosh_index.writer(timeout=2, delay=0.02)
        except index.LockError:
            raise StoreError("the application holds the index's write lock") from None
        unlock = writer.writelock.release

        def sync_and_unlock() -> None:
            try:
                self._sync_new_files(set(self.path.iterdir()) - existing_files, template)
            finally:
                unlock()

        writer.writelock.release = sync_and_unlock
        try:
            yield writer
        finally:
            if writer.writelock.fd is not None:
                unlock()

    def _sync_new_files(self, new_files: set[Path], template: os.stat_result) -> None:
        for path in filter(Path.is_file, new_files):
            copy_file_ownership(path, template)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        sync_path(str(self.path))


def _rewrite_segments_with_deletions(writer: Any, segments: list[Any]) -> list[Any]:
    dirty = [segment for segment in segments if segment.has_deletions()]
    writing.OPTIMIZE(writer, dirty)
    return [segment for segment in segments if segment not in dirty]


def _find_spelling_residue(whoosh_index: Any) -> Iterator[Residue]:
    for name, field_type in whoosh_index.schema.items():
        if field_type.separate_spelling():
            text = f"words remain in the spelling list of {name}, which Whoosh cannot clean"
            remedy = "Rebuild the index without spelling=True, or connect it with scrub = false"
            yield Residue(f"{text}. {remedy}", lasting=True)
