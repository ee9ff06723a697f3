"""Slots that move between live instances.

The tests share one stack, and depend on earlier tests only for the instance count.
"""

import random
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import psycopg
import pytest
from cluster_helpers import Host, find_free_port, find_words_in_files, get_instance, get_slot_owner
from harness import KEYRING, STORES, make_canary, read_catalog, wait_until

import efface
from efface.local.state import get_local_url, list_processes
from efface_registry.errors import SetupError
from efface_workers.rpc.client import Lookup, SearchClient, SearchRequest


def write_subjects(mem, count):
    """Write a record and a replica for `count` subjects, and return {subject: canary}."""
    canaries = {f"person-{number}": make_canary() for number in range(count)}
    for subject, canary in canaries.items():
        mem.write(f"user:{subject}", "note", f"likes {canary}")
        mem.replicate(f"user:{subject}", "note", to=f"team:{uuid.uuid4().hex}")
    mem.sync()
    return canaries


def is_searchable(mem, subject, canary):
    return all(
        [hit.key for hit in mem.search(f"user:{subject}", canary, mode=mode)] == ["note"]
        for mode in ("keyword", "vector")
    )


def test_forgets_during_a_rebalance_miss_nothing_and_searches_lose_nothing(stack, mem):
    canaries = write_subjects(mem, 100)
    subjects = list(canaries)
    random.Random(7).shuffle(subjects)
    kept, to_forget = subjects[:20], subjects[20:]
    added = [stack.run_cli_json("stores", "add", store)["name"] for store in STORES]
    wait_until(lambda: all(get_instance(mem, name).alive for name in added), 60)
    assert stack.find_residue(canaries[to_forget[0]])
    done = threading.Event()

    def search_until_done():
        while not done.is_set():
            for subject in kept:
                assert is_searchable(mem, subject, canaries[subject])

    def forget(subject):
        # A late write, so that forgets also cover entries that are queued for both instances.
        mem.write(f"user:{subject}", "late", canaries[subject])
        return mem.forget_subject(subject)

    def get_slot_states():
        return {
            state
            for (state,) in stack.run_sql("SELECT DISTINCT state FROM efface.slot_assignments")
        }

    with ThreadPoolExecutor() as pool:
        searches = pool.submit(search_until_done)
        try:
            receipts = [forget(to_forget.pop()) for _ in range(5)]
            assert mem.rebalance() == 3 * 128
            observed_states = set()
            while (current_states := get_slot_states()) != {"owner"} and to_forget:
                observed_states |= current_states
                receipts.append(forget(to_forget.pop()))
                done.wait(0.03)  # Spreads the forgets over the move.
            assert mem.await_moves(120)
        finally:
            done.set()
        searches.result()

    assert observed_states == {"owner", "filling", "leaving"}
    slot_counts = {instance.name: instance.slots for instance in mem.instances()}
    assert slot_counts == dict.fromkeys([*STORES, *added], 128) | {KEYRING: 0}
    for receipt in receipts:
        store_results = mem.receipt(receipt.id, wait="scrubbed").stores
        assert {store_result.instance for store_result in store_results} == slot_counts.keys()
    forgotten = canaries.keys() - {*kept, *to_forget}
    assert stack.find_residue(*(canaries[subject] for subject in forgotten)) == {}
    assert mem.audit().findings == []
    # Each kept subject is in the files of its slot's owner, and in no other's.
    for name in ("inverted_index", "inverted_index-2"):
        owned = [
            subject
            for subject in kept
            if get_slot_owner(stack, mem, "inverted_index", f"user:{subject}") == name
        ]
        directory = stack.settings.get_store_directory(name) / "data"
        assert owned
        assert all(is_searchable(mem, subject, canaries[subject]) for subject in owned)
        assert {scope >> 55 for scope in read_catalog(directory).scopes.list_scopes()} <= {
            slot
            for slot, owner in stack.run_sql(
                "SELECT * FROM efface.get_slot_owners('inverted_index')"
            )
            if owner == name
        }


def test_a_drained_instance_leaves_no_bytes_and_the_local_stack_stops_it(stack, mem):
    name = stack.run_cli_json("stores", "add", "inverted_index", "--label", "brief")["name"]
    stack.run_cli_json("stores", "rebalance", "inverted_index")
    canaries = write_subjects(mem, 40)
    directory = stack.settings.get_store_directory(name)
    assert find_words_in_files(directory, *canaries.values())

    listed = stack.run_cli_json("stores", "retire", name, "--reason", "OPS-1")["instances"]

    [drained] = [instance for instance in listed if instance["name"] == name]
    assert (drained["state"], drained["slots"], drained["reason"]) == ("drained", 0, "OPS-1")
    assert find_words_in_files(directory, *canaries.values()) == set()
    assert all(is_searchable(mem, subject, canary) for subject, canary in canaries.items())
    assert stack.run_sql(
        "SELECT kind, reason FROM efface.ledger ORDER BY position DESC LIMIT 1"
    ) == [("drain_store", "OPS-1")]
    wait_until(lambda: name not in list_processes(stack.home))
    receipt = mem.forget_subject("person-0", wait="scrubbed")
    assert name not in {store_result.instance for store_result in receipt.stores}
    assert "drained" in stack.run_cli("stores").stdout


def test_a_slot_moves_to_another_host_only_once_it_is_filled_there(stack, mem, other_host):
    canaries = write_subjects(mem, 40)
    name = mem.add_instance("embedding_cache", label="far")
    other_host.start(name, "search")
    other_host.signal(name, signal.SIGSTOP)
    mem.rebalance("embedding_cache")

    assert not mem.await_moves(0.5)
    assert get_instance(mem, name).slots == 0
    assert all(is_searchable(mem, subject, canary) for subject, canary in canaries.items())
    with pytest.raises(efface.CascadeIncomplete, match=name):
        mem.forget_subject("someone", timeout=0.3)

    other_host.signal(name, signal.SIGCONT)
    assert other_host.stop(name) == 0  # The move resumes after the restart.
    other_host.start(name)
    assert mem.await_moves(120)
    remote_subjects = [
        subject
        for subject in canaries
        if get_slot_owner(stack, mem, "embedding_cache", f"user:{subject}") == name
    ]
    assert get_instance(mem, name).search_url == other_host.search_url
    assert all(is_searchable(mem, subject, canary) for subject, canary in canaries.items())
    search_request = SearchRequest([Lookup(name, "vector", [0])], 1, "word", None, 384, None)
    with pytest.raises(SetupError, match="another digest key"):
        SearchClient(bytes(32)).send_search_request(other_host.search_url, search_request)

    # A search that is delayed between routing and sending still succeeds after the next move.
    original_send = mem.session.searches.send_search_request

    def send_after_drain(url, search_request):
        mem.session.searches.send_search_request = original_send
        other_host.signal(name, signal.SIGSTOP)
        mem.drain_instance(name, reason="OPS-2")
        wait_until(lambda: get_instance(mem, name).slots == 0, 120)
        # It owns nothing now, but still has its copy.
        with pytest.raises(efface.CascadeIncomplete, match=name) as raised:
            mem.forget_subject(remote_subjects[1], timeout=0.3)
        other_host.signal(name, signal.SIGCONT)
        store_results = mem.receipt(raised.value.receipt.id, wait="scrubbed").stores
        assert (name, "purged") in {
            (store_result.instance, store_result.outcome) for store_result in store_results
        }
        assert mem.await_moves(120)
        return original_send(url, search_request)

    mem.session.searches.send_search_request = send_after_drain
    assert mem.search(f"user:{remote_subjects[0]}", canaries[remote_subjects[0]], mode="vector")
    assert get_instance(mem, name).state == "drained"


def test_several_schedulers_share_the_work(stack, mem, tmp_path):
    hosts = [Host(tmp_path / f"host-{number}", stack) for number in range(2)]
    try:
        for host in hosts:
            host.start("scheduler")
        canaries = write_subjects(mem, 12)
        mem.write_many({"scope": "org:a", "key": str(n), "value": n, "ttl": 0.2} for n in range(99))
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(
                    lambda subject: mem.forget_subject(subject, wait="scrubbed"),
                    list(canaries)[:-1],
                )
            )
        with stack.pause_processes("scheduler"):
            mem.write("org:a", "brief", 1, ttl=0.1)
            wait_until(
                lambda: (
                    not stack.run_sql("SELECT 1 FROM efface.records WHERE expires_at > '-infinity'")
                )
            )
        assert set(stack.find_residue(*canaries.values())) == {canaries["person-11"]}
        assert mem.audit().findings == []
        assert not any('"error"' in (host.home / "scheduler.log").read_text() for host in hosts)
    finally:
        for host in hosts:
            host.kill()


def test_the_lineage_index_is_rebuilt_once_it_is_mostly_dead(stack, mem):
    index_query = "SELECT oid, relname FROM pg_class WHERE relname ~ '^generations_by_mark'"
    mem.write("org:a", "note", "kept through the rebuild", subjects=["ana"])
    # An index that is left half built, as by a scheduler that died.
    with (
        stack.connect_postgres() as locking_connection,
        locking_connection.transaction(),
        stack.connect_postgres() as reindex_connection,
    ):
        locking_connection.execute("LOCK efface.generations IN ROW EXCLUSIVE MODE")
        reindex_connection.execute("SET lock_timeout = '100ms'")
        while len(stack.run_sql(index_query)) < 2:
            with pytest.raises(psycopg.errors.LockNotAvailable):
                reindex_connection.execute("REINDEX INDEX CONCURRENTLY efface.generations_by_mark")
    before = stack.run_sql(index_query)

    stack.run_sql("UPDATE efface.lineage_index_stats SET collected_count = 20000")

    wait_until(
        lambda: stack.run_sql("SELECT collected_count = 0 FROM efface.lineage_index_stats")[0][0]
    )
    [after] = stack.run_sql(index_query)
    assert after not in before
    assert mem.forget_subject("ana", wait="scrubbed").records == 1


def test_a_second_service_shares_tokens_fences_and_receipts_with_the_first(stack, mem, other_host):
    port = find_free_port()
    serve_arguments = ("serve", "--port", str(port), "--home", other_host.home)
    other_host.run("service", "-m", "efface", *serve_arguments)
    first_url, second_url = get_local_url(stack.home), f"http://127.0.0.1:{port}"
    headers = {"Authorization": f"Bearer {mem.create_token('admin').token}"}
    address = {"scope": "user:ana", "key": "diet"}

    with httpx2.Client(headers=headers, timeout=60, trust_env=False) as http:

        def is_ready():
            with suppress(httpx2.ConnectError):
                return http.get(f"{second_url}/readyz").is_success

        wait_until(is_ready, 60)
        assert http.post(f"{first_url}/v1/memories", json=address | {"value": "nuts"}).is_success
        assert http.post(f"{second_url}/v1/memories/read", json=address).json()["value"] == "nuts"
        receipt = http.post(f"{second_url}/v1/erasures", json={"subject": "ana"}).json()
        assert http.post(f"{first_url}/v1/memories/read", json=address).status_code == 410
        assert http.get(f"{first_url}/v1/erasures/{receipt['id']}").json()["records"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "primary"], "store must be one of"),
        (["add", "inverted_index", "--label", "../Up"], "label must be"),
        (["rebalance", "nothing"], "store must be one of"),
        (["retire", "primary", "--reason", "X"], "not an instance"),
        (["retire", "scope_replica", "--reason", "Ana asked"], "reason must be a code"),
        (["retire", "scope_replica", "--reason", "X", "--destroyed"], "has no lost disk"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(stack, mem, arguments, message):
    position = mem.ticket()
    process = stack.run_cli("stores", *arguments)
    assert (process.returncode, mem.ticket()) == (2, position)
    assert message in process.stderr


def test_a_drained_instance_keeps_no_bytes_of_a_replica_that_it_purged_before_a_hold(new_stack):
    stack = new_stack().start()  # Another scope in the same shard would hide it.
    with stack.connect() as mem:
        mem.write("user:ana", "k", canary := make_canary())
        mem.replicate("user:ana", "k", to="team:a")
        mem.sync()
        mem.delete("team:a", "k")
        wait_until(lambda: not stack.run_sql("SELECT FROM efface.backlog"))
        mem.hold("ana", reason="CASE-1")
        stack.run_cli_json("stores", "add", "scope_replica")
        stack.run_cli_json("stores", "retire", "scope_replica", "--reason", "OPS-1")
        mem.forget_subject("ana")
        mem.release("ana", reason="CASE-1", wait="scrubbed")
    assert stack.find_residue(canary) == {}
