"""A forget's lower bound: a commit, three Celery tasks and three acks, with nothing to purge.

Run as a module, with a database URL, a broker URL and a queue, it is one of the three workers.
"""

import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
from celery import Celery

from benchmarks.helpers.bench import Stack
from benchmarks.helpers.timing import Timings, sample_latency
from efface_registry.config.settings import load_settings

_QUEUES = ("bare-1", "bare-2", "bare-3")
_TABLES = """
    CREATE TABLE bare_requests (id integer PRIMARY KEY);
    CREATE TABLE bare_acks (request integer, queue text, PRIMARY KEY (request, queue));
    LISTEN bare_ack
"""
_ACK = """
    WITH acked AS (INSERT INTO bare_acks VALUES (%s, %s) RETURNING request)
    SELECT pg_notify('bare_ack', request::text) FROM acked
"""


def time_bare_round_trips(stack: Stack, count: int) -> Timings:
    """Time `count` round trips on the Postgres and Redis of `stack`."""
    settings = load_settings(stack.home)
    urls = settings.database_url, settings.broker_url
    with ExitStack() as cleanup:
        database = cleanup.enter_context(psycopg.connect(urls[0], autocommit=True))
        database.execute(_TABLES)
        for queue in _QUEUES:
            command = [sys.executable, "-Wignore", "-m", __name__, *urls, queue]
            worker = cleanup.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2]))
            cleanup.callback(worker.kill)
        app = cleanup.enter_context(closing(Celery(broker=urls[1])))

        def run_round_trip(request: int) -> list[str]:
            database.execute("INSERT INTO bare_requests VALUES (%s)", [request])
            for queue in _QUEUES:
                app.send_task("ack", [request], queue=queue, ignore_result=True)
            return [ack.payload for ack in database.notifies(timeout=60, stop_after=3)]

        return sample_latency(
            run_round_trip,
            range(count + 20),
            lambda request, acks: acks == [str(request)] * 3,
            warm_up=20,
        )


def _run_worker(database_url: str, broker_url: str, queue: str) -> None:
    database = psycopg.connect(database_url, autocommit=True)
    app = Celery(broker=broker_url)
    app.conf.update(task_ignore_result=True, worker_enable_remote_control=False)

    @app.task(name="ack")
    def ack(request: int) -> None:
        database.execute(_ACK, [request, queue])

    disabled_features = {
        f"without_{feature}": True for feature in ("gossip", "mingle", "heartbeat")
    }
    app.Worker(
        pool="solo", queues=[queue], quiet=True, loglevel="ERROR", **disabled_features
    ).start()


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
