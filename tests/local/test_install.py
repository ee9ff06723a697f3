"""Efface as users get it: installed outside the checkout.

The dependencies are reused from this environment, which keeps these tests quick.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("efface", "efface_registry", "efface_stores", "efface_workers")


def run_command(*command, cwd):
    completed = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


@pytest.fixture
def source(tmp_path):
    ignore_patterns = shutil.ignore_patterns(".git", ".venv", ".python", ".*_cache", "__pycache__")
    return shutil.copytree(CHECKOUT, tmp_path / "source", ignore=ignore_patterns)


def install_and_run_demo(requirement, source):
    directory = source.parent
    environment = directory / "environment"
    venv.create(environment, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin" / "python"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run_command(python, "-m", "pip", "install", *offline, requirement, cwd=directory)
    shutil.rmtree(source)

    print_paths_script = f"for name in {PACKAGES}: print(__import__(name).__file__)"
    assert {
        Path(file).parents[1]
        for file in run_command(python, "-c", print_paths_script, cwd=directory).splitlines()
    } == {site}
    output = run_command(environment / "bin" / "efface", "demo", cwd=directory)
    decryption_table = output.partition("Decrypting a dump from before the forget")[2]
    assert re.findall(r"(\w+)\W+(\d+)\W+(\d+)", decryption_table) == [
        ("Ana", "6", "0"),
        ("Others", "6", "6"),
        ("Ravi", "2", "0"),
    ]


def test_the_demo_runs_from_a_wheel(source, tmp_path):
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)
    [wheel] = tmp_path.glob("*.whl")
    install_and_run_demo(wheel, source)


def test_the_demo_runs_from_a_git_url(source):
    anonymous = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run_command("git", "init", cwd=source)
    run_command("git", "add", "--all", cwd=source)
    run_command("git", *anonymous, "commit", "--no-gpg-sign", "--message", "Everything", cwd=source)
    install_and_run_demo(f"git+{source.as_uri()}", source)
