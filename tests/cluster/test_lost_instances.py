"""Instances that are lost with their data, and the receipts that result."""

import shutil
import signal

import pytest
from cluster_helpers import Host, get_instance, get_slot_owner
from harness import QUICK_EMBEDDER, make_canary, wait_until

import efface

STORE = "inverted_index"
SHORT_RETENTION_SETTINGS = f"{QUICK_EMBEDDER}tombstone_seconds = 0.1\nroutine_scrub_seconds = 0.2\n"


def get_outcomes(receipt, name):
    return sorted(
        store_result.outcome for store_result in receipt.stores if store_result.instance == name
    )


def is_stalled(mem, id):
    with pytest.raises(efface.CascadeIncomplete, match="its disk may still hold") as raised:
        mem.receipt(id, wait="scrubbed")
    return (raised.value.receipt.status, raised.value.receipt.stalled) == ("erased", True)


def test_a_dead_instance_shows_in_every_receipt_that_it_affects(new_stack, tmp_path):
    stack = new_stack(SHORT_RETENTION_SETTINGS).start()
    backup, host = tmp_path / "backup", Host(tmp_path / "other", stack)
    with stack.connect() as mem, pytest.raises(efface.InvalidInput, match="No other instance"):
        mem.drain_instance(STORE, reason="OPS-1")
    stack.stop()
    shutil.copytree(stack.home / "postgres", backup)
    stack.start()

    with stack.connect() as mem:
        name = mem.add_instance(STORE)
        try:
            host.start(name)
            mem.rebalance()
            assert mem.await_moves(120)
            subjects = [f"person-{number}" for number in range(60)]
            remote_subjects = [
                subject
                for subject in subjects
                if get_slot_owner(stack, mem, STORE, f"user:{subject}") == name
            ]
            acked, unacked, later, expired, kept_subject, new_subject = remote_subjects[:6]
            local_subject = next(subject for subject in subjects if subject not in remote_subjects)
            for subject in (acked, unacked, later, expired, kept_subject, local_subject):
                mem.write(f"user:{subject}", "note", f"lentils {make_canary()}")
            mem.sync()
            with pytest.raises(efface.InvalidInput, match="is not dead"):
                mem.retire_dead_instance(name, reason="OPS-2")

            with stack.connect_postgres() as lock_connection, lock_connection.transaction():
                lock_connection.execute("SELECT efface._lock_scrub_epochs()")  # No scrub can begin.
                requests = {acked: mem.forget_subject(acked).id}
                host.signal(name, signal.SIGKILL)
        finally:
            host.kill()
        requests[unacked] = mem.forget_subject(unacked, wait="fenced").id
        local_request_id = mem.forget_subject(local_subject, wait="fenced").id
        wait_until(
            lambda: (
                not stack.run_sql(
                    "SELECT 1 FROM pg_stat_activity WHERE application_name = %s", f"efface {name}"
                )
            )
        )

        stack.run_cli_json("stores", "retire", name, "--dead", "--reason", "OPS-2")

        assert (get_instance(mem, name).state, get_instance(mem, STORE).slots) == ("lost", 256)
        assert mem.search(f"user:{kept_subject}", "lentils", mode="keyword")
        # The registry has collected this record, but the lost instance's disk still has it.
        generation = mem.read(f"user:{expired}", "note").generation
        mem.delete(f"user:{expired}", "note")
        wait_until(
            lambda: not stack.run_sql("SELECT 1 FROM efface.generations WHERE id = %s", generation)
        )
        requests |= {subject: mem.forget_subject(subject).id for subject in (later, expired)}
        assert all(is_stalled(mem, id) for id in requests.values())
        assert get_outcomes(mem.receipt(requests[acked]), name) == ["purged", "retired"]
        claims = efface.verify(mem.certificate(requests[later]), mem.public_key())
        assert claims["status"] == "erased"
        assert name in claims["residue"][0]
        assert (name, "retired") in {
            (store_result["instance"], store_result["outcome"]) for store_result in claims["stores"]
        }
        status = mem.status()
        assert status.watermark == status.position
        assert status.scrub_watermark == mem.receipt(requests[acked]).position - 1

        # The lost instance never stored records of these two subjects.
        assert get_outcomes(mem.receipt(local_request_id, wait="scrubbed"), name) == ["retired"]
        mem.write(f"user:{new_subject}", "note", "written since")
        assert get_outcomes(mem.forget_subject(new_subject, wait="scrubbed"), name) == []

        mem.declare_destroyed(name, reason="OPS-3")
        for id in requests.values():
            receipt = mem.receipt(id, wait="scrubbed")
            assert (receipt.residue, "retired" in get_outcomes(receipt, name)) == ([], True)
        assert mem.audit().findings == []
        ledger_query = (
            "SELECT kind, reason FROM efface.ledger WHERE kind ~ 'store' ORDER BY position"
        )
        assert stack.run_sql(ledger_query)[1:] == [
            ("retire_store", "OPS-2"),
            ("destroy_store", "OPS-3"),
        ]
        position = mem.ticket()

    stack.stop()
    for entry in (stack.home / "postgres").iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    shutil.copytree(backup, stack.home / "postgres", dirs_exist_ok=True)
    with stack.start().connect() as mem:
        assert mem.ticket() == position
        assert (get_instance(mem, name).state, get_instance(mem, name).reason) == (
            "destroyed",
            "OPS-2",
        )
        assert mem.forget_subject(kept_subject, wait="scrubbed").pending == []
