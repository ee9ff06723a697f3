"""Loading the home that the release wrote, and comparing it with what the release returned."""

import json
import tarfile
from functools import cache
from pathlib import Path

import faiss
import msgspec
import psycopg
import pytest
from harness import Stack
from whoosh import index

import efface

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "expectations.json").read_text())
_DUMP_NAME = "database.sql"


def extract_home(home):
    """Return an unstarted stack with the released files, and no database."""
    with tarfile.open(FIXTURES / "home.tar.xz") as archive:
        members = [member for member in archive if member.name != _DUMP_NAME]
        archive.extractall(home, members, filter="tar")
    settings = (home / "efface.toml").read_text()
    embedders = "word_embedder:WordEmbedder", "compatibility.recording_embedder:RecordingEmbedder"
    return Stack(home, settings.replace(*embedders))


@cache
def _read_dump():
    with tarfile.open(FIXTURES / "home.tar.xz") as archive:
        return archive.extractfile(_DUMP_NAME).read()


def load_dump(database_url):
    with psycopg.connect(database_url) as connection:
        connection.execute(_read_dump())


def select_fields(actual, expected):
    """Return `actual` as JSON values, without the fields that the release did not have."""
    actual = json.loads(msgspec.json.encode(actual))
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: select_fields(actual[name], expected[name]) for name in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_fields, actual, expected, strict=True))
    return actual


def assert_matches(actual, expected):
    assert select_fields(actual, expected) == expected


def find_connected_stores(stack, address):
    """Return the names of the connected stores whose own files have an entry for `address`."""
    with index.open_dir(stack.home / "application/contacts").searcher() as searcher:
        addresses = {document["email"] for document in searcher.documents()}
    chunks = faiss.read_index(str(stack.home / "application/chunks.faiss"))
    references = faiss.vector_to_array(chunks.id_map)
    has_entry = {
        "contacts": address in addresses,
        "chunks": EXPECTED["references"][address] in references,
    }
    return {name for name in has_entry if has_entry[name]}


def assert_erased(stack, client, address):
    """Assert that `address` is gone from the shop's stores, and that another customer is not."""
    with pytest.raises(efface.MemoryForgotten):
        client.read(f"user:{address}", "plan")
    assert find_connected_stores(stack, address) == set()
    assert find_connected_stores(stack, "ana@example.com") == {"contacts", "chunks"}
    assert client.read("user:ana@example.com", "plan").value == "Annual plan"


def assert_records_match(client):
    for entry in EXPECTED["records"]:
        record = client.for_tenant(entry["tenant"]).read(entry["scope"], entry["key"])
        assert_matches(record, entry["record"])
