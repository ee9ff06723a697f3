"""Keep the application as the owner of files that Efface writes in its directories."""

import os
import stat
from pathlib import Path

from efface_stores.protocol import StoreError


def copy_file_ownership(path: Path, template: os.stat_result) -> None:
    """Give `path` the owner and mode in `template`. A worker's umask makes its files private."""
    current = path.stat()
    try:
        if (current.st_uid, current.st_gid) != (template.st_uid, template.st_gid):
            os.chown(path, template.st_uid, template.st_gid)
        if current.st_mode != template.st_mode:
            path.chmod(stat.S_IMODE(template.st_mode))
    except PermissionError:
        raise _make_ownership_error(path) from None


def require_owner(path: Path) -> None:
    if os.geteuid() not in (0, path.stat().st_uid):
        raise _make_ownership_error(path)


def _make_ownership_error(path: Path) -> StoreError:
    return StoreError(f"{path} is owned by another user. Run this store's worker as that user")
