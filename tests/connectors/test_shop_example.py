import json
import subprocess
import sys
from pathlib import Path

from harness import QUICK_EMBEDDER, wait_until

SHOP = Path(__file__).parents[2] / "examples" / "shop"


def run_shop_script(action):
    return subprocess.check_output([sys.executable, SHOP / "shop.py", action], text=True)


def build_expected_contents(*ids):
    keys = [key for id in ids for key in (f"shop:profile:{id}", f"shop:cart:{id}:web")]
    return {"users": [*ids], "cache": sorted([*keys, "shop:product:1"]), "tastes": [*ids]}


def test_one_forget_purges_all_three_stores_and_waits_for_one_that_is_down(
    app, new_stack, tmp_path, monkeypatch
):
    monkeypatch.setenv("SHOP_DATABASE_URL", app.postgres.url)
    monkeypatch.setenv("SHOP_REDIS_URL", app.redis_url)
    monkeypatch.setenv("SHOP_TASTES", str(tmp_path / "tastes.faiss"))
    run_shop_script("fill")
    stack = new_stack(QUICK_EMBEDDER + (SHOP / "efface.toml").read_text()).start()

    counts = stack.run_cli_json("forget", "--subject", 1, "--dry-run")["connected"]
    entries = {store: count["entries"] for store, count in counts.items()}
    assert entries == {"users": 1, "cache": 2, "tastes": 1}
    receipt = stack.run_cli_json("forget", "--subject", 1)
    assert (receipt["status"], receipt["cascaded"]) == ("scrubbed", ["cache", "tastes", "users"])
    assert json.loads(run_shop_script("show")) == build_expected_contents(2, 12, 21)

    with stack.connect() as mem:
        app.postgres.stop()
        try:
            second = mem.forget_subject("2", wait="fenced")
            wait_until(lambda: mem.receipt(second.id).pending == ["users"])
            wait_until(
                lambda: any(store_result.error for store_result in mem.receipt(second.id).stores)
            )
            process = stack.run_cli("receipt", second.id, "--wait", "erased", "--timeout", 0.1)
            assert process.returncode == 3
            assert "users has failed: Postgres cannot be reached" in process.stderr
            assert mem.status().watermark >= receipt["position"]  # The acks follow it.
        finally:
            app.postgres.start()
        assert mem.receipt(second.id, "erased").cascaded == ["cache", "tastes", "users"]
    assert json.loads(run_shop_script("show")) == build_expected_contents(12, 21)
