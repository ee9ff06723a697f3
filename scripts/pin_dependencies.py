"""Rewrites the constraints file with what a fresh install would choose today."""

import json
import subprocess
import sys
from pathlib import Path

PIP_DRY_RUN = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]


def write_constraints(path: str, *pip_arguments: str) -> None:
    report = json.loads(subprocess.check_output([*PIP_DRY_RUN, "--report", "-", *pip_arguments]))
    packages = [item["metadata"] for item in report["install"] if not item["is_direct"]]
    pins = sorted(
        f"{package['name'].lower().replace('_', '-')}=={package['version']}\n"
        for package in packages
    )
    Path(path).write_text("".join(["# Written by `make constraints`.\n", *pins]))


write_constraints("constraints.txt", "--editable", ".", "--group", "dev")
