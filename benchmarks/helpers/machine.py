"""The hardware and versions that figures were measured on."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from efface.local.programs import find_postgres, find_redis

_PACKAGES = (
    *("efface", "celery", "faiss-cpu", "whoosh", "onnxruntime"),
    *("langgraph-checkpoint-postgres", "lancedb", "chromadb", "mem0ai"),
)


def describe_machine() -> dict[str, str]:
    memory = psutil.virtual_memory().total / 2**30
    processor = _search_output(["lscpu"], r"Model name: *(\w.*)") or platform.processor()
    cores = f"{os.process_cpu_count()} {platform.machine()} cores"
    properties = {
        "Hardware": ", ".join(filter(None, [cores, processor, f"{memory:.0f} GiB of memory"])),
        "System": platform.system(),
        "Python": platform.python_version(),
        "Postgres": _search_output([find_postgres() / "postgres", "--version"], r"(\d+\.\d+)"),
        "Redis": _search_output([find_redis(), "--version"], r"v=(\S+)"),
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            properties[package] = metadata.version(package)
    return properties


def _search_output(command: list[str | Path], pattern: str) -> str:
    with suppress(FileNotFoundError):
        if match := re.search(pattern, subprocess.check_output(command, text=True)):
            return match[1]
    return ""
