"""Helpers for calling a test stack's HTTP service."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import httpx2
from harness import wait_until
from prometheus_client.parser import text_string_to_metric_families

from efface.local.state import get_local_url

ANA, BEN = "ana@example.com", "ben@example.com"
DIET = {"scope": f"user:{ANA}", "key": "diet"}


def get_listener_url(stack):
    return wait_until(lambda: get_local_url(stack.home))


class ApiClient(httpx2.Client):
    def __init__(self, url, token=None):
        headers = {"Authorization": f"Bearer {token.token}"} if token else {}
        # The service uses plain HTTP, and loading CA certificates takes longer than most tests.
        super().__init__(base_url=url, headers=headers, timeout=90, trust_env=False, verify=False)
        self.token = token

    def send_json(self, path, body, key=None):
        return self.post(path, json=body, headers={"Idempotency-Key": key} if key else {})

    def request_json(self, path, status=200, /, **body):
        """POST `body`, or GET if it is empty; assert `status` and return the parsed response."""
        response = self.send_json(path, body) if body else self.get(path)
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def request_problem(self, path, status, /, **body):
        return assert_problem(self.send_json(path, body) if body else self.get(path), status)

    def get_metrics(self):
        """Return each sample's value, keyed by its name and label values."""
        response = self.get("/metrics")
        assert response.status_code == 200, response.text
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(response.text)
            for sample in family.samples
        }


def assert_problem(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()


def get_operations(schema):
    """Return the operations of `schema`, keyed by "METHOD path"."""
    return {
        f"{method.upper()} {path}": operation
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    }


def get_example_body(schema, operation):
    if "requestBody" not in operation:
        return None
    body = operation["requestBody"]["content"]["application/json"]["schema"]
    reference = body.get("anyOf", [body])[0]["$ref"]
    return schema["components"]["schemas"][reference.rpartition("/")[2]]["examples"][0]


@contextmanager
def follow_service_log(stack):
    """Yield a function that returns the lines logged since the context was entered."""
    with (stack.home / "logs" / "service.log").open() as log:
        log.seek(0, 2)
        start = log.tell()

        def read_new_lines():
            log.seek(start)
            return [json.loads(line) for line in log if line.endswith("\n")]

        yield read_new_lines


@contextmanager
def run_service_process(stack, token, **environment):
    """Run `efface serve` on `stack`, and yield an API client for it and the process."""
    command = [sys.executable, "-m", "efface", "serve", "--port", "0", "--home", stack.home]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | environment) as process:
        try:
            url = json.loads(process.stderr.readline())["message"].removeprefix("Listening on ")
            with ApiClient(url, token) as api:
                yield api, process
        finally:
            process.kill()
