"""The checker can fail: it reports each mutation from the history of the ordinary workload."""

import uuid
from contextlib import closing

import pytest
from harness import wait_until

from chaos import mutations
from chaos.checker import check_history
from chaos.client_pool import ClientPool
from chaos.history import Forget, Link, Release, Watermarks

_MAX_ATTEMPTS = 15

pytestmark = pytest.mark.timeout(900)


def wait_for_events(history, event_type, count, first_index=None):
    """Wait by count, not by time, so that the workload is as large on a slow machine."""
    first_index = len(history) if first_index is None else first_index
    wait_until(
        lambda: sum(type(event) is event_type for event in history[first_index:]) >= count, 120
    )


def run_workload(stack, seed):
    """Run the clients, partly with one store paused, and return the violations."""
    tenant = f"tenant-{uuid.uuid4().hex[:8]}"
    with closing(ClientPool(lambda: stack.connect(tenant))) as pool:
        history = pool.state.history
        pool.start_clients(4, seed, interval=0.002)
        pool.start_observer()
        pool.operator.schedule_batch()  # Its first batch is cancelled.
        wait_for_events(history, Forget, 30)
        wait_for_events(history, Release, 2, first_index=0)
        wait_for_events(history, Link, 1, first_index=0)
        with stack.pause_processes("inverted_index"):
            wait_for_events(history, Forget, 10)
            wait_for_events(history, Watermarks, 7)  # And so one inspection of each scope.
        pool.stop_threads()
        pool.record_final_state(timeout=120)
    return check_history(history)


def test_the_checker_reports_nothing_without_a_mutation(isolated_stack):
    assert run_workload(isolated_stack, seed=0) == []


@pytest.mark.parametrize(
    ("mutation", "expected_kinds"),
    [
        (mutations.skip_fence_check, {"write accepted after its forget", "found after its forget"}),
        (mutations.sweep_by_key, {"write lost"}),
        (mutations.skip_cascade_for_absent_keys, {"key left after a scrub"}),
        (
            mutations.complete_at_first_ack,
            {"watermark passed an unacked request", "in a store after it was erased"},
        ),
        (mutations.ignore_holds, {"held record destroyed"}),
        (mutations.release_all_holds, {"hold lost", "held record destroyed"}),
        (mutations.ignore_aliases, {"write accepted after its forget", "found after its forget"}),
        (mutations.ignore_cancellations, {"erased without a forget", "write lost"}),
        (mutations.skip_index_scrubs, {"bytes left after a scrub"}),
        (mutations.skip_key_destruction, {"key left after a scrub"}),
        # Last, because every later audit of the stack reports the unreadable records.
        (mutations.destroy_live_key, {"live key destroyed", "write lost"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_checker_reports_a_mutation(isolated_stack, mutation, expected_kinds):
    reported_kinds = set()
    with mutation(isolated_stack):
        for seed in range(_MAX_ATTEMPTS):
            reported_kinds |= {violation.kind for violation in run_workload(isolated_stack, seed)}
            if expected_kinds <= reported_kinds:
                return
    pytest.fail(f"Expected {expected_kinds} in {_MAX_ATTEMPTS} attempts, got {reported_kinds}")
