import json
import shutil
import subprocess
import sys

import pytest

from chaos import report
from chaos.faults import FAULT_SEQUENCES
from chaos.restores import RESTORED_CALL_TYPES


@pytest.mark.skipif(sys.platform != "linux", reason="it requires Linux namespaces")
@pytest.mark.timeout(900)
def test_every_guarantee_holds_under_one_of_each_fault(tmp_path):
    options = ["--seed=1", "--forgets=1000", "--minutes=6", "--short", "--publish"]
    page_text = report.PAGE_PATH.read_text()
    process = subprocess.run(
        [sys.executable, "-m", "chaos", *options, "--output-directory", tmp_path],
        capture_output=True,
        text=True,
        cwd=report.PAGE_PATH.parents[1],
    )
    assert process.returncode == 0, process.stderr + process.stdout

    summary = json.loads((tmp_path / "report.json").read_text())
    assert summary["faults"].keys() == {
        f"{kind}: {target}" for sequence in FAULT_SEQUENCES for kind, target in sequence.faults
    }
    assert summary["forgets"] >= 1000
    assert summary["rebalances"] == 2
    assert summary["calls"]["write: forgotten"] > 0
    assert summary["calls"]["rowinsert: done"] > 0
    assert summary["held forgets"] > 0
    assert summary["HTTP calls"].keys() >= {"write: done", "forget: done"}
    assert summary["calls between a backup and its restore"].keys() >= {
        f"{call_type.__name__.lower()}: done" for call_type in RESTORED_CALL_TYPES
    }
    assert summary["ids supplied again"] > 0
    assert summary["destroyed keys"] > 0
    assert summary["violations"] == {}
    assert report.PAGE_PATH.read_text() == page_text, "a short run must not be published"


def test_publishing_replaces_the_last_run_and_nothing_else(tmp_path):
    page_path = shutil.copy(report.PAGE_PATH, tmp_path / "page.md")
    report.publish_table("first run", page_path)
    first_text = page_path.read_text()
    report.publish_table("second run", page_path)
    assert page_path.read_text() == first_text.replace("first run", "second run") != first_text
    assert first_text.startswith("# Fault testing")
