"""No response, log or metric repeats any part of a request."""

import json
import logging

from harness import make_canary, wait_until
from http_helpers import follow_service_log, get_example_body, get_operations

from efface.http.problems import make_problem
from efface_workers.runtime.logs import SafeFormatter


def generate_bodies(body, canary):
    """Yield `body` with `canary` as a field name, then in each field as valid and invalid types."""
    yield body | {canary: 1}
    for field in body:
        for value in (
            f"{canary}@example.com",
            f"{canary}\0",
            [canary, {canary: canary}],
            {canary: canary},
        ):
            yield body | {field: value}


def test_problems_logs_and_metrics_hold_nothing_that_was_sent(api, stack, schema):
    canary = make_canary()
    responses = []
    with follow_service_log(stack) as read_log:
        for name, operation in get_operations(schema).items():
            method, path = name.split()
            path = path.format(id=canary)
            responses.append(api.request(method, path, params={canary: canary}))
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "query":
                    query = {parameter["name"]: f"{canary}@example.com"}
                    responses.append(api.request(method, path, params=query))
            if body := get_example_body(schema, operation):
                body = {field: body[field] for field in body.keys() - {"wait"}}
                responses += [
                    api.send_json(path, variant) for variant in generate_bodies(body, canary)
                ]
        for headers in ({"Content-Type": "application/json"}, {"Content-Type": canary}):
            responses.append(api.post("/v1/memories", content=f'{{"{canary}', headers=headers))
        responses.append(api.get("/v1/due", headers={"Authorization": f"Bearer {canary}"}))
        responses.append(
            api.get(f"/v1/{canary}", headers={"User-Agent": canary, "Referer": canary})
        )
        wait_until(lambda: read_log()[-1].get("status") == 404 and len(read_log()) > 150)
        lines = read_log()

    refusals = [response for response in responses if not response.is_success]
    assert len(refusals) > 150
    assert [
        response.text for response in refusals if canary in f"{response.text}{response.headers}"
    ] == []
    assert [response.url.path for response in refusals if response.is_server_error] == []
    assert canary not in json.dumps(lines)
    assert canary not in api.get("/metrics").text + api.get("/v1/erasures").text


def test_a_call_is_logged_by_its_route_and_its_token(api, mem, stack):
    id = mem.forget_subject("ana").id
    with follow_service_log(stack) as read_log:
        api.request_json("/healthz")
        api.request_json(f"/v1/erasures/{id}?wait=erased")
        [line] = wait_until(
            lambda: [entry for entry in read_log() if entry["logger"] == "efface.access"]
        )
    assert line.keys() >= {"time", "level", "ms"}
    assert (line["method"], line["route"]) == ("GET", "/v1/erasures/{id}")
    assert (line["status"], line["token"]) == (200, api.token.id)


def test_an_unexpected_error_is_logged_and_answered_without_its_text(caplog):
    canary = make_canary()
    with caplog.at_level(logging.ERROR):
        problem = make_problem(KeyError(canary))
    [line] = map(SafeFormatter("service").format, caplog.records)
    assert (problem.status, json.loads(line)["error"]) == (500, "KeyError")
    assert canary not in problem.model_dump_json() + line
