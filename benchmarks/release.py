"""Beside the last release.

Both versions run at once, on the same records, and take turns. It needs a git checkout.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.helpers import Bench, Figure, check_result

_RELEASE_COMMIT = "6a351f3"
_REPOSITORY = Path(__file__).parents[1]
_MAX_RATIO = 1.1
"""No slower, within the variation between runs."""
_OPERATIONS = {
    "load_rows": "`write_many` of 1,000 records",
    "write_rows": "A write",
    "read_rows": "A read",
    "search_rows": "A hybrid search",
    "erase_subjects": "One person to `erased`",
    "scrub_subjects": "One person to `scrubbed`",
}


def run(bench: Bench) -> Iterator[Figure]:
    archive_path, release_source = bench.directory / "release.tar", bench.directory / "release"
    subprocess.run(
        ["git", "archive", "-o", archive_path, _RELEASE_COMMIT], cwd=_REPOSITORY, check=True
    )
    shutil.unpack_archive(archive_path, release_source, filter="data")
    durations = defaultdict[tuple[str, str], list[float]](list)
    with ExitStack() as resources:
        versions = [
            (name, resources.enter_context(_start_version(bench, name, source)))
            for name, source in (("Release", release_source), ("Current", _REPOSITORY))
        ]
        for _ in range(bench.select_size(2, 16)):
            versions.reverse()
            for operation in _OPERATIONS:
                for name, process in versions:
                    durations[operation, name] += _request_durations(process, operation)
    for operation, label in _OPERATIONS.items():
        release_ms, current_ms = (
            1000 * median(durations[operation, name]) for name in ("Release", "Current")
        )
        yield Figure(f"{label}, median", release_ms, "ms", column="Release")
        yield Figure(f"{label}, median", current_ms, "ms", column="Current")
        yield Figure(
            label,
            current_ms / release_ms,
            "times as long",
            at_most=_MAX_RATIO,
            baseline="the last release",
            is_headline=operation in ("read_rows", "erase_subjects"),
        )


@contextmanager
def _start_version(bench: Bench, name: str, source: Path) -> Iterator[subprocess.Popen[str]]:
    """Run a stack and a `timed_calls` process from the source tree `source`."""
    home = bench.directory / f"home-{name}"
    packages = [source, *(source / package for package in ("registry", "stores", "workers"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))}

    def run_command(command: str) -> None:
        arguments = [sys.executable, "-P", "-m", "efface", command, "--home", home]
        subprocess.run(arguments, env=environment, cwd=source, check=True, capture_output=True)

    run_command("up")
    try:
        with subprocess.Popen(
            [
                sys.executable,
                _REPOSITORY / "benchmarks/helpers/timed_calls.py",
                home,
                str(bench.seed),
            ],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            assert process.stdout
            module_path = Path(json.loads(process.stdout.readline()))
            check_result(module_path.is_relative_to(source), f"Efface to be imported from {source}")
            yield process
    finally:
        run_command("down")


def _request_durations(process: subprocess.Popen[str], operation: str) -> list[float]:
    assert process.stdout
    print(operation, file=process.stdin, flush=True)
    check_result(reply := process.stdout.readline(), f"{operation} to finish")
    return list(json.loads(reply))
