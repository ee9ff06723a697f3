import io
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from efface.request_files import Options, limits, read_requests
from efface_registry.errors import InvalidInput

ANA, BO = "ana@example.com", "bo@example.com"


def read_file(content, name=None, **options):
    data = content.encode() if isinstance(content, str) else content
    return read_requests(data, name, Options(**options))


class TestLimits:
    @pytest.mark.parametrize(
        ("fragment", "times", "limit"),
        [
            (b"a\n", limits.MAX_LINES + 1, "lines"),
            (b"a", limits.MAX_LINE_CHARACTERS + 1, "characters on a line"),
            (b"a@b.c,", limits.MAX_COLUMNS + 1, "columns"),
        ],
    )
    def test_a_file_past_a_limit_is_refused(self, fragment, times, limit):
        with pytest.raises(InvalidInput, match=f"past the limit of [\\d,]+ {limit}"):
            read_file(fragment * times)

    def test_a_stream_is_not_read_past_the_limit(self, monkeypatch):
        monkeypatch.setattr("efface.request_files.reader.MAX_BYTES", 10)
        stream = io.BytesIO(b"a\n" * 100)
        with pytest.raises(InvalidInput, match="10 bytes"):
            read_requests(stream)
        assert stream.tell() == 11

    def test_heavy_readers_are_imported_only_when_needed(self):
        script = "import sys, efface.request_files; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
        assert not {"chardet", "python_calamine"} & set(loaded)

    FRAGMENTS = (*',,;\t"\n\n\n {}7é\0', "email", "status", "scope", "key", "date", ANA, "1/2/27")

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
    def test_any_text_is_either_classified_in_order_or_refused_without_quoting_an_id(self, content):
        try:
            numbers, message = [row.row for row in read_file(content).rows], ""
        except InvalidInput as error:
            numbers, message = [], str(error)
        assert numbers == sorted(set(numbers))
        assert ANA not in message
