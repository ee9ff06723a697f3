"""Run Postgres under another uid when Efface runs as root, which Postgres refuses.

The server gets a uid that no account has, so that no other user can access it. That uid cannot
traverse the home or /root, so it inherits open descriptors of its directories and addresses them as
/proc/self/fd/N. No permission is widened and no privilege is inherited.
"""

import contextlib
import itertools
import os
import pwd
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from efface_registry.errors import SetupError

_MIN_UNUSED_ID = 60_654  # Above ordinary users, below systemd's dynamic ones.


@contextlib.contextmanager
def transfer_ownership(
    *directories: Path, named_account: bool = False
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Make Postgres the owner of `directories`. Yield its paths to them, and options for `Popen`.

    `named_account` selects a uid with a passwd entry, which `initdb` requires.
    """
    for directory in directories:
        directory.chmod(0o700)
    # PGDATA, PGPORT and the other PG* variables configure a different server.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    options: dict[str, Any] = {"cwd": "/", "env": environment | {"LC_ALL": "C"}}
    if os.geteuid() != 0:
        yield [str(directory) for directory in directories], options
        return
    if not sys.platform.startswith("linux"):
        raise SetupError("Postgres won't run as root. Run Efface as an ordinary user.")
    uid, gid = _get_account_ids() if named_account else _find_unused_ids()
    with contextlib.ExitStack() as cleanup:
        descriptors = []
        for directory in directories:
            try:
                _chown_tree(directory, uid, gid)
            except OSError as error:
                raise SetupError(
                    f"Postgres won't run as root, and {directory} cannot be given to user {uid}: "
                    f"{error.strerror}. Run Efface as an ordinary user."
                ) from None
            descriptors.append(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
            cleanup.callback(os.close, descriptors[-1])
        yield (
            [f"/proc/self/fd/{descriptor}" for descriptor in descriptors],
            options | {"user": uid, "group": gid, "extra_groups": [], "pass_fds": descriptors},
        )


def _get_account_ids() -> tuple[int, int]:
    for name in ("postgres", "nobody"):
        with contextlib.suppress(KeyError):
            account = pwd.getpwnam(name)
            return account.pw_uid, account.pw_gid
    raise SetupError("Postgres won't run as root, and there is no `postgres` or `nobody` account.")


def _find_unused_ids() -> tuple[int, int]:
    used_ids = {
        account_id for account in pwd.getpwall() for account_id in (account.pw_uid, account.pw_gid)
    }
    unused_id = next(
        account_id for account_id in itertools.count(_MIN_UNUSED_ID) if account_id not in used_ids
    )
    return unused_id, unused_id


def _chown_tree(root: Path, uid: int, gid: int) -> None:
    os.chown(root, uid, gid)
    for _, directories, file_names, parent_fd in os.fwalk(root):
        for name in directories + file_names:
            with contextlib.suppress(FileNotFoundError):  # Orphaned backends may delete files.
                if os.lstat(name, dir_fd=parent_fd).st_uid != uid:
                    os.chown(name, uid, gid, dir_fd=parent_fd, follow_symlinks=False)
