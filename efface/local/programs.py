"""Find the Postgres and Redis executables that are installed on the system."""

import os
import re
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from efface_registry.errors import SetupError

MIN_POSTGRES_VERSION = 15
MIN_REDIS_VERSION = (6, 2)

# Where Debian, Red Hat, Homebrew and Postgres.app install servers outside the PATH.
_INSTALL_DIRECTORY_GLOBS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
    "opt/homebrew/bin",
    "home/linuxbrew/.linuxbrew/bin",
    "usr/local/bin",
    "usr/bin",
)


def find_postgres(major: int | None = None) -> Path:
    """Return the directory of `postgres` and `initdb`, of version `major` if that is given."""
    rejections = []
    for program in _find_executables("postgres"):
        version = _read_version(program)
        if not version or not program.with_name("initdb").exists():
            rejections.append(f"{program} is not a working installation.")
        elif version[0] != major if major else version[0] < MIN_POSTGRES_VERSION:
            rejections.append(f"{program} is version {version[0]}.")
        elif os.geteuid() == 0 and not _is_world_executable(program):
            rejections.append(f"{program} is executable only by root, and won't run as root.")
        else:
            return program.parent
    if major:
        problem = f"This home's data needs PostgreSQL {major}, which was not found."
        install_hint = _format_install_hint(
            f"postgresql-{major}", f"postgresql@{major}", f"postgresql={major}"
        )
    else:
        problem = f"PostgreSQL {MIN_POSTGRES_VERSION} or later was not found."
        install_hint = _format_install_hint("postgresql", "postgresql@18", "postgresql")
    raise SetupError(" ".join([problem, *rejections, install_hint]))


def find_redis() -> Path:
    for name in ("redis-server", "valkey-server"):
        for program in _find_executables(name, follow_links=False):  # Its mode depends on argv[0].
            if _read_version(program) >= MIN_REDIS_VERSION:
                return program
    install_hint = _format_install_hint("redis-server", "redis", "redis-server")
    raise SetupError(f"Neither Redis 6.2 or later nor Valkey was found. {install_hint}")


def _find_executables(name: str, *, follow_links: bool = True) -> Iterator[Path]:
    seen = set()
    for directory in _list_search_directories():
        program = directory.absolute() / name
        if os.access(program, os.X_OK) and (real_path := program.resolve()) not in seen:
            seen.add(real_path)
            yield real_path if follow_links else program


def _list_search_directories() -> Iterator[Path]:
    yield from map(Path, filter(None, os.get_exec_path()))
    for prefix in filter(None, (os.environ.get("CONDA_PREFIX"), sys.prefix, sys.base_prefix)):
        yield Path(prefix, "bin")
    for pattern in _INSTALL_DIRECTORY_GLOBS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _read_version(program: Path) -> tuple[int, ...]:
    try:
        output = subprocess.run([program, "--version"], capture_output=True, timeout=30).stdout
    except OSError, subprocess.TimeoutExpired:
        return ()
    return tuple(int(number) for number in re.findall(rb"\d+", output)[:2])


def _is_world_executable(program: Path) -> bool:
    return all(path.stat().st_mode & stat.S_IXOTH for path in (program, *program.parents))


def _format_install_hint(debian: str, homebrew: str, conda: str) -> str:
    apt = f"{'sudo ' if os.geteuid() else ''}apt-get install {debian}"
    command = f"brew install {homebrew}" if sys.platform == "darwin" else apt
    return f"Install it with `{command}` or `conda install -c conda-forge {conda}`."
