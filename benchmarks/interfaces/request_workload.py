"""The features around a request: mentions, batches, documents and the keyring's backup."""

import csv
import logging
from datetime import UTC, datetime
from functools import partial
from io import BytesIO

from pypdf import PdfReader

import efface
from benchmarks.helpers import Corpus, Stack, Timings
from benchmarks.interfaces.interface import GRACE_PERIOD, Interface
from benchmarks.interfaces.timer import Feature, FeatureTimer, Sizes
from efface_stores.keyring import KeyringReader

logging.getLogger("pypdf").setLevel(logging.ERROR)  # It warns about each embedded font.


class RequestWorkload(FeatureTimer):
    def __init__(self, stack: Stack, corpus: Corpus, sizes: Sizes, max_calls: int) -> None:
        super().__init__(stack, corpus, sizes, max_calls)
        self._start_date = datetime.now(UTC).date().isoformat()
        subjects = self._generate_batch_subjects()
        stack.load_rows(corpus.generate_rows(subjects, per_subject=1))
        self._batch_id = self._client.forget_subjects(subjects, wait="scrubbed").id
        author, self._mentioned_subject = corpus.generate_subjects(2)
        rows = corpus.generate_rows([author], per_subject=sizes.scope_records)
        for row in rows[: sizes.item_count]:
            row["value"] += f" Ask {self._mentioned_subject} first."
        stack.load_rows(rows)

    def get_features(self) -> dict[str, Feature]:
        item_count, record_count = f"{self._sizes.item_count:,}", f"{self._sizes.scope_records:,}"
        batch = f"a batch of {item_count} people"
        return {
            f"Find {item_count} mentions in {record_count} records": self._time_mentions,
            f"Results of {batch}, as CSV": self._time_results,
            f"Certify {batch}, as PDF": self._time_pdf_certificate,
            f"Report on {item_count} requests, as CSV": partial(self._time_report, "csv"),
            f"Report on {item_count} requests, as PDF": partial(self._time_report, "pdf"),
            f"Back up the keyring after {item_count} forgets": self._time_keyring_backup,
            f"Schedule {batch}": self._time_schedule,
            f"Cancel {batch}": self._time_cancel,
        }

    def _time_mentions(self, interface: Interface) -> Timings:
        return self._time_calls(
            interface.count_mentions,
            lambda: self._mentioned_subject,
            lambda _, count: count == self._sizes.item_count,
        )

    def _time_results(self, interface: Interface) -> Timings:
        return self._time_calls(
            interface.get_results_csv,
            lambda: self._batch_id,
            lambda _, data: self._has_line_for_each_subject(data),
        )

    def _time_pdf_certificate(self, interface: Interface) -> Timings:
        key = self._client.public_key()
        return self._time_calls(
            interface.get_pdf_certificate,
            lambda: self._batch_id,
            lambda batch_id, data: efface.verify(data, key)["id"] == batch_id,
        )

    def _time_report(self, format: str, interface: Interface) -> Timings:
        def is_correct(_: str, data: bytes) -> bool:
            if format == "csv":
                return self._has_line_for_each_subject(data)
            words = PdfReader(BytesIO(data)).pages[0].extract_text().split()
            return f"{self._sizes.item_count:,}" in words

        return self._time_calls(
            lambda to_date: interface.get_report(self._start_date, to_date, format),
            lambda: datetime.now(UTC).date().isoformat(),
            is_correct,
        )

    def _has_line_for_each_subject(self, data: bytes) -> bool:
        lines = csv.DictReader(data.decode("utf-8-sig").splitlines())
        return [line["records"] for line in lines] == ["1"] * self._sizes.item_count

    def _time_keyring_backup(self, interface: Interface) -> Timings:
        home = self._stack.home
        expected_entries = KeyringReader(home / "keyring").read_entries(0)
        return self._time_calls(
            interface.back_up_keyring,
            lambda: home.with_name(f"{home.name}-backup"),
            lambda directory, _: KeyringReader(directory).read_entries(0) == expected_entries,
        )

    def _time_schedule(self, interface: Interface) -> Timings:
        def is_correct(subjects: list[str], batch_id: str) -> bool:
            summary = self._client.batch(batch_id).summary()
            return (summary.status, summary.requests) == ("scheduled", len(subjects))

        return self._time_calls(interface.schedule_batch, self._generate_batch_subjects, is_correct)

    def _time_cancel(self, interface: Interface) -> Timings:
        def schedule_batch() -> str:
            subjects = self._generate_batch_subjects()
            return self._client.forget_subjects(subjects, grace_period=GRACE_PERIOD).id

        return self._time_calls(
            interface.cancel_batch, schedule_batch, lambda _, count: count == self._sizes.item_count
        )

    def _generate_batch_subjects(self) -> list[str]:
        return self._corpus.generate_subjects(self._sizes.item_count)
