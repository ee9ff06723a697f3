"""An application that uses its clients at import, and is then forked by gunicorn or Celery."""

import asyncio
import json
import os
import uuid

from celery import Celery

import efface
from efface.langgraph import EffaceStore

USER_COUNT = 4


def write_user_records(client):
    for index in range(USER_COUNT):
        client.write(f"user:u{index}", f"key-{index}", "green tea")
    client.sync()


def exercise_clients(client, async_client, store, index):
    """Use every kind of connection and thread, and assert that each result is the caller's own."""
    index %= USER_COUNT
    scope, expected_keys = f"user:u{index}", [f"key-{index}"]
    person = uuid.uuid4().hex

    async def forget_person():
        assert [hit.key for hit in await async_client.search(scope, "tea")] == expected_keys
        batch = await async_client.forget_subjects([person])
        return [receipt.records async for receipt in batch]

    for _ in range(10):
        assert [hit.key for hit in client.search(scope, "tea")] == expected_keys
    asyncio.run(store.aput(("memories", person), "k", {"index": index}))
    assert store.get(("memories", person), "k").value == {"index": index}
    assert asyncio.run(forget_person()) == [1]
    assert store.get(("memories", person), "k") is None
    assert client.session.notifier.notify_workers(["primary"])
    return os.getpid()


if tenant := os.environ.get("FORK_APP_TENANT"):
    client = efface.connect(tenant=tenant)
    clients = client, efface.AsyncClient(client), EffaceStore(client, subject=1)
    import_pid = exercise_clients(*clients, 0)

    def wsgi_app(environ, start_response):
        worker_pid = exercise_clients(*clients, int(environ["PATH_INFO"][1:]))
        start_response("200 OK", [])
        return [json.dumps([import_pid, worker_pid]).encode()]

    celery_app = Celery(
        broker=os.environ["FORK_APP_BROKER"], backend=os.environ["FORK_APP_RESULTS"]
    )
    celery_app.conf.task_default_queue = tenant

    @celery_app.task(name="exercise_clients")
    def run_task(index):
        return import_pid, exercise_clients(*clients, index)
