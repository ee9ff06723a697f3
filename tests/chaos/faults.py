"""The faults, and the sequences in which they are injected."""

import contextlib
import random
import signal
import time
from functools import partial
from typing import NamedTuple

import psutil
import redis
from harness import STORES

from chaos import file_damage
from chaos.cluster import (
    APPLICATION_DATABASE,
    CLIENTS,
    FILE_STORES,
    KEYRINGS,
    PROCESSES,
    SERVERS,
    WORKERS,
)
from chaos.connected_table import STORE_NAME
from chaos.history import Fault
from chaos.keyring_faults import KeyringFaults
from chaos.redaction_hook import consume_trigger, get_trigger_path
from chaos.restores import BackupRestorer
from efface.local.process import wait_until
from efface_workers.runtime.notifier import TRANSPORT_OPTIONS, get_queue_name

_QUEUES = [
    TRANSPORT_OPTIONS["global_keyprefix"] + get_queue_name(name)
    for name in (*STORES, *KEYRINGS, STORE_NAME, "primary")
]
_INDEX_FILE_KINDS = ("truncate data file", "truncate catalog", "corrupt catalog")
_REDACTION_TIMEOUT_SECONDS = 10


class FaultSequence(NamedTuple):
    """Faults that are injected one at a time. Those of different sequences overlap."""

    name: str
    interval_seconds: float
    faults: list[tuple[str, str]]
    """The kind and the target of each."""


def _build_process_sequence(name):
    kinds = ["kill", "kill twice", "pause", "restart"]
    if name == "postgres":
        kinds += ["kill backend", "restore"]
    elif name in FILE_STORES:
        kinds.append("kill in redaction")
    return FaultSequence(name, 14 if name == "postgres" else 11, [(kind, name) for kind in kinds])


def _build_link_sequence(name, interval_seconds, links):
    return FaultSequence(name, interval_seconds, [("cut link", "-".join(link)) for link in links])


_DATABASE_CLIENTS = (CLIENTS, *WORKERS, "service")
FAULT_SEQUENCES = [
    *map(_build_process_sequence, PROCESSES),
    FaultSequence("broker", 2.5, [(kind, "redis") for kind in ("flush", "repeat", "reorder")]),
    FaultSequence(
        "disks",
        7,
        [("fill disk", disk) for disk in ("postgres", "journal", *FILE_STORES, *KEYRINGS)],
    ),
    # Infrequent, because a rebuild also removes any residue that a scrub has left.
    FaultSequence(
        "index files", 15, [(kind, store) for kind in _INDEX_FILE_KINDS for store in FILE_STORES]
    ),
    # One sequence for both instances, so that one copy is always intact.
    FaultSequence(
        "keyring files", 2, [(kind, name) for kind in KeyringFaults.KINDS for name in KEYRINGS]
    ),
    _build_link_sequence("Postgres links", 6, [(host, "postgres") for host in _DATABASE_CLIENTS]),
    _build_link_sequence("Redis links", 4, [(host, "redis") for host in _DATABASE_CLIENTS]),
    _build_link_sequence(
        "other links",
        8,
        [
            (CLIENTS, "search"),
            (CLIENTS, "service"),
            ("service", "search"),
            (STORE_NAME, APPLICATION_DATABASE),
        ],
    ),
]


class FaultInjector:
    """Injects one sequence's faults in a seeded order: once if `is_short`, else repeatedly.

    Each fault's method injects it, reverts it, and returns whether the injection was possible.
    """

    def __init__(self, cluster, pool, sequence, seed, *, is_short):
        self._cluster, self._pool = cluster, pool
        self._sequence, self._is_short = sequence, is_short
        self._state, self._stop_event = pool.state, pool.stop_event
        self._random = random.Random(f"{seed} {sequence.name}")
        self._duration_seconds = 0.0
        self.fault_count = 0
        self._methods = {
            "kill": self.kill_process,
            "kill twice": self.kill_process_twice,
            "kill in redaction": self.kill_in_redaction,
            "kill backend": self.kill_backend,
            "pause": self.pause_process,
            "restart": self.restart_process,
            "restore": self.restore_backup,
            "flush": self.flush_broker,
            "repeat": self.repeat_messages,
            "reorder": self.reorder_messages,
            "fill disk": self.fill_disk,
            "truncate data file": partial(
                self.damage_index_file, "*.segments", file_damage.truncate_file
            ),
            "truncate catalog": partial(
                self.damage_index_file, "catalog", file_damage.truncate_file
            ),
            "corrupt catalog": partial(self.damage_index_file, "catalog", file_damage.corrupt_file),
            "cut link": self.cut_link,
        }
        if sequence.name == "keyring files":
            inject_fault = KeyringFaults(cluster, pool).inject_fault
            self._methods = {kind: partial(inject_fault, kind) for kind in KeyringFaults.KINDS}

    def run_sequence(self):
        faults = self._sequence.faults
        while not (self._is_short and self.fault_count):
            for kind, target in self._random.sample(faults, len(faults)):
                self._wait_between_faults(target)
                if self._stop_event.is_set():
                    return
                # One in twenty exceeds the network timeouts, after which connections are closed.
                is_long = self._random.random() < 0.05 and not self._is_short
                self._duration_seconds = self._random.uniform(*(11, 15) if is_long else (0.2, 1.5))
                self._inject_fault(kind, target, random.Random(self._random.random()))

    def _wait_between_faults(self, target):
        """Wait for progress. On a slow machine, faults would otherwise hit only idle processes."""
        if self._sequence.name in PROCESSES:
            self._cluster.wait_for_processes([target])
        watermark = self._state.watermark
        interval_seconds = 1 if self._is_short else self._sequence.interval_seconds
        self._stop_event.wait(self._random.uniform(0.2, 1.8) * interval_seconds)
        if self._is_short:
            wait_until(lambda: self._state.watermark > watermark, 3)

    def _inject_fault(self, kind, target, generator):
        while not self._stop_event.is_set():
            start = time.monotonic()
            with contextlib.suppress(redis.RedisError, psutil.NoSuchProcess, FileNotFoundError):
                if self._methods[kind](target, generator):
                    fault = Fault(start=start, end=time.monotonic(), kind=kind, target=target)
                    self._state.history.append(fault)
                    self.fault_count += 1
                    return
            time.sleep(0.2)

    def _wait_for_duration(self):
        self._stop_event.wait(self._duration_seconds)

    def _suspend_when_ready(self, name):
        self._cluster.wait_for_processes([name])
        return self._suspend_process(name)

    def _suspend_process(self, name):
        """Suspend the process, so that it cannot fork, and return it with its descendants."""
        if not (pid := self._cluster.processes[name].pid):
            raise psutil.NoSuchProcess(0)
        parent = psutil.Process(pid)
        parent.suspend()
        return [parent, *parent.children(recursive=True)]

    def kill_process(self, name, generator):
        processes = self._suspend_when_ready(name)
        with self._cluster.restart_locks[name]:
            _send_signal(processes, signal.SIGKILL)
            time.sleep(generator.uniform(0.05, 0.5))
        return True

    def kill_process_twice(self, name, generator):
        """The second SIGKILL arrives during startup or recovery, or just after."""
        launch_count = self._cluster.launch_counts[name]
        self.kill_process(name, generator)
        if not wait_until(lambda: self._cluster.launch_counts[name] > launch_count, 5):
            return False
        time.sleep(generator.uniform(0, 0.3 if name in SERVERS else 1.5))
        _send_signal(self._suspend_process(name), signal.SIGKILL)
        return True

    def kill_in_redaction(self, store, generator):
        """Return whether the worker's hook has consumed the trigger, and so killed the worker."""
        launch_count = self._cluster.launch_counts[store]
        path = get_trigger_path(self._cluster.home, store)
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(str(generator.random()))
        temporary_path.rename(path)
        wait_until(
            lambda: not path.exists() or self._stop_event.is_set(), _REDACTION_TIMEOUT_SECONDS
        )
        if consume_trigger(path) is not None:
            return False
        return wait_until(lambda: self._cluster.launch_counts[store] > launch_count, 30)

    def kill_backend(self, name, generator):
        """Postgres then ends every session and runs crash recovery, under the same postmaster."""
        parent, *children = self._suspend_when_ready(name)
        _send_signal(generator.sample(children, min(1, len(children))), signal.SIGKILL)
        parent.resume()
        return bool(children)

    def pause_process(self, name, generator):
        processes = self._suspend_when_ready(name)
        _send_signal(processes, signal.SIGSTOP)
        self._wait_for_duration()
        _send_signal(processes, signal.SIGCONT)
        return True

    def restart_process(self, name, generator):
        self._cluster.wait_for_processes([name])
        with self._cluster.restart_locks[name]:
            self._cluster.processes[name].stop()
        return True

    def restore_backup(self, _, generator):
        return BackupRestorer(self._cluster, self._pool).run_cycle()

    def _connect_to_broker(self):
        ip_address = self._cluster.network.get_ip_address("redis")
        return redis.Redis(ip_address, socket_timeout=2, retry=None)

    def flush_broker(self, _, generator):
        with self._connect_to_broker() as broker:
            return broker.flushall()

    def repeat_messages(self, _, generator):
        return self._redeliver_messages(lambda messages: messages * generator.randint(2, 10), 1)

    def reorder_messages(self, _, generator):
        return self._redeliver_messages(lambda messages: messages[::-1], min_count=2)

    def _redeliver_messages(self, transform, min_count):
        """Pop up to four messages from one queue, then push `transform(messages)` back."""
        with self._connect_to_broker() as broker:
            if not (popped := broker.brpop(_QUEUES, timeout=1)):
                return False
            queue, messages = popped[0], [popped[1]]
            while len(messages) < 4 and (popped := broker.brpop([queue], timeout=0.5)):
                messages.append(popped[1])
            broker.lpush(queue, *transform(messages))
            return len(messages) >= min_count

    def fill_disk(self, name, generator):
        disk = self._cluster.disks[name]
        with disk.capacity_lock:
            if not disk.shrink_to_used_size():
                return False
            self._wait_for_duration()
            disk.restore_size()
        return True

    def damage_index_file(self, pattern, damage_file, store, generator):
        """Half of the faults occur while the worker, which caches the catalog, is stopped."""
        directory = self._cluster.home / "stores" / store / "data"
        with self._cluster.lock_files(store, stops_worker=generator.random() < 0.5):
            if paths := [path for path in sorted(directory.glob(pattern)) if path.stat().st_size]:
                damage_file(generator.choice(paths), generator)
        return bool(paths)

    def cut_link(self, link, generator):
        """Cut one direction or both. With one, a request may arrive while its response is lost."""
        forward = tuple(link.rsplit("-", 1))
        directions = generator.choice([[forward], [forward[::-1]], [forward, forward[::-1]]])
        for direction in directions:
            self._cluster.network.cut_link(*direction)
        self._wait_for_duration()
        for direction in directions:
            self._cluster.network.restore_link(*direction)
        return True


def _send_signal(processes, signal_number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
