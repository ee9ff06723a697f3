"""Jobs and their revocation, from an application whose broker is RabbitMQ."""

from celery import Celery
from harness import QUICK_EMBEDDER, wait_until
from test_rabbitmq import rabbitmq  # noqa: F401


def test_a_revoked_job_is_not_run_and_another_is(new_stack, rabbitmq):  # noqa: F811
    stack = new_stack(f'{QUICK_EMBEDDER}jobs_broker_url = "{rabbitmq.url}"').start()
    with stack.connect() as mem, Celery(broker=rabbitmq.url, set_as_current=False) as sender:
        task_ids = {}
        for name in ("ana", "bo"):
            mem.write(f"user:{name}", "diet", "vegan")
        with stack.pause_processes("jobs"):
            for name in ("ana", "bo"):
                options = {"queue": "efface.jobs", "countdown": 2}
                job = {"subjects": [name]}
                task_ids[name] = sender.send_task("efface.forget", kwargs=job, **options).id
            sender.control.revoke(task_ids["ana"])
        expected = {task_ids["ana"]: "refused", task_ids["bo"]: "scrubbed"}
        wait_until(lambda: {batch.task: batch.status for batch in mem.batches()} == expected, 60)
        assert list(mem.scopes()) == ["user:ana"]
    assert stack.run_cli_json("status")["job_problems"] == []
