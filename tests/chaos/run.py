"""One run: clients and fault injectors run until the fault and forget counts are reached."""

import contextlib
import shutil
import sys
import time
from functools import partial

import efface
from chaos.client_pool import ClientPool
from chaos.cluster import PROCESSES, TENANT, Cluster
from chaos.faults import FAULT_SEQUENCES, FaultInjector
from chaos.http_memory import HttpMemory
from chaos.rebalancer import Rebalancer
from chaos.workload import BulkClient

_LIBRARY_CLIENT_COUNT = 4
_HTTP_CLIENT_COUNT = 1
_MAX_BACKLOG_SIZE = 3000
_FINAL_TIMEOUT_SECONDS = 300


class FaultRun:
    def __init__(self, options):
        self._options = options
        distinct_count = sum(len(sequence.faults) for sequence in FAULT_SEQUENCES)
        self._min_fault_count = distinct_count if options.short else max(1, options.faults)
        self._cluster = Cluster(options.output_directory.resolve())

    def record_history(self):
        try:
            self._cluster.start_processes()
            self._start_threads()
            self._wait_for_counts()
            self._pool.stop_threads()
            self._cluster.wait_for_processes(PROCESSES)
            self._pool.record_final_state(_FINAL_TIMEOUT_SECONDS)
            return self._state.history
        finally:
            log_directory = self._options.output_directory / "logs"
            shutil.rmtree(log_directory, ignore_errors=True)
            for home in (self._cluster.home, self._cluster.service_home):
                shutil.copytree(home / "logs", log_directory, dirs_exist_ok=True)

    def _start_threads(self):
        cluster, seed, is_short = self._cluster, self._options.seed, self._options.short
        self._pool = pool = ClientPool(lambda: efface.connect(cluster.home, TENANT), cluster.table)
        self._state = pool.state
        self._bulk_client = BulkClient(pool.state, pool.open_memory(), seed)
        self._injectors = [
            FaultInjector(cluster, pool, sequence, seed, is_short=is_short)
            for sequence in FAULT_SEQUENCES
        ]
        token = pool.open_memory().create_token("admin").token  # Before the first backup.
        http_memory = HttpMemory(cluster.processes["service"].url, token)
        pool.start_thread(partial(Rebalancer(cluster, pool, seed).run_cycles, once=is_short))
        pool.start_clients(_LIBRARY_CLIENT_COUNT, seed, interval=0.02)
        pool.start_clients(_HTTP_CLIENT_COUNT, f"{seed} http", 0.02, http_memory)
        pool.start_observer()
        pool.start_loop(self._run_bulk_step, interval=0.02)
        pool.start_loop(self._scan_residue, interval=5 if is_short else 30)
        for injector in self._injectors:
            pool.start_thread(injector.run_sequence)

    @property
    def _fault_count(self):
        return sum(injector.fault_count for injector in self._injectors)

    def _run_bulk_step(self):
        """Keep the forget count proportional to the fault count, so that both span the run."""
        target_count = self._options.forgets * (self._fault_count + 10) / self._min_fault_count
        state = self._state
        if state.forget_count < target_count and state.backlog_size < _MAX_BACKLOG_SIZE:
            self._bulk_client.run_step()

    def _scan_residue(self):
        with contextlib.suppress(Exception):  # A fault in any server or file may interrupt it.
            self._pool.observer.scan_residue()

    def _wait_for_counts(self):
        start, next_report_seconds, state = time.monotonic(), 30, self._state
        while (
            self._fault_count < self._min_fault_count or state.forget_count < self._options.forgets
        ):
            time.sleep(0.5)
            seconds = time.monotonic() - start
            progress = f"{seconds:.0f} s: {self._fault_count} faults, {state.forget_count} forgets"
            if seconds > self._options.minutes * 60:
                self._pool.record_failure(f"Exceeded --minutes at {progress}")
                return
            if seconds > next_report_seconds:
                next_report_seconds = seconds + 30
                print(f"{progress}, watermark {state.watermark}", file=sys.stderr)
