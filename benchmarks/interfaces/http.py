"""The stack's own HTTP service, over a keep-alive connection."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any

import httpx2

from benchmarks.interfaces.interface import (
    GRACE_PERIOD,
    STORE,
    Address,
    Filter,
    Interface,
    JsonRows,
)
from efface.local.state import get_local_url

_ROWS_PER_CALL = 1000


class Http(Interface):
    name = "HTTP"

    @contextmanager
    def connect(self) -> Iterator[None]:
        with httpx2.Client(
            base_url=f"{get_local_url(self.stack.home)}/v1",
            headers={"Authorization": f"Bearer {self.stack.client.create_token('admin').token}"},
            timeout=120,
            trust_env=False,
        ) as self._client:
            yield

    def _get(self, path: str) -> bytes:
        return self._client.get(path).raise_for_status().content

    def _post(self, path: str, **body: object) -> Any:
        response = self._client.post(path, json=body).raise_for_status()
        return response.content and response.json()

    def write(self, key: str, value: str, sources: Sequence[Address] = ()) -> int:
        written = self._post("memories", scope=self.scope, key=key, value=value, sources=sources)
        return written["generation"]

    def prepare_load(self, rows: JsonRows) -> Callable[[], int]:
        def load_rows() -> int:
            batches = batched(rows, _ROWS_PER_CALL, strict=False)
            written = sum(self._post("memories/batch", rows=batch)["written"] for batch in batches)
            self._post("sync")
            return written

        return load_rows

    def read(self, key: str) -> str:
        return self._post("memories/read", scope=self.scope, key=key)["value"]

    def search(self, query: str, scopes: Sequence[str], members: Filter = None) -> list[str]:
        hits = self._post("search", scope=scopes, query=query, filter=members)["hits"]
        return [hit["key"] for hit in hits]

    def replicate(self, key: str, to: str) -> int:
        return self._post("memories/replicate", scope=self.scope, key=key, to=to)["generation"]

    def preview(self, subject: str) -> int:
        return self._post("erasures/preview", subject=subject)["records"]

    def forget(self, subject: str, wait: str) -> tuple[str, str]:
        receipt = self._post("erasures", subject=subject, wait=wait)
        return receipt["id"], receipt["status"]

    def export(self, subject: str) -> dict[str, Any]:
        return self._post("export", subject=subject)

    def get_certificate(self, request_id: str) -> str:
        return self._get(f"erasures/{request_id}/certificate").decode()

    def count_mentions(self, subject: str) -> int:
        return self._post("mentions", subject=subject)["records"]

    def schedule_batch(self, subjects: Sequence[str]) -> str:
        return self._post("batches", ids=subjects, grace_period=GRACE_PERIOD)["id"]

    def cancel_batch(self, batch_id: str) -> int:
        return self._post(f"batches/{batch_id}/cancel")["cancelled"]

    def get_results_csv(self, batch_id: str) -> bytes:
        return self._get(f"batches/{batch_id}/results.csv")

    def get_pdf_certificate(self, batch_id: str) -> bytes:
        return self._get(f"batches/{batch_id}/certificate.pdf")

    def get_report(self, from_date: str, to_date: str, format: str) -> bytes:
        return self._get(f"report.{format}?from={from_date}&to={to_date}")

    def check_plan(self, store: str) -> bool:
        return self._post("stores/check-plans", store=store)["ok"]

    def preview_entries(self, subject: str) -> int | None:
        return self._post("erasures/preview", subject=subject)["connected"][STORE]["entries"]

    def reapply_forgets(self, max_people: int) -> list[str]:
        result = self._post("stores/reapply", store=STORE, max_people=max_people, wait="erased")
        return result["requests"]
