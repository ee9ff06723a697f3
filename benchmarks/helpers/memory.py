"""Memory usage of a stack's processes, excluding Postgres."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from efface.local.state import list_processes


class PeakMemory:
    """Samples the total resident size every second. Shared pages count once per process."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._peak = self._measure_processes()
        self._stop_event = threading.Event()

    @property
    def megabytes(self) -> float:
        self._update_peak()
        return sum(self._peak.values())

    @property
    def breakdown(self) -> str:
        return ", ".join(f"{name} {size:.0f}" for name, size in self._peak.items())

    def _measure_processes(self) -> dict[str, float]:
        sizes = {}
        for name, pid in list_processes(self._home).items():
            if name != "postgres":
                with suppress(psutil.NoSuchProcess):
                    sizes[name] = psutil.Process(pid).memory_info().rss / 1e6
        return sizes

    def _update_peak(self) -> None:
        self._peak = max(
            self._peak, self._measure_processes(), key=lambda sizes: sum(sizes.values())
        )

    def _poll_until_stopped(self) -> None:
        while not self._stop_event.wait(1):
            self._update_peak()

    def __enter__(self) -> Self:
        threading.Thread(target=self._poll_until_stopped, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
