"""The blocking client."""

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.interfaces.interface import (
    GRACE_PERIOD,
    STORE,
    Address,
    Filter,
    Interface,
    JsonRows,
)
from efface.batch_results import iter_results_csv


class Python(Interface):
    name = "Python"

    def write(self, key: str, value: str, sources: Sequence[Address] = ()) -> int:
        return self.stack.client.write(self.scope, key, value, sources=sources)

    def prepare_load(self, rows: JsonRows) -> Callable[[], int]:
        def load_rows() -> int:
            result = self.stack.client.write_many(rows)
            self.stack.client.sync()
            return result.written

        return load_rows

    def read(self, key: str) -> str:
        return self.stack.client.read(self.scope, key).value

    def search(self, query: str, scopes: Sequence[str], members: Filter = None) -> list[str]:
        return [hit.key for hit in self.stack.client.search(scopes, query, filter=members)]

    def replicate(self, key: str, to: str) -> int:
        return self.stack.client.replicate(self.scope, key, to=to)

    def preview(self, subject: str) -> int:
        return self.stack.client.preview(subject=subject).records

    def forget(self, subject: str, wait: str) -> tuple[str, str]:
        receipt = self.stack.client.forget_subject(subject, wait=wait)
        return receipt.id, receipt.status

    def export(self, subject: str) -> dict[str, Any]:
        return self.stack.client.export(subject)

    def get_certificate(self, request_id: str) -> str:
        return self.stack.client.certificate(request_id)

    def audit(self) -> list[Any]:
        return self.stack.client.audit().findings

    def count_mentions(self, subject: str) -> int:
        return self.stack.client.find_mentions(subject).records

    def schedule_batch(self, subjects: Sequence[str]) -> str:
        return self.stack.client.forget_subjects(subjects, grace_period=GRACE_PERIOD).id

    def cancel_batch(self, batch_id: str) -> int:
        return self.stack.client.cancel_batch(batch_id).cancelled

    def get_results_csv(self, batch_id: str) -> bytes:
        return "".join(iter_results_csv(self.stack.client.batch(batch_id).iter_results())).encode()

    def get_pdf_certificate(self, batch_id: str) -> bytes:
        return self.stack.client.render_certificate(batch_id)

    def get_report(self, from_date: str, to_date: str, format: str) -> bytes:
        return b"".join(self.stack.client.stream_report(from_date, to_date, format))

    def check_plan(self, store: str) -> bool:
        return self.stack.client.check_plans(store)[0].ok

    def preview_entries(self, subject: str) -> int | None:
        return self.stack.client.preview(subject=subject).connected[STORE].entries

    def reapply_forgets(self, max_people: int) -> list[str]:
        return self.stack.client.reapply(STORE, max_people=max_people).requests
