"""The directory of a home's unix sockets."""

import hashlib
import os
import re
import stat
from pathlib import Path

from efface_registry.errors import SetupError

# macOS limits a socket path to 103 bytes, and these characters need no quoting in any URL.
_VALID_SOCKET_DIRECTORY = re.compile(r"[A-Za-z0-9/._-]{1,72}")


def get_socket_directory(home: Path) -> Path:
    """Return the socket directory of `home`, creating it with mode 0700 if necessary."""
    directory = get_socket_path(home)
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    metadata = directory.lstat()
    if not stat.S_ISDIR(metadata.st_mode) or metadata.st_uid != os.geteuid():
        raise SetupError(
            f"{directory} is needed for sockets, but is not a directory that you own. Remove it."
        )
    directory.chmod(0o700)
    return directory


def get_socket_path(home: Path) -> Path:
    """Return the socket directory's path: under `home`, unless that is invalid for a socket."""
    default_path = home.resolve() / "run" / "sockets"
    if _VALID_SOCKET_DIRECTORY.fullmatch(str(default_path)):
        return default_path
    # Not TMPDIR, which differs between the shells and services of one user.
    parent = "/run" if os.access("/run", os.W_OK) else "/tmp"
    return Path(
        parent, f"efface-{os.geteuid()}-{hashlib.sha256(bytes(default_path)).hexdigest()[:20]}"
    )
