import csv
import io
from datetime import UTC, datetime, timedelta

from pypdf import PdfReader


def get_date(days_ago=0):
    return datetime.now(UTC).date() - timedelta(days=days_ago)


def count_pages(pdf):
    return len(PdfReader(io.BytesIO(pdf)).pages)


def extract_text(pdf):
    """Return the text of `pdf`, with each run of white space as one space."""
    pages = PdfReader(io.BytesIO(pdf)).pages
    return " ".join(word for page in pages for word in page.extract_text().split())


def parse_csv(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def read_report(memory, from_date=None, to_date=None):
    chunks = memory.stream_report(from_date or get_date(1), to_date or get_date(-1))
    return parse_csv(b"".join(chunks))


def read_report_text(memory, from_date=None, to_date=None):
    chunks = memory.stream_report(from_date or get_date(1), to_date or get_date(-1), "pdf")
    return extract_text(b"".join(chunks))
