"""Detect a file's encoding and decode its lines."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

from efface.request_files.limits import MAX_LINE_CHARACTERS, MAX_LINES, check_limit
from efface.request_files.options import Options
from efface_registry.errors import InvalidInput

_UNAMBIGUOUS_ENCODINGS = ("ascii", "utf-8", "utf-16", "utf-32")
_FENCES_AND_LEADING_COMMENTS = re.compile(r"\A(?:\s*(?://|#).*)+|^```.*", re.MULTILINE)


class TextSource:
    def __init__(self, data: bytes, options: Options) -> None:
        import chardet

        check_limit(max(data.count(b"\n"), data.count(b"\r")), MAX_LINES, "lines")
        # UTF-7 would turn the "+" of an address into other letters.
        encoding = options.encoding or chardet.detect(
            data, max_bytes=len(data) + 1, prefer_superset=False, exclude_encodings=["utf-7"]
        ).get("encoding")
        try:
            self._encoding = codecs.lookup(encoding or "").name
            "".encode(self._encoding)  # Some codecs, such as base64, are not for text.
        except LookupError, ValueError:
            raise InvalidInput(
                "The file is not xlsx, nor text in an encoding that Efface knows. It may be "
                "binary or hold NUL bytes. Save it as UTF-8, or name one with --encoding."
            ) from None
        self._data = data
        self.byte_count = len(data)
        is_certain = options.encoding or self._encoding.startswith(_UNAMBIGUOUS_ENCODINGS)
        self.guessed_encoding = None if is_certain else self._encoding

    def read_lines(self) -> Iterator[str]:
        """Yield each line with its terminator. A Markdown code fence becomes an empty line."""
        with self._open_stream() as stream:
            while line := stream.readline(MAX_LINE_CHARACTERS + 1):
                check_limit(len(line), MAX_LINE_CHARACTERS, "characters on a line")
                # Files that were joined have a byte-order mark in the middle too.
                yield "\n" if line.startswith("```") else line.removeprefix("\ufeff")

    def read(self, max_characters: int) -> str:
        """Return the start of the text, without code fences, or leading comments and blanks."""
        with self._open_stream() as stream:
            start = stream.read(max_characters).removeprefix("\ufeff")
        return _FENCES_AND_LEADING_COMMENTS.sub("", start).lstrip()

    @contextmanager
    def _open_stream(self) -> Iterator[io.TextIOWrapper]:
        try:
            yield io.TextIOWrapper(io.BytesIO(self._data), self._encoding, newline="")
        except UnicodeError:
            raise InvalidInput(
                f"The file is not valid {self._encoding}. Name its encoding with --encoding."
            ) from None
