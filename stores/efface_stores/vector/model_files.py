"""The files of an embedding model, in a local directory or on the Hugging Face hub."""

import mmap
import re
from functools import cached_property
from pathlib import Path, PurePosixPath

import msgspec

from efface_stores.protocol import StoreError

# In ONNX's protobuf encoding, a tensor's external_data entry: the key "location", then the value's
# length as a varint. Paths of up to 16,383 bytes need at most two bytes for that.
_LOCATION_ENTRY = re.compile(rb"\x0a\x08location\x12(?:([\x80-\xff])([\x01-\x7f])|([\x01-\x7f]))")


class ModelFiles:
    """Downloads a file only if it is not cached, and takes every file from the same commit."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self._directory = Path(model).expanduser()
        self._pinned_revision = revision
        self.is_local = self._directory.is_dir() or model.startswith(("/", ".", "~"))

    def get_path(self, name: str) -> Path:
        if path := self.find_path(name):
            return path
        raise StoreError(f"the model {self.model!r} has no {name}")

    def find_path(self, name: str) -> Path | None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise StoreError(f"the model {self.model!r} refers to {name!r}, outside its directory")
        path = self._directory / name if self.is_local else self._download(name, self._revision)
        return path if path and path.is_file() else None

    def read_json[T](self, name: str, schema: type[T], default: T | None = None) -> T:
        """Decode a file. It may be missing if there is a `default`."""
        if default is not None and not self.find_path(name):
            return default
        try:
            return msgspec.json.decode(self.get_path(name).read_bytes(), type=schema)
        except msgspec.DecodeError as error:
            raise StoreError(f"{name} of the model {self.model!r}: {error}") from None

    def get_tensor_paths(self, graph_name: str) -> list[Path]:
        """Return the files in which the ONNX graph `graph_name` keeps its external tensors."""
        locations = _read_external_locations(self.get_path(graph_name))
        return [
            self.get_path(str(PurePosixPath(graph_name).parent / location))
            for location in locations
        ]

    @cached_property
    def _revision(self) -> str | None:
        if self._pinned_revision:
            return self._pinned_revision
        config_path = self._download("config.json", None)
        return config_path.parent.name if config_path else None  # snapshots/COMMIT/config.json

    def _download(self, name: str, revision: str | None) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            cached = try_to_load_from_cache(self.model, name, revision=revision)
            if cached is None:
                return Path(hf_hub_download(self.model, name, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise StoreError(
                f"{name} of the model {self.model!r} could not be fetched from the Hugging Face hub"
                f" ({type(error).__name__}); to work offline, set `model` to a folder that holds it"
            ) from None
        # The cache also records which files a model lacks.
        return Path(cached) if isinstance(cached, str) else None


def _read_external_locations(graph_path: Path) -> list[str]:
    """Search the graph's bytes: to parse it would load up to 2 GB of tensors into memory."""
    if not graph_path.stat().st_size:
        return []
    locations = set()
    with graph_path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as graph:
        for entry in _LOCATION_ENTRY.finditer(graph):
            low, high, single = entry.groups()
            length = single[0] if single else low[0] & 0x7F | high[0] << 7
            locations.add(graph[entry.end() : entry.end() + length].decode(errors="replace"))
    return sorted(locations)
