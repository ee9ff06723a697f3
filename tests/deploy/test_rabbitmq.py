"""The cascade with RabbitMQ as its broker, which takes one setting."""

import json
import os
import secrets
from contextlib import closing

import kombu
import pytest
from core import test_cascade
from core.test_cascade import two_people  # noqa: F401
from deploy_helpers import LOOPBACK, Daemon, find_files_containing, find_free_ports, find_program
from harness import QUICK_EMBEDDER, STORES, Stack, make_canary, search_keys, wait_until

from efface_workers.runtime.notifier import WorkerNotifier, get_queue_name

pytestmark = pytest.mark.usefixtures("two_people")

# These two tests inspect Redis. Their counterparts are below.
REDIS_ONLY_TESTS = {
    "test_a_request_finishes_though_the_broker_loses_its_messages",
    "test_messages_hold_a_store_name_and_a_position_and_nothing_else",
}
globals().update(
    (name, test)
    for name, test in vars(test_cascade).items()
    if name.startswith("test_") and name not in REDIS_ONLY_TESTS
)


@pytest.fixture(scope="module")
def rabbitmq(tmp_path_factory):
    """A node that shares no port, name server, cookie or file with the system's."""
    directory, password = tmp_path_factory.mktemp("rabbitmq"), secrets.token_hex()
    port, epmd_port, cluster_port = find_free_ports(3)
    (directory / "plugins").write_text("[].")
    (directory / "rabbitmq.conf").write_text(
        f"listeners.tcp.default = {LOOPBACK}:{port}\n"
        f"distribution.listener.interface = {LOOPBACK}\n"
        f"default_user = efface\ndefault_pass = {password}\n"
    )
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "LANG": "C.UTF-8",
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": str(epmd_port),
        "RABBITMQ_NODENAME": "test@localhost",
        "RABBITMQ_DIST_PORT": str(cluster_port),
        "RABBITMQ_CONF_ENV_FILE": str(directory / "none"),
        "RABBITMQ_ADVANCED_CONFIG_FILE": str(directory / "none.config"),
        "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(directory / "data"),
        "RABBITMQ_LOG_BASE": str(directory / "logs"),
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
    }
    epmd = find_program("epmd", "/opt/homebrew/opt/erlang/bin")
    names = Daemon(directory, "epmd", [epmd], epmd_port, env=environment)
    # Debian's script on the PATH would switch to the system's account and directories.
    server = find_program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
    node = Daemon(directory, "node", [server], port, env=environment)
    node.url = f"amqp://efface:{password}@{LOOPBACK}:{port}//"
    try:
        names.start()
        node.start()
        yield node
    finally:
        node.kill()
        names.kill()


@pytest.fixture(scope="module")
def stack(rabbitmq, tmp_path_factory):
    settings = f"{QUICK_EMBEDDER}broker_url = '{rabbitmq.url}'"
    on_rabbitmq = Stack(tmp_path_factory.mktemp("home"), settings).start()
    yield on_rabbitmq
    on_rabbitmq.stop()


def test_a_message_that_the_broker_refuses_does_not_count_as_sent(rabbitmq):
    """Only a publisher confirm detects the rejection."""
    limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
    with (
        kombu.Connection(rabbitmq.url) as connection,
        closing(WorkerNotifier(rabbitmq.url)) as notifier,
    ):
        kombu.Queue(get_queue_name("full"), queue_arguments=limit)(connection).declare()
        assert [notifier.notify_workers(["full"]), notifier.notify_workers(["full"])] == [
            True,
            False,
        ]


def test_messages_and_the_brokers_files_hold_nothing_personal(rabbitmq, stack, mem):
    person = make_canary()
    with kombu.Connection(rabbitmq.url) as connection:
        queue = kombu.Queue(get_queue_name("scope_replica"))(connection)
        with stack.pause_processes("scope_replica"):
            # The paused worker's socket still gets every other message.
            channel = connection.channel()
            channel.basic_consume(queue.name, no_ack=True, callback=(messages := []).append)
            mem.write(f"user:{person}", person, person)
            receipt = mem.forget_subject(person, wait="fenced")
            while not any(json.loads(item.body)[0][1] == receipt.position for item in messages):
                connection.drain_events(timeout=30)
            channel.close()
    for message in messages:
        (name, position), *other_fields = json.loads(message.body)
        assert (name, other_fields) == ("scope_replica", [{}, {}])
        assert position <= receipt.position
        assert person not in repr(message.properties)
    assert find_files_containing(rabbitmq.home, queue.name)
    assert find_files_containing(rabbitmq.home, person) == set()


def test_a_killed_broker_loses_no_forget(rabbitmq, stack, mem):
    words = {person: make_canary() for person in ("before", "during")}
    for person, word in words.items():
        mem.write("org:a", person, word, subjects=[person])
    mem.sync()
    assert len(stack.find_residue(*words.values())) == 2

    with stack.pause_processes(*STORES):
        receipts = [mem.forget_subject("before", wait="fenced")]
        rabbitmq.kill()
        for store in STORES:  # This also drops the in-flight messages.
            stack.kill(store)
    receipts.append(mem.forget_subject("during", wait="fenced"))
    assert search_keys(mem, "org:a", " ".join(words.values())) == []
    assert [mem.receipt(receipt.id).pending for receipt in receipts] == [STORES, STORES]

    rabbitmq.start()
    wait_until(lambda: mem.status().scrub_watermark >= receipts[-1].position, 120)
    assert [mem.receipt(receipt.id).records for receipt in receipts] == [1, 1]
    assert stack.find_residue(*words.values()) == {}
