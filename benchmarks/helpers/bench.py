"""A suite's context: its scale, its corpus and temporary stacks."""

import json
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import efface
from benchmarks.helpers.corpus import Corpus
from benchmarks.helpers.timing import check_result, time_call
from efface.local import stack

EFFACE_EXECUTABLE = Path(sys.executable).with_name("efface")


@dataclass
class Stack:
    """A running local stack, with a client for its default tenant."""

    home: Path
    client: efface.Client

    def load_rows(self, rows: Iterable[Mapping[str, Any]]) -> float:
        """Write `rows`, and return the seconds until all of them were searchable."""
        write_seconds, result = time_call(lambda: self.client.write_many(rows))
        check_result(result.written and not result.refused, "every row to be written")
        return write_seconds + time_call(lambda: self.client.sync(timeout=3600))[0]

    def wait_until_scrubbed(self, *, force: bool = False) -> None:
        """Wait until every request so far is scrubbed. `force` starts the scrub immediately."""
        if force:
            self.client.forget("bench:settle", uuid.uuid4().hex, wait="scrubbed", timeout=600)
        deadline = time.monotonic() + 600
        while (status := self.client.status()).scrub_watermark < status.position:
            check_result(
                time.monotonic() < deadline, "the scrub watermark to catch up within 600 s"
            )
            time.sleep(0.1)

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.client.session.database.fetch_rows(query)

    def run_command(self, *arguments: object) -> Any:
        """Run a command that must succeed, and return what it prints with `--json`."""
        command = [EFFACE_EXECUTABLE, *map(str, arguments), "--home", self.home, "--json"]
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        check_result(
            process.returncode == 0, f"`efface {arguments[0]}` to succeed: {process.stderr}"
        )
        return json.loads(process.stdout)


@dataclass
class Bench:
    scale: str
    seed: int
    directory: Path
    """Temporary, for the suite's own files."""
    data_path: Path | None = None
    """The JSON Lines file that `--data` names."""

    def select_size[T](self, small: T, full: T) -> T:
        return full if self.scale == "full" else small

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.seed)

    @contextmanager
    def start_stack(self, settings: str = "") -> Iterator[Stack]:
        """Run a new stack, as `efface up` does, with `settings` as its efface.toml."""
        with tempfile.TemporaryDirectory(prefix="home-", dir=self.directory) as directory:
            home = Path(directory)
            (home / "efface.toml").write_text(settings)
            stack.start_stack(home)
            try:
                with efface.connect(home, "default") as client:
                    yield Stack(home, client)
            finally:
                stack.stop_stack(home)
