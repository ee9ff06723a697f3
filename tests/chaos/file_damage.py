"""Damage to one file, at an offset that `generator` selects."""

import os

_CORRUPTED_BYTES = 64


def truncate_file(path, generator):
    os.truncate(path, generator.randrange(max(1, path.stat().st_size)))


def corrupt_file(path, generator):
    """As after a media error, the modification time is unchanged."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(generator.randrange(max(1, status.st_size - _CORRUPTED_BYTES)))
        file.write(generator.randbytes(_CORRUPTED_BYTES))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
