"""Timed and verified client calls that several suites share."""

from collections.abc import Iterable

import efface
from benchmarks.helpers.bench import Stack
from benchmarks.helpers.corpus import RECORDS_PER_SUBJECT, Row, build_query
from benchmarks.helpers.timing import Timings, sample_latency


def is_expected_receipt(receipt: efface.Receipt, record_count: int, stage: str = "erased") -> bool:
    return receipt.has_reached(stage) and receipt.records == record_count and not receipt.replayed


def time_forgets(stack: Stack, subjects: Iterable[str], *, warm_up: int = 1) -> Timings:
    return sample_latency(
        stack.client.forget_subject,
        subjects,
        lambda _, receipt: is_expected_receipt(receipt, RECORDS_PER_SUBJECT),
        warm_up=warm_up,
    )


def time_scrubs(
    stack: Stack, subjects: Iterable[str], record_count: int = RECORDS_PER_SUBJECT
) -> Timings:
    """Time forgets until `scrubbed`, each starting with no other request to scrub."""
    stack.wait_until_scrubbed(force=True)
    return sample_latency(
        lambda subject: stack.client.forget_subject(subject, wait="scrubbed", timeout=600),
        subjects,
        lambda _, receipt: (
            is_expected_receipt(receipt, record_count, "scrubbed") and not receipt.residue
        ),
    )


def time_reads(stack: Stack, rows: Iterable[Row]) -> Timings:
    return sample_latency(
        lambda row: stack.client.read(row["scope"], row["key"]),
        rows,
        lambda row, record: record.value == row["value"],
    )


def time_searches(stack: Stack, rows: Iterable[Row], mode: str = "hybrid") -> Timings:
    """Time a search for each of `rows`, whose scopes must have at least ten records."""
    return sample_latency(
        lambda row: stack.client.search(
            row["scope"], build_query(row), vector=row["vector"], mode=mode
        ),
        rows,
        lambda row, hits: hits[0].key == row["key"] and (mode == "keyword" or len(hits) == 10),
        budget_seconds=5,
        warm_up=1,
    )
