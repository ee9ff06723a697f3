from concurrent.futures import ThreadPoolExecutor

from harness import wait_until
from http_helpers import ANA, assert_problem, run_service_process


def test_without_postgres_it_is_alive_but_not_ready_and_does_not_say_where(api, stack, tmp_path):
    unreachable_url = f"host={tmp_path} dbname=efface"
    with run_service_process(stack, api.token, EFFACE_DATABASE_URL=unreachable_url) as (
        disconnected_api,
        _,
    ):
        disconnected_api.request_json("/healthz")
        for path in ("/readyz", "/metrics", "/v1/status"):
            response = disconnected_api.get(path)
            assert assert_problem(response, 503)["retryable"]
            assert response.headers["retry-after"]
            assert tmp_path.name not in response.text


def test_a_stopping_service_tells_its_waiters_to_repeat_and_their_erasures_stand(api, mem, stack):
    with (
        run_service_process(stack, api.token) as (stopping, process),
        ThreadPoolExecutor() as threads,
        stack.pause_processes("inverted_index"),
    ):
        waiter = threads.submit(stopping.send_json, "/v1/erasures", {"subject": ANA})
        fenced = wait_until(lambda: mem.lookup(subject=ANA)).receipt
        process.terminate()
        assert assert_problem(waiter.result(), 503)["retryable"]
    assert api.request_json("/v1/erasures", subject=ANA)["id"] == fenced.id
