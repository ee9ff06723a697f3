"""The threads of a run: clients, the observer, and other repeated tasks."""

import threading
import time
import traceback

import efface
from chaos.history import Failure
from chaos.observer import Observer
from chaos.shared_state import SharedState
from chaos.subject_workload import SubjectClient
from chaos.workload import Client

_STOP_TIMEOUT_SECONDS = 180


class ClientPool:
    def __init__(self, connect, table=None):
        self.state = SharedState()
        self.stop_event = threading.Event()
        self._connect, self._table = connect, table
        self._memories, self._threads = [], []
        self.observer = Observer(self.state, self.open_memory(), table)
        self.operator = self._create_subject_client("operator")

    def open_memory(self):
        self._memories.append(self._connect())
        return self._memories[-1]

    def _create_subject_client(self, seed, http_memory=None):
        library = self.open_memory()
        return SubjectClient(self.state, library, seed, self.observer, self._table, http_memory)

    def start_clients(self, count, seed, interval, http_memory=None):
        """Start `count` clients and one `SubjectClient`, which use `http_memory` if it is given."""
        for index in range(count):
            client = Client(self.state, self.open_memory(), f"{seed} client {index}", http_memory)
            self.start_loop(client.run_step, interval)
        subject_client = self._create_subject_client(f"{seed} subjects", http_memory)
        self.start_loop(subject_client.run_step, 10 * interval)

    def start_observer(self):
        self.start_loop(self.observer.run_step, interval=0.1)
        self.start_loop(self.observer.keyrings.inspect_instances, interval=2)
        if self._table:
            self.start_loop(self.observer.inspect_table, interval=1)
            self.start_loop(self.operator.supply_missing_ids, interval=2)

    def start_loop(self, step, interval):
        def run_loop():
            while not self.stop_event.wait(interval):
                try:
                    step()
                except efface.Unavailable:
                    time.sleep(0.1)
                except Exception:
                    self.record_failure(traceback.format_exc())
                    time.sleep(1)

        self.start_thread(run_loop)

    def start_thread(self, task):
        self._threads.append(threading.Thread(target=self._run_task, args=[task], daemon=True))
        self._threads[-1].start()

    def _run_task(self, task):
        try:
            task()
        except Exception:
            self.record_failure(traceback.format_exc())

    def record_failure(self, message):
        now = time.monotonic()
        self.state.history.append(Failure(start=now, end=now, message=message))

    def stop_threads(self):
        self.stop_event.set()
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self.record_failure(f"A thread did not stop within {_STOP_TIMEOUT_SECONDS} s")

    def record_final_state(self, timeout):
        unblock_requests = self.operator.unblock_requests
        self._run_task(lambda: self.observer.record_final_state(timeout, unblock_requests))

    def close(self):
        self.stop_threads()
        for memory in self._memories:
            memory.close()
