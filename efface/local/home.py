"""The home directory, and the local stack's state files in it."""

import contextlib
import hashlib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from efface_registry.config.settings import LOCAL_FILE, SETTINGS_FILE, Settings, load_settings
from efface_registry.errors import SetupError
from efface_registry.filesystem import replace_file
from efface_workers.instances.store_config import load_store_configs

_MANAGED_NAMES = {
    *(SETTINGS_FILE, LOCAL_FILE),
    *("journal", "keyring", "keys", "logs", "postgres", "run", "stores"),
}


class StartedStack(msgspec.Struct, frozen=True):
    """The names of the processes that a supervisor started, and the digest of their settings."""

    names: list[str]
    settings_digest: str


def prepare_home(home: Path) -> None:
    """Create `home` and its subdirectories. Raise SetupError if it is not usable."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if home.stat().st_uid != os.geteuid():
            raise SetupError(f"{home} belongs to another user. Run as that user, or chown it.")
        # A directory with other content keeps its mode. Efface's subdirectories are private.
        if {entry.name for entry in home.iterdir()} <= _MANAGED_NAMES:
            home.chmod(0o700)
        for name in ("logs", "run"):
            (home / name).mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{home} cannot be used as a home: {error.strerror}.") from None


def compute_settings_digest(home: Path) -> str:
    """Return a digest of the settings file, its plans and the EFFACE_* environment variables."""
    names = (name for name in Settings.__struct_fields__ if name != "home")
    digest = hashlib.sha256(repr([os.getenv(f"EFFACE_{name.upper()}") for name in names]).encode())
    with contextlib.suppress(FileNotFoundError):
        digest.update((home / SETTINGS_FILE).read_bytes())
    with contextlib.suppress(SetupError, OSError):  # Starting the stack reports these.
        for config in load_store_configs(load_settings(home)).values():
            if plan_path := config.get_plan_path():
                digest.update(plan_path.read_bytes())
    return digest.hexdigest()


def read_started_stack(home: Path) -> StartedStack | None:
    try:
        return msgspec.json.decode(get_started_stack_path(home).read_bytes(), type=StartedStack)
    except FileNotFoundError, msgspec.DecodeError:
        return None


def write_started_stack(home: Path, started: StartedStack) -> None:
    replace_file(get_started_stack_path(home), msgspec.json.encode(started))


def get_started_stack_path(home: Path) -> Path:
    return home / "run" / "started.json"


def read_addresses(home: Path) -> dict[str, str]:
    try:
        return tomllib.loads((home / LOCAL_FILE).read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}


def write_addresses(home: Path, addresses: Mapping[str, str]) -> None:
    """Publish the servers' `addresses`. `home` is recorded so that a copy can be detected."""
    lines = [f"# Written by `efface up`. Put your own settings in {SETTINGS_FILE}."]
    for name, value in {"home": home.as_uri(), **addresses}.items():
        lines.append(f"{name} = {msgspec.json.encode(value).decode()}")
    replace_file(home / LOCAL_FILE, "\n".join([*lines, ""]).encode())
