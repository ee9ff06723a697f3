"""The tutorial's commands run in order, as one shell session."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import httpx2
import pytest
from harness import QUICK_EMBEDDER, Stack, wait_until

import efface
from efface.diagnostics.doctor import run_checks
from efface.local.state import get_local_url

ROOT = Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def extract_blocks(language):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)
    return [text for block_language, text in blocks if block_language == language]


def run_shell(script, user_home, working_directory):
    variables = {"HOME": str(user_home), "EFFACE_EMBEDDER": QUICK_EMBEDDER.split('"')[1]}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=working_directory,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def directory():
    """The tutorial's directory, in a user home whose path is short enough for a socket."""
    user_home = Path(tempfile.mkdtemp(prefix="efface-tutorial-"))
    user_home.chmod(0o755)
    directory = user_home / "efface-tutorial"
    yield directory
    Stack(directory / "home").stop()
    subprocess.run(["redis-cli", "-s", directory / "cache.sock", "shutdown"], capture_output=True)
    shutil.rmtree(user_home)


def test_the_tutorial_erases_a_customer_and_her_cart(directory, monkeypatch):
    _installation, *commands, cleanup = extract_blocks("sh")
    output = run_shell("\n".join(commands), directory.parent, ROOT)
    customer_section, settings = extract_blocks("toml")
    assert customer_section in (directory / "draft.toml").read_text()
    assert settings == (directory / "home/efface.toml").read_text()
    assert extract_blocks("")[0] in (directory / "receipt.txt").read_text(), output
    assert "(1, 'erased', None)\n(2, 'Pat Lindqvist', '555-0102')" in output
    assert re.findall(r"^cart:.*", output, re.MULTILINE) == ["cart:2"]
    assert "address: 1 would stay, shared with someone else" in output
    assert b"Okonkwo" not in (directory / "shop.db").read_bytes()
    claims = efface.verify(*((directory / name).read_text() for name in ("mary.jws", "efface.pem")))
    assert (claims["status"], claims["case"]) == ("scrubbed", "DSR-7")
    assert "TAX-LAW" in str(claims["stores"])

    monkeypatch.setenv("EFFACE_HOME", str(directory / "home"))
    monkeypatch.setenv("SHOP_DATABASE_URL", f"sqlite:///{directory}/shop.db")
    monkeypatch.setenv("SHOP_REDIS_URL", f"unix://{directory}/cache.sock")
    (directory / "part2.py").write_text("\n".join(extract_blocks("python")))
    run_shell("python part2.py", directory.parent, directory)
    assert_drift_is_reported(directory)
    run_shell(cleanup, directory.parent, directory)


def assert_drift_is_reported(directory):
    """`doctor` and the HTTP API have the findings of `plan check`, but not for another tenant."""
    with closing(sqlite3.connect(directory / "shop.db")) as connection:
        connection.execute("CREATE TABLE wishlist (customer_id integer)")
    [check] = efface.check_plans()
    assert {finding.kind for finding in check.findings} == {"drift", "index"}
    doctor_checks = [item for item in run_checks(None) if item.name == "shop"]
    for finding in check.findings:
        result = "problem" if finding.severity == "error" else "warning"
        assert any(
            item.result == result and finding.message in item.detail for item in doctor_checks
        )

    url = wait_until(lambda: get_local_url(directory / "home"))

    def request_check(tenant):
        with efface.connect(tenant=tenant, new_tenant=True) as client:
            headers = {"Authorization": f"Bearer {client.create_token('admin').token}"}
        return httpx2.post(
            f"{url}/v1/stores/check-plans", json={}, headers=headers, trust_env=False, timeout=60
        )

    document = request_check("default").json()
    assert (document["ok"], document["stores"][0]["findings"][0]["table"]) == (False, "wishlist")
    assert request_check("other").status_code == 422
