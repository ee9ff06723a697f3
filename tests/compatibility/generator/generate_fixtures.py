"""Rewrites ../fixtures by running the code in a checkout of the released commit."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

GENERATOR_DIRECTORY = Path(__file__).resolve().parent
IMPORT_ROOTS = (".", "registry", "stores", "workers", "tests")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the released commit")
    checkout = parser.parse_args().checkout.resolve()
    import_paths = [*(checkout / root for root in IMPORT_ROOTS), GENERATOR_DIRECTORY.parent]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("EFFACE_")
    } | {"PYTHONPATH": os.pathsep.join(map(str, import_paths))}
    script = GENERATOR_DIRECTORY / "record_release.py"
    with tempfile.TemporaryDirectory() as working_directory:
        subprocess.run(
            [sys.executable, script, checkout], cwd=working_directory, env=environment, check=True
        )


if __name__ == "__main__":
    main()
