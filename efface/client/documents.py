"""Readable certificates, and reports of a period."""

import os
from collections.abc import Iterator
from datetime import UTC, date, datetime
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from efface.client.audits import AuditOperations
from efface_registry.config import keys
from efface_registry.errors import InvalidInput
from efface_registry.filesystem import replace_file

if TYPE_CHECKING:
    from efface.documents.period import Period

type ReportFormat = Literal["csv", "pdf"]

_FORMATS_BY_SUFFIX: dict[str, ReportFormat] = {".csv": "csv", ".pdf": "pdf"}


class DocumentOperations(AuditOperations):
    def render_certificate(self, id: str) -> bytes:
        """Return the certificate of the request or batch `id` as a one-page PDF in plain language.

        The PDF carries the JWS, and `efface.verify` takes it. Raises the errors of `certificate`.
        """
        certificate = self.certificate(id)
        from efface.documents.certificate_pdf import render_certificate

        return render_certificate(certificate, keys.read_signing_key(self.session.settings))

    def stream_report(
        self, from_date: date | str, to_date: date | str, format: ReportFormat = "csv"
    ) -> Iterator[bytes]:
        """Return the chunks of a report on this tenant's requests, in constant memory.

        It covers those submitted from `from_date` to `to_date`, both included, in UTC. The `format`
        `csv` has a line for each request, and `pdf` has totals. A chunk may be empty. Raises
        InvalidInput for an invalid date or format, or if `from_date` is after `to_date`.
        """
        from efface.documents.period import parse_period

        period = parse_period(from_date, to_date)
        if format not in _FORMATS_BY_SUFFIX.values():
            raise InvalidInput("format must be csv or pdf")
        self._require_known_tenant()
        return self._iter_report_csv(period) if format == "csv" else self._iter_report_pdf(period)

    def write_report(
        self, from_date: date | str, to_date: date | str, path: str | os.PathLike[str]
    ) -> None:
        """Write the report of `stream_report` to `path`, whose suffix is `.csv` or `.pdf`.

        The file is replaced atomically, so an error leaves `path` unchanged. Raises InvalidInput
        for another suffix, and OSError if the file cannot be written.
        """
        if (format := _FORMATS_BY_SUFFIX.get(Path(path).suffix.lower())) is None:
            raise InvalidInput("The report's file name must end in .csv or .pdf")
        replace_file(Path(path), self.stream_report(from_date, to_date, format))

    def _iter_report_csv(self, period: Period) -> Iterator[bytes]:
        from efface.documents.report_csv import iter_report_csv
        from efface_registry.repositories.reports import iter_requests

        requests = iter_requests(self._database, self._digests.tenant, period.start, period.end)
        return iter_report_csv(requests, datetime.now(UTC).date())

    def _iter_report_pdf(self, period: Period) -> Iterator[bytes]:
        from efface.documents.report_pdf import render_report
        from efface.documents.report_summary import MAX_LISTED, ReportSummary
        from efface_registry.repositories import reports

        database, tenant, issued_at = self._database, self._digests.tenant, datetime.now(UTC)
        summary = ReportSummary(issued_at.date())
        requests = reports.iter_requests(database, tenant, period.start, period.end)
        for page in batched(requests, reports.PAGE_SIZE, strict=False):
            for request in page:
                summary.add_request(request)
            yield b""  # Lets the caller cancel, or run other work on this thread.
        holds = reports.count_holds(database, tenant, period.start, period.end, MAX_LISTED)
        earlier_open_count = reports.count_earlier_open_requests(database, tenant, period.start)
        yield render_report(self.tenant, period, issued_at, summary, holds, earlier_open_count)
