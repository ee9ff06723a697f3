"""The status names the real cause when the workers are silent, and latencies stay plausible."""

import pytest
from harness import Stack, wait_until

from efface.diagnostics import doctor
from efface.http.dashboard import health
from efface_registry.repositories.activity import LatencyHistogram


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    module_stack = Stack(tmp_path_factory.mktemp("outages")).start()
    yield module_stack
    module_stack.stop()


@pytest.mark.parametrize(("process", "outage"), [("scheduler", "scheduler"), ("redis", "broker")])
def test_a_suspended_scheduler_or_broker_is_named_and_no_store_is_blamed(
    mem, stack, process, outage
):
    def read_status_without_heartbeats():
        stack.run_sql(
            """
            UPDATE efface.instances SET seen_at = now() - interval '11 s',
                notified_at = now() - interval '11 s'
            """
        )
        if outage == "broker":  # The running scheduler must claim the notifications again.
            wait_until(lambda: mem.status().outage == outage)
        status = mem.status()
        return status.outage == outage and status

    wait_until(lambda: mem.status().outage is None)
    with stack.pause_processes(process):
        status = wait_until(read_status_without_heartbeats)
        output = stack.run_cli("status").stdout
        checks = list(doctor._check_workers(mem))
    assert {status.get_worker_state(store) for store in status.stores.values()} == {"unknown"}
    [alert] = (alert for alert in health.list_alerts(status, 3600) if alert.level == "bad")
    assert outage in alert.text
    assert [check.name for check in checks if check.result == "problem"] == [outage]
    assert outage in next(line for line in output.splitlines() if line.startswith("Problem"))
    wait_until(lambda: all(store.alive for store in mem.status().stores.values()))


def test_a_suspended_store_is_blamed_alone(mem, stack):
    wait_until(lambda: mem.status().outage is None)
    with stack.pause_processes("inverted_index"):
        stack.run_sql("UPDATE efface.instances SET seen_at = NULL WHERE name = 'inverted_index'")
        status = mem.status()
    alerts = [alert.text for alert in health.list_alerts(status, 3600) if alert.level == "bad"]
    assert alerts == ["inverted_index is not responding"]


@pytest.mark.parametrize(("bound", "max_seconds"), [(300, 64), (float("inf"), 90_000)])
def test_a_percentile_is_at_most_the_slowest_request(bound, max_seconds):
    histogram = LatencyHistogram()
    histogram.add_row((0.01, 10, 10, 0.07, 0.008))
    histogram.add_row((bound, 5, 5, 5 * max_seconds, max_seconds))
    assert 0.005 < histogram.estimate_quantile(0.5) <= 0.008
    assert 60 < histogram.estimate_quantile(0.99) <= max_seconds == histogram.estimate_quantile(1)
