"""Settings, from `efface.toml` in the home and from `EFFACE_*` variables."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
import platformdirs

from efface_registry.errors import SetupError
from efface_registry.id_types import ID_TYPE_PATTERN

type Seconds = Annotated[float, msgspec.Meta(gt=0)]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_DIMENSION = 384

_TABLE_SETTINGS = ("ttl", "jobs_transport_options", "stores")

SETTINGS_FILE = "efface.toml"
LOCAL_FILE = "local.toml"
"""Written by `efface up`: the addresses of its servers. The user's settings override it."""


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    home: Path
    database_url: str | None = None
    broker_url: str | None = None
    replica_url: str | None = None
    keys: Path = Path("keys")

    model: str = DEFAULT_MODEL
    embedder: str | None = None
    dimension: Annotated[int, msgspec.Meta(ge=1, le=8192)] | None = None
    language: str = "english"

    ttl: dict[str, Seconds] = {}
    tombstone_seconds: Seconds = 30 * 86_400
    scrub_deadline_seconds: Seconds = 3600
    routine_scrub_seconds: Seconds = 600
    audit_seconds: Seconds = 86_400

    require_approval: bool | None = None
    """`efface up` and `efface migrate` store it in the database. None keeps the stored value."""

    search_listen: str | None = None
    search_url: str | None = None

    service_port: Annotated[int, msgspec.Meta(ge=1, le=65_535)] | None = None
    service_url: str | None = None

    jobs_broker_url: str | None = None
    jobs_transport_options: dict[str, Any] = {}
    jobs_control_exchange: str = "celery"
    callback_url: str | None = None
    callback_secret: str | None = None

    subject_id_type: Annotated[str, msgspec.Meta(pattern=ID_TYPE_PATTERN)] | None = None
    stores: dict[str, dict[str, Any]] = {}

    def __repr__(self) -> str:
        return f"Settings(home={str(self.home)!r})"  # The URLs may hold passwords.

    @property
    def keys_directory(self) -> Path:
        return self.home / self.keys

    @property
    def journal_directory(self) -> Path:
        return self.home / "journal"

    @property
    def run_directory(self) -> Path:
        return self.home / "run"

    def get_keyring_directory(self, instance: str = "keyring") -> Path:
        return self.home / instance

    def get_store_directory(self, instance: str) -> Path:
        return self.home / "stores" / instance


def find_home(home: str | os.PathLike[str] | None = None) -> Path:
    """Return `home`, or else EFFACE_HOME, or else the user's data directory."""
    path = home or os.environ.get("EFFACE_HOME") or platformdirs.user_data_dir("efface")
    return Path(path).expanduser().resolve()


def load_settings(home: str | os.PathLike[str] | None = None) -> Settings:
    """Merge LOCAL_FILE, SETTINGS_FILE and the environment. Raises SetupError if invalid."""
    directory = find_home(home)
    variables = {
        name: _parse_variable(name, value)
        for name in Settings.__struct_fields__
        if (value := os.environ.get(f"EFFACE_{name.upper()}"))
    }
    local = _read_toml(directory / LOCAL_FILE)
    if (
        local.get("home") != directory.as_uri()
    ):  # A copy of a home must not use the original's URLs.
        local = {}
    merged = local | _read_toml(directory / SETTINGS_FILE) | variables
    try:
        return msgspec.convert(
            merged | {"home": directory},
            Settings,
            strict=False,
            dec_hook=lambda field_type, text: field_type(text),
        )
    except msgspec.ValidationError as error:
        raise SetupError(f"A setting is wrong: {error}") from None


def uses_local_database(settings: Settings) -> bool:
    """Return whether `database_url` is the server that `efface up` runs in the home."""
    local_url = _read_toml(settings.home / LOCAL_FILE).get("database_url")
    return settings.database_url in (None, local_url)


def _parse_variable(name: str, value: str) -> object:
    """Parse the environment variable of the setting `name`. A table is a JSON object."""
    if name not in _TABLE_SETTINGS:
        return value
    try:
        return msgspec.json.decode(value)
    except msgspec.DecodeError:
        raise SetupError(f"EFFACE_{name.upper()} must be a JSON object") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
