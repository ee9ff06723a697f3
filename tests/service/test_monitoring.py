import json
import re
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from harness import STORES, wait_until
from http_helpers import ANA, DIET, run_service_process

from efface_registry.repositories.batch_control import set_approval_required

ROOT = Path(__file__).parents[2]
PROMETHEUS, GRAFANA = ROOT / "deploy" / "prometheus", ROOT / "deploy" / "grafana"
RULES = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = (GRAFANA / "dashboards" / "efface.json").read_text()
QUERIES = [
    target["expr"] for panel in json.loads(DASHBOARD)["panels"] for target in panel["targets"]
]


def run_promtool(*arguments, input=None):
    command = ["promtool", *arguments]
    completed = subprocess.run(command, input=input, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


def find_metric_names(text):
    return set(re.findall(r"\befface_[a-z_]+", text))


@pytest.fixture
def second_process(stack, api):
    with run_service_process(stack, api.token) as (other, _):
        yield other


def test_the_rules_pass_their_tests_and_each_has_one_that_fires():
    run_promtool("check", "config", "--syntax-only", PROMETHEUS / "prometheus.yml")
    run_promtool("test", "rules", PROMETHEUS / "alerts.test.yml")
    tests = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def test_grafanas_queries_are_valid(tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(QUERIES)
    ]
    (file := tmp_path / "rules.yml").write_text(
        json.dumps({"groups": [{"name": "g", "rules": rules}]})
    )
    run_promtool("check", "rules", file)


def test_every_metric_that_the_rules_and_grafana_name_exists(api):
    referenced_names = find_metric_names(DASHBOARD) | find_metric_names(
        " ".join(rule["expr"] for rule in RULES)
    )
    assert len(referenced_names) > 15
    # A family has no sample while its value is undefined, as the age of a missing backup is.
    assert referenced_names <= find_metric_names(api.get("/metrics").text)


def test_the_metrics_are_well_formed_and_all_documented(api):
    text = api.get("/metrics").text
    run_promtool("check", "metrics", input=text)
    documented = (ROOT / "docs/how-to/monitoring.md").read_text()
    assert set(re.findall(r"# TYPE (\w+)", text)) <= find_metric_names(documented)
    assert [rule["alert"] for rule in RULES if rule["alert"] not in documented] == []


def test_labels_do_not_grow_with_tenants_or_requests(api, other_tenant_api):
    api.request_json("/v1/erasures", subject="first", wait="scrubbed")
    before = api.get_metrics().keys()
    other_tenant_api.request_json("/v1/batches", ids=["a", "b", "c"], case="C-1")
    assert api.get_metrics().keys() == before


def test_a_stopped_store_is_reported_with_the_requests_that_it_blocks(api, mem, stack):
    overdue_date = (datetime.now(UTC) - timedelta(60)).date().isoformat()
    before = api.get_metrics()
    with stack.pause_processes("inverted_index"):
        receipt = api.request_json(
            "/v1/erasures", subject=ANA, wait="fenced", received=overdue_date
        )
        # Backdate the worker's heartbeat instead of waiting for it to become stale.
        stack.run_sql(
            "UPDATE efface.instances SET seen_at = '2020-01-01' WHERE name = 'inverted_index'"
        )
        during, head = api.get_metrics(), mem.ticket()
    assert during["efface_store_up", "inverted_index"] == 0
    assert during["efface_store_pending_requests", "inverted_index"] >= 1
    assert during["efface_cascade_watermark",] < receipt["position"]
    assert during["efface_ledger_position",] == head
    assert during["efface_oldest_unerased_seconds",] > 0
    assert during["efface_legal_clocks_overdue",] == before["efface_legal_clocks_overdue",] + 1

    mem.receipt(receipt["id"], "erased")
    wait_until(lambda: api.get_metrics()["efface_cascade_watermark",] == head)
    wait_until(lambda: all(api.get_metrics()["efface_store_up", store] for store in STORES))


def test_waiting_requests_and_missed_deadlines_are_counted(api, mem):
    names = ("scheduled_requests", "awaiting_approval_requests", "legal_deadlines_missed")

    def get_counts():
        metrics = api.get_metrics()
        return [metrics[f"efface_{name}",] for name in names]

    scheduled_count, unapproved_count, missed_count = get_counts()
    scheduled = mem.forget_subjects(["a", "b", "c"], grace_period="1d")
    set_approval_required(mem.session.database, True, None)
    try:
        unapproved = mem.forget_subjects(["d", "e"])
    finally:
        set_approval_required(mem.session.database, False, None)
    mem.forget_subject(ANA, received=(datetime.now(UTC) - timedelta(60)).date())
    assert get_counts() == [scheduled_count + 3, unapproved_count + 2, missed_count + 1]
    for batch in (scheduled, unapproved):
        mem.cancel_batch(batch.id)
    assert get_counts() == [scheduled_count, unapproved_count, missed_count + 1]


def test_two_processes_count_each_request_once_and_agree(api, second_process, mem, stack):
    def wait_for_counts(client):
        position = mem.ticket()
        wait_until(
            lambda: (
                stack.run_sql("SELECT min(position) FROM efface.histogram_cursors") == [(position,)]
            )
        )
        metrics = client.get_metrics()
        erased, scrubbed = (
            metrics["efface_request_seconds_count", s] for s in ("erased", "scrubbed")
        )
        return erased, scrubbed, metrics["efface_records_erased_total",]

    api.request_json("/v1/erasures", subject="first", wait="scrubbed")
    before = wait_for_counts(api)
    api.request_json("/v1/memories", **DIET, value=1)
    api.request_json("/v1/erasures", subject=ANA)
    second_process.request_json("/v1/erasures", subject=ANA)
    second_process.request_json("/v1/batches", ids=["a", "b"])
    mem.forget_subject("by the library", wait="scrubbed")
    after = wait_for_counts(second_process)
    assert [new_count - old_count for new_count, old_count in zip(after, before, strict=True)] == [
        4,
        4,
        1,
    ]
    assert wait_for_counts(api) == after
