"""An export shows one snapshot, although it is read in pages."""

import json

import pytest

import efface
from efface.client.exports import ExportStream


@pytest.fixture(autouse=True)
def records(mem):
    mem.write("user:ana", "diet", "peanuts", ttl=3600)
    mem.write("user:ana", "city", {"name": "Łódź\n", "visits": [1, 2]})
    mem.write("user:ben", "diet", "vegan")


def test_writes_after_the_start_are_not_in_the_export(mem):
    mem.hold("ana", reason="LIT-1")  # Keeps the overwritten version from being purged meanwhile.
    expected = mem.export("ana")["records"]
    stream = ExportStream(mem, "ana")
    mem.write("user:ana", "diet", "walnuts")
    mem.write("user:ana", "new", "later")
    assert json.loads("".join(stream.iter_json()))["records"] == expected
    mem.release("ana", reason="LIT-1")


def test_a_stream_fails_if_one_of_its_records_is_forgotten(mem):
    stream = ExportStream(mem, "ana")
    mem.forget("user:ana", "diet", wait="fenced")
    with pytest.raises(efface.Unavailable, match="export again"):
        list(stream.iter_json())


def test_export_restarts_if_one_of_its_records_is_forgotten(mem, monkeypatch):
    read_document = ExportStream.read_document

    def forget_and_read(stream):
        mem.forget("user:ana", "diet", wait="fenced")
        return read_document(stream)

    monkeypatch.setattr(ExportStream, "read_document", forget_and_read)
    assert [record["key"] for record in mem.export("ana")["records"]] == ["city"]
    assert [record["value"] for record in mem.export("ben")["records"]] == ["vegan"]
