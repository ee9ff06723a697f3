"""An index's worker that kills itself in a redaction: python -m chaos.redaction_hook HOME NAME.

When its trigger file exists, it deletes that file, performs part of the next write of a redaction,
and sends itself SIGKILL. The write ends at a sector boundary, which the trigger's seed selects.
"""

import os
import random
import signal
import sys
from pathlib import Path

_SECTOR_BYTES = 512


def get_trigger_path(home, name):
    return Path(home) / "run" / f"{name}.kill-in-redaction"


def consume_trigger(path):
    """Delete the trigger and return its seed, or None if it is absent. Only one caller gets it."""
    try:
        seed = path.read_text()
        path.unlink()
    except FileNotFoundError:
        return None
    return seed


class _KillingDataFiles:
    """The `DataFiles` that `redact_segment` receives."""

    def __init__(self, files, trigger_path):
        self._files, self._trigger_path = files, trigger_path

    def __getattr__(self, name):
        return getattr(self._files, name)

    def write_changes(self, *arguments):
        type(self._files).write_changes(self, *arguments)  # It then calls this `write_bytes`.

    def write_bytes(self, file_id, offset, data):
        if (seed := consume_trigger(self._trigger_path)) is None:
            self._files.write_bytes(file_id, offset, data)
            return
        first_size = _SECTOR_BYTES - offset % _SECTOR_BYTES
        sizes = [*range(first_size, len(data), _SECTOR_BYTES), len(data)]
        self._files.write_bytes(file_id, offset, data[: random.Random(seed).choice(sizes)])
        os.kill(os.getpid(), signal.SIGKILL)


def install_hook(format_class, trigger_path):
    original = format_class.redact_segment

    def redact_segment(self, files, scope, segment):
        if not isinstance(files, _KillingDataFiles):  # A subclass may call its base class.
            files = _KillingDataFiles(files, trigger_path)
        return original(self, files, scope, segment)

    format_class.redact_segment = redact_segment


def run_worker(home, name):
    from efface.cli import main
    from efface_stores.segments.segment import SegmentFormat

    install_hook(SegmentFormat, get_trigger_path(home, name))
    if name == "inverted_index":
        from efface_stores.keyword.term_format import TermFormat

        install_hook(TermFormat, get_trigger_path(home, name))
    main(["worker", name, "--home", home], prog_name="efface")


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
