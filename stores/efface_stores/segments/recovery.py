"""Bringing an index's directory to a committed state, after a start, a failure or damage."""

from pathlib import Path

from msgspec.structs import replace

from efface_stores.segments.catalog import CATALOG_NAME, Catalog, CatalogCorrupt
from efface_stores.segments.files import DATA_SUFFIX, DataFiles, sync_path


def recover_directory(directory: Path, catalog: Catalog, files: DataFiles, kind: str) -> None:
    """Load `catalog`, and durably remove every byte that it does not account for.

    If the file is missing or damaged, it is written from `catalog`, which may be empty. `kind` is
    that of a new index.
    """
    try:
        catalog.load_file()
        has_lost_data = False
    except FileNotFoundError, CatalogCorrupt:
        has_lost_data = any(path.stat().st_size or path.is_dir() for path in _list_data(directory))
        has_lost_data |= bool(catalog.state.file_sizes) or (directory / CATALOG_NAME).exists()
    state = catalog.state
    if not state.file_sizes:
        state = replace(state, kind=kind, file_sizes=((files.create_file(), 0),))
    if has_lost_data or any(files.get_size(file_id) < size for file_id, size in state.file_sizes):
        state = replace(state, needs_reconciliation=True)
    # Frames past the committed length may be in the page cache alone, after a failed fsync.
    if state != catalog.state or has_lost_data or not catalog.is_current():
        catalog.write_checkpoint(state)
    # An earlier writer may have been killed between a rename and the directory's fsync.
    sync_path(str(directory))
    for file_id, size in state.file_sizes:
        files.truncate_file(file_id, size)
    files.sync_files()
    remove_unlisted_files(directory, catalog, files)


def remove_unlisted_files(directory: Path, catalog: Catalog, files: DataFiles) -> None:
    listed_paths = {Path(files.get_path(file_id)) for file_id, _ in catalog.state.file_sizes}
    for path in {*directory.glob(f"*{DATA_SUFFIX}"), *directory.glob("*.tmp")} - listed_paths:
        path.unlink()
    sync_path(str(directory))


def _list_data(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.suffix != ".tmp"]
