"""Searches for byte strings in every location that a local stack writes to.

It finds plaintext only. Postgres holds records as ciphertext, so the absence of a match there does
not show that a record's key is destroyed.
"""

import base64
import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import kombu
import psutil

from efface.local.state import list_processes
from efface_registry.config.settings import Settings, load_settings
from efface_stores.keyword.analysis import Analyzer
from efface_stores.keyword.inverted_index import read_lexicon
from efface_workers.instances.directory import get_data_directory
from efface_workers.instances.store_names import INVERTED_INDEX

_LEXICON = "Whoosh lexicon"
_BLOCK_BYTES = 16 * 1024 * 1024
_MAX_LISTING_COUNT = 5
_TRANSPORT_OPTIONS = {"socket_timeout": 10, "socket_connect_timeout": 5, "max_retries": 0}


def scan_home(home: Path, needles: Collection[bytes]) -> dict[bytes, Counter[str]]:
    """Return the number of occurrences of each of `needles` in `home`, by location type.

    A needle that is one word also matches its folded and stemmed form in the keyword index.
    An empty result is evidence only for the location types in which a scan before the forget
    found the same needles.
    """
    matches: dict[bytes, Counter[str]] = {needle: Counter() for needle in needles}
    settings = load_settings(home)
    terms = _get_index_terms(needles, settings.language)
    for location, data in read_contents(settings, max(map(len, [*needles, *terms.values()]))):
        is_index = location == _LEXICON or location.startswith(INVERTED_INDEX)
        for needle, location_counts in matches.items():
            count = data.count(needle)
            if is_index and needle in terms:
                count = max(count, data.count(terms[needle]))
            if count:
                location_counts[location] += count
    return matches


def _get_index_terms(needles: Collection[bytes], language: str) -> dict[bytes, bytes]:
    """Return the keyword index's term for each of `needles` that is one word."""
    analyzer = Analyzer(language)
    words = {needle: needle.decode(errors="replace") for needle in needles}
    terms = {needle: analyzer.encode_text(word) for needle, word in words.items() if word.isalnum()}
    # The longest of several: an unspaced script also gives single characters.
    return {needle: max(terms[needle].split(), key=len) for needle in terms if terms[needle]}


def read_contents(settings: Settings, overlap: int) -> Iterator[tuple[str, bytes]]:
    """Yield (location type, bytes). Consecutive blocks of a file share `overlap` bytes."""
    for location, path in _iterate_files(settings.home):
        with suppress(FileNotFoundError), path.open("rb") as file:
            tail = b""
            while block := file.read(_BLOCK_BYTES):
                yield location, tail + block
                tail = block[-overlap:]
    for instance in settings.get_store_directory("").glob(f"{INVERTED_INDEX}*"):
        yield _LEXICON, "\n".join(read_lexicon(get_data_directory(instance))).encode()
    for message in _read_broker_contents(settings):
        yield "broker", message


def _iterate_files(home: Path) -> Iterator[tuple[str, Path]]:
    """Yield each file once, and list `home` again for files that appeared during the scan.

    A concurrent scrub or merge moves surviving bytes to a new file, which starts empty.
    """
    seen_paths: set[Path] = set()
    for _ in range(_MAX_LISTING_COUNT):
        previous_count = len(seen_paths)
        for location, path in (*_list_files(home), *_list_deleted_open_files(home)):
            with suppress(FileNotFoundError):
                if path not in seen_paths and path.stat().st_size:
                    seen_paths.add(path)
                    yield location, path
        if len(seen_paths) == previous_count:
            return


def _list_files(home: Path) -> Iterator[tuple[str, Path]]:
    for path in home.rglob("*"):
        if path.is_file():
            match path.relative_to(home).parts:
                case ["postgres", *rest]:
                    yield "Postgres WAL" if "pg_wal" in rest else "Postgres tables", path
                case ["stores", store, *_]:
                    yield f"{store} files", path
                case _:
                    yield "other files", path


def _list_deleted_open_files(home: Path) -> Iterator[tuple[str, Path]]:
    """Yield deleted files that are still open, and so keep their disk blocks. Linux only."""
    for pid in list_processes(home).values():
        with suppress(psutil.Error):
            for process in (psutil.Process(pid), *psutil.Process(pid).children()):
                for link in Path(f"/proc/{process.pid}/fd").glob("*"):
                    with suppress(OSError):
                        if str(link.readlink()).endswith(" (deleted)") and link.is_file():
                            yield "deleted files still open", link


def _read_broker_contents(settings: Settings) -> Iterator[bytes]:
    with kombu.Connection(settings.broker_url, transport_options=_TRANSPORT_OPTIONS) as connection:
        if connection.transport.driver_type != "redis":
            return  # Its queues cannot be read without consuming them.
        redis = connection.default_channel.client
        for key in redis.scan_iter():
            yield key + (redis.dump(key) or b"")
            if redis.type(key) == b"list":
                for message in redis.lrange(key, 0, -1):
                    yield message + base64.b64decode(json.loads(message)["body"])
