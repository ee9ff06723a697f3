"""The actor that the ledger records for a process that has no token."""

import os
import pwd
import re


def get_os_actor() -> str:
    """Return the operating-system user's name as a code. No environment variable changes it."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container may run as an id that has no account.
        name = ""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        return name
    return f"uid:{os.getuid()}"
