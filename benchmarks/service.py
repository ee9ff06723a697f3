"""The HTTP service.

What HTTP adds is the median of a call over a kept-alive loopback connection, with its JSON and its
token check, less the median of the same call through the library. The two alternate. Pages are
timed on a ledger that SQL has filled with a month of finished requests, nine in ten of one tenant.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from http.client import HTTPConnection
from itertools import batched
from typing import Any
from urllib.parse import urlsplit

from benchmarks.helpers import Bench, Figure, Stack, Timings, check_result, sample_latency
from benchmarks.helpers.corpus import build_query
from efface.local.state import get_local_url
from efface_registry.digests import Digests
from efface_registry.repositories import activity

MAX_OVERHEAD_MS = 2
MAX_PAGE_MS = 100
_CALLS_PER_TURN = 10

# The hashes are not chained and there are no fences, so nothing may be forgotten after this.
_FILL_STATEMENTS = (
    """
    INSERT INTO efface.ledger (position, id, at, kind, tenant, digests, reason, actor, hash)
    SELECT %(head)s + n, gen_random_uuid(),
        now() - interval '1 minute' - interval '30 days' * (1 - n::float / %(count)s),
        CASE WHEN mod(n, 7) = 0 THEN 'forget_key' ELSE 'forget_subject' END,
        CASE WHEN mod(n, 10) = 3 THEN md5(mod(n, 1000)::text)::uuid ELSE %(tenant)s::uuid END,
        ARRAY[md5(n::text)::uuid], 'DSR-' || n / 100, 'tok_benchmark', sha256(int8send(n))
    FROM generate_series(1, %(count)s::bigint) n
    """,
    """
    INSERT INTO efface.requests
        (position, scrub_epoch, erased_at, scrubbed_at, records, held, reason)
    SELECT position, 0, at + interval '20 ms' * random(), at + interval '1 s' * (1 + random()),
        CASE WHEN mod(position, 20) = 0 THEN 0 ELSE 20 END, 0,
        CASE WHEN mod(position, 20) = 0 THEN 'absent' ELSE 'live' END
    FROM efface.ledger WHERE position > %(head)s
    """,
    """
    INSERT INTO efface.acks (position, at, instance, removed, outcome)
    SELECT position, erased_at, i.id, records, CASE records WHEN 0 THEN 'skipped' ELSE 'purged' END
    FROM efface.requests, efface.instances i WHERE position > %(head)s AND role <> 'primary'
    """,
    """
    INSERT INTO efface.clocks (position, received, due, extended, law)
    SELECT position, at::date, at::date + 28, false, 'gdpr'
    FROM efface.ledger WHERE position > %(head)s AND mod(position, 4) = 0
    """,
    "SELECT efface.update_latency_histograms("
    "%(bounds)s::float8[], (%(head)s + %(count)s)::integer)",
)


class HttpClient:
    def __init__(self, stack: Stack) -> None:
        self._connection = HTTPConnection(urlsplit(get_local_url(stack.home) or "").netloc)
        token = stack.client.create_token("admin").token
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def send(self, method: str, path: str, body: bytes | None = None) -> str:
        self._connection.request(method, path, body, self._headers)
        response = self._connection.getresponse()
        text = response.read().decode()
        check_result(response.status == 200, f"200 from {path}, not {response.status}")
        return text

    def post(self, path: str, **body: object) -> Any:
        return json.loads(self.send("POST", path, json.dumps(body).encode()))

    def close(self) -> None:
        self._connection.close()


def run(bench: Bench) -> Iterator[Figure]:
    with bench.start_stack() as stack:
        with closing(HttpClient(stack)) as http:
            yield from _measure_overhead(bench, stack, http)
        yield from _measure_pages(bench, stack)


def _measure_overhead(bench: Bench, stack: Stack, http: HttpClient) -> Iterator[Figure]:
    client, people = stack.client, bench.corpus.generate_subjects(bench.select_size(60, 400))
    rows: list[Any] = [
        row | {"vector": row["vector"].tolist()} for row in bench.corpus.generate_rows(people, 5)
    ]
    stack.load_rows(rows)
    rows = rows[: bench.select_size(100, 1000)]

    def get_address(row: Any) -> dict[str, Any]:
        return {"scope": row["scope"], "key": row["key"]}

    def build_search_request(row: Any) -> dict[str, Any]:
        return {"scope": row["scope"], "query": build_query(row), "vector": row["vector"]}

    yield from _compare_latency(
        "a read",
        lambda row: client.read(**get_address(row)).value,
        lambda row: http.post("/v1/memories/read", **get_address(row))["value"],
        rows,
        lambda row, value: value == row["value"],
    )
    yield from _compare_latency(
        "a hybrid search, with a vector",
        lambda row: client.search(**build_search_request(row))[0].key,
        lambda row: http.post("/v1/search", **build_search_request(row))["hits"][0]["key"],
        rows,
        lambda row, key: key == row["key"],
    )
    yield from _compare_latency(
        "a write, with a vector",
        lambda row: client.write(**row),
        lambda row: http.post("/v1/memories", **row)["generation"],
        rows,
        lambda row, generation: client.read(**get_address(row)).generation == generation,
    )
    client.sync(timeout=600)
    yield from _compare_latency(
        "a forget, until erased",
        lambda person: client.forget_subject(person).records,
        lambda person: http.post("/v1/erasures", subject=person)["records"],
        people,
        lambda _, records: records == 5,
    )


def _compare_latency[T](
    name: str,
    call_library: Callable[[T], object],
    call_http: Callable[[T], object],
    items: Sequence[T],
    is_correct: Callable[[T, Any], object],
) -> Iterator[Figure]:
    seconds: tuple[list[float], list[float]] = [], []
    for turn, turn_items in enumerate(batched(items, _CALLS_PER_TURN, strict=False)):
        seconds[turn % 2].extend(
            sample_latency((call_library, call_http)[turn % 2], turn_items, is_correct).seconds
        )
    library_ms, http_ms = (Timings(durations[_CALLS_PER_TURN:]).median_ms for durations in seconds)
    note = f"{library_ms:.2f} ms by the library, {http_ms:.2f} ms by HTTP"
    yield Figure(
        f"What HTTP adds to {name}", http_ms - library_ms, "ms", at_most=MAX_OVERHEAD_MS, note=note
    )


def _measure_pages(bench: Bench, stack: Stack) -> Iterator[Figure]:
    client, count = stack.client, bench.select_size(10_000, 1_000_000)
    client.write("user:on-hold", "key", "kept", vector=bench.corpus.generate_vectors(1)[0].tolist())
    client.hold("on-hold", reason="LIT-1")
    held_request_id = client.forget_subject("on-hold", received="2020-01-31").id
    batch_id = client.forget_subjects(
        bench.corpus.generate_subjects(bench.select_size(50, 1000)), wait="scrubbed"
    ).id
    head = fill_ledger(stack, count)
    [latest_request] = activity.find_requests(
        client.session.database, _get_tenant_digest(stack), limit=1
    ).items

    pages = {
        "`/metrics`": ("/metrics", "efface_request_seconds_count"),
        "Dashboard: overview": ("/", f"{head:,}"),
        "Dashboard: requests": ("/requests", latest_request.id),
        "Dashboard: requests that are held": ("/requests?status=held", held_request_id),
        "Dashboard: requests of one case": (
            f"/requests?case={latest_request.case}",
            latest_request.id,
        ),
        "Dashboard: one request": (f"/requests/{latest_request.id}", "inverted_index"),
        "Dashboard: requests that are due": ("/due", held_request_id),
        "Dashboard: batches": ("/batches", batch_id),
        "Dashboard: one batch": (f"/batches/{batch_id}", batch_id),
        "Dashboard: holds": ("/holds", "LIT-1"),
        "API: status": ("/v1/status", f'"watermark":{head}'),
        "API: 200 receipts": ("/v1/erasures?limit=200", latest_request.id),
        "API: a filter that matches nothing": ("/v1/erasures?kind=forget_tenant", '"items":[]'),
    }
    with closing(HttpClient(stack)) as http:
        for name, page in pages.items():
            timings = sample_latency(
                lambda page: http.send("GET", page[0]),
                [page] * bench.select_size(5, 30),
                lambda page, text: page[1] in text,
                warm_up=2,
            )
            note = f"slowest {timings.max_ms:.0f} ms"
            yield Figure(
                f"{name}, with {count:,} requests", timings.median_ms, "ms", MAX_PAGE_MS, note=note
            )


def fill_ledger(stack: Stack, count: int) -> int:
    """Insert `count` finished requests, and return the ledger's new head."""
    head = stack.client.ticket()
    bounds = [float(bound) for bound in activity.LATENCY_BOUNDS]
    parameters = {
        "head": head,
        "count": count,
        "tenant": _get_tenant_digest(stack),
        "bounds": bounds,
    }
    with stack.client.session.database.open() as connection:
        with connection.transaction():
            for statement in _FILL_STATEMENTS:
                connection.execute(statement.encode(), parameters)
        connection.execute("VACUUM ANALYZE efface.ledger, efface.requests, efface.acks")
    erased_count = activity.get_total_histograms(stack.client.session.database)["erased"].requests
    [(request_count,)] = stack.fetch_rows("SELECT count(*) FROM efface.requests")
    check_result(
        math.isclose(erased_count, request_count, abs_tol=2),
        "every request but the held to be counted",
    )
    return head + count


def _get_tenant_digest(stack: Stack) -> str:
    return Digests(stack.client.session.secret, stack.client.tenant).tenant
