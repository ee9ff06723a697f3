"""Objects in the application's S3 bucket, with all their versions and unfinished uploads."""

import base64
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import batched, chain, islice

from efface_stores.connectors.key_patterns import KeyMatch, KeyMatcher
from efface_stores.connectors.s3_bucket import PAGE_SIZE, S3Bucket, S3Settings, Upload, Version
from efface_stores.connectors.shared_entries import find_held_entries, summarise_purge
from efface_stores.protocol import Connector, ExportedEntry, Purged, Residue, Selection, StoreError

_MAX_EXPORTED_BYTES = 16 * 2**20
_REMAINING_ERROR = "an object is there again after its deletion"
_MAX_SAMPLED_KEYS = 5000
_UNMATCHED_KEY_ERROR = (
    "no key in the bucket matches a pattern in `keys`, but a key contains this id: is the pattern "
    "misspelt, or does it lack a final /**?"
)


@dataclass
class _Listing:
    """What the bucket holds for a selection."""

    matches: dict[str, KeyMatch] = field(default_factory=dict)
    versions: dict[str, list[Version]] = field(default_factory=lambda: defaultdict(list))
    uploads: list[Upload] = field(default_factory=list)
    ambiguous_ids: dict[str, StoreError] = field(default_factory=dict)
    scanned_count: int = 0
    has_valid_key: bool = False
    """Whether any key matches a pattern, for any id."""

    def find_held_keys(self, selection: Selection) -> dict[str, StoreError]:
        stored_values = {key: match.stored_values for key, match in self.matches.items()}
        return find_held_entries(selection, stored_values)


@dataclass
class S3Objects(S3Settings, Connector):
    bucket: str
    keys: list[str]
    separator: str = "/"
    ids_hold_separator: bool = False
    scrub: bool = True
    """Whether certificates claim that no copy remains. A purge always deletes every version."""

    def __post_init__(self) -> None:
        if any(text.startswith(("/", "s3://")) for text in self.keys):
            raise ValueError("a pattern in `keys` must not start with / or s3://")
        self._matcher = KeyMatcher(self.keys, self.separator, self.ids_hold_separator)
        self._prefixes = _drop_nested(pattern.literal_prefix for pattern in self._matcher.patterns)
        self._bucket = S3Bucket(self.bucket, self)

    @property
    def scrubs(self) -> bool:
        return self.scrub

    def check(self) -> None:
        with self._bucket.translate_errors():
            for prefix in self._prefixes:
                self._bucket.call_api("list_object_versions", Prefix=prefix, MaxKeys=1)
                self._bucket.call_api("list_multipart_uploads", Prefix=prefix, MaxUploads=1)

    def count(self, selection: Selection) -> int:
        with self._bucket.translate_errors():
            listing = self._list_matches(selection, self._prefixes)
        for error in self._find_unmatched_ids(selection, listing).values():
            raise error
        return len(listing.matches) - len(listing.find_held_keys(selection))

    def purge(self, selection: Selection) -> Purged:
        with self._bucket.translate_errors():
            listing = self._list_matches(selection, self._prefixes)
            errors = listing.find_held_keys(selection)
            keys = listing.matches.keys() - errors.keys()
            for upload in listing.uploads:
                if upload.key in keys:
                    self._bucket.abort_upload(upload)
            failures = self._bucket.delete_versions(
                [version for key in keys for version in listing.versions[key]]
            )
            for key in failures:
                if any(version.is_latest and version.etag for version in listing.versions[key]):
                    # A delete marker hides the object until its versions can be deleted.
                    with suppress(StoreError), self._bucket.translate_errors():
                        self._bucket.call_api("delete_object", Key=key)
            remaining = self._list_matches(selection, self._plan_read_back(keys, listing))
        errors = dict.fromkeys(remaining.matches, StoreError(_REMAINING_ERROR)) | failures | errors
        ids_by_key = {
            key: match.ids for key, match in (listing.matches | remaining.matches).items()
        }
        unmatched_ids = self._find_unmatched_ids(selection, listing)
        return {**summarise_purge(ids_by_key, errors), **unmatched_ids, **listing.ambiguous_ids}

    def _find_unmatched_ids(self, selection: Selection, listing: _Listing) -> dict[str, StoreError]:
        """If the patterns match no key at all, return an error for each id that is in a key."""
        errors: dict[str, StoreError] = {}
        if listing.has_valid_key or not selection.ids:
            return errors
        for prefix in dict.fromkeys([*self._prefixes, ""]):
            # A policy may allow listing only under the patterns' prefixes.
            with suppress(StoreError), self._bucket.translate_errors():
                for version in islice(self._bucket.iter_versions(prefix), _MAX_SAMPLED_KEYS):
                    segments = version.key.split(self.separator)
                    segments.append(posixpath.splitext(segments[-1])[0])
                    ids = filter(None, map(selection.match, segments))
                    errors |= dict.fromkeys(ids, StoreError(_UNMATCHED_KEY_ERROR))
        return errors

    def _plan_read_back(self, keys: Iterable[str], listing: _Listing) -> list[str]:
        """Return the prefixes that cover `keys` in the fewest requests."""
        id_prefixes = _drop_nested(
            key[: min(parse.end for parse in self._matcher.parse_key(key))] for key in keys
        )
        page_count = len(self._prefixes) + listing.scanned_count // PAGE_SIZE
        return id_prefixes if len(id_prefixes) <= page_count else self._prefixes

    def _list_matches(self, selection: Selection, prefixes: list[str]) -> _Listing:
        listing = _Listing()
        for item in self._iter_items(prefixes if selection.ids else []):
            listing.scanned_count += 1
            match = self._matcher.match_key(item.key, selection)
            listing.ambiguous_ids |= match.errors
            # `users/{id}` parses `users/7/photo` as the id `7/photo`, which is no evidence.
            listing.has_valid_key = listing.has_valid_key or any(
                match.ids or self.ids_hold_separator or self.separator not in stored
                for stored in match.stored_values
            )
            if not match.ids:
                continue
            listing.matches[item.key] = match
            if isinstance(item, Upload):
                listing.uploads.append(item)
            else:
                listing.versions[item.key].append(item)
        return listing

    def _iter_items(self, prefixes: list[str]) -> Iterator[Upload | Version]:
        """List uploads first: one that completes meanwhile is then listed as a version."""
        for prefix in prefixes:
            yield from chain(self._bucket.iter_uploads(prefix), self._bucket.iter_versions(prefix))

    def export(self, selection: Selection) -> Iterator[ExportedEntry]:
        with self._bucket.translate_errors():
            listing = self._list_matches(selection, self._prefixes)
            for key in sorted(listing.matches):
                is_shared = any(
                    parse.is_exact
                    and selection.match(parse.stored) is None
                    and not any(map(parse.conflicts_with, self._matcher.parse_key(key)))
                    for parse in self._matcher.parse_key(key)
                )
                data = {"key": key, "versions": self._read_versions(listing.versions[key])}
                yield ExportedEntry(self.bucket, data, is_shared)
        for error in (
            self._find_unmatched_ids(selection, listing) | listing.ambiguous_ids
        ).values():
            raise error

    def _read_versions(self, versions: list[Version]) -> list[dict[str, object]]:
        """Describe each version, with its content while one key's total is within the limit."""
        descriptions, byte_budget = [], _MAX_EXPORTED_BYTES
        for version in filter(lambda version: version.etag, versions):
            description: dict[str, object] = {
                "version_id": version.version_id,
                "is_current": version.is_latest,
                "size": version.size,
            }
            descriptions.append(description)
            response = version.size <= byte_budget and self._bucket.call_optional_api(
                "get_object", {"InvalidObjectState"}, Key=version.key, VersionId=version.version_id
            )
            if not response:
                description["omitted"] = "archived, or over the limit of 16 MiB for one key"
                continue
            byte_budget -= version.size
            with closing(response["Body"]) as body:
                content = body.read()
            description["last_modified"] = response["LastModified"].isoformat()
            description["content_type"] = response.get("ContentType")
            description["metadata"] = response.get("Metadata", {})
            try:
                description["text"] = content.decode()
            except UnicodeDecodeError:
                description["base64"] = base64.b64encode(content).decode()
        return descriptions

    def iter_ids(self) -> Iterator[list[str]]:
        with self._bucket.translate_errors():
            for items in batched(self._iter_items(self._prefixes), PAGE_SIZE, strict=False):
                yield [
                    parse.stored for item in items for parse in self._matcher.parse_key(item.key)
                ]

    def find_scrub_obstacles(self) -> list[Residue]:
        with self._bucket.translate_errors():
            return self._bucket.find_object_lock() + self.remove_bytes(again=False)

    def remove_bytes(self, *, again: bool) -> list[Residue]:
        """The purge has already deleted every version, and verified that by listing them."""
        return self._bucket.find_replication(self._prefixes) if self.scrub else []

    def close(self) -> None:
        self._bucket.close()


def _drop_nested(prefixes: Iterable[str]) -> list[str]:
    """Return `prefixes` without those that start with another of them."""
    outermost: list[str] = []
    for prefix in sorted(prefixes):
        if not outermost or not prefix.startswith(outermost[-1]):
            outermost.append(prefix)
    return outermost
