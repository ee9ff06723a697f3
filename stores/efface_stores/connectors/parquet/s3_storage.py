"""A Parquet object, or those under a prefix, in S3."""

import io
import tempfile
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from itertools import islice
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import urlencode

from efface_stores.connectors.parquet.storage import (
    TABLE_MARKERS,
    StoredFile,
    Writer,
    refuse_table_file,
)
from efface_stores.connectors.s3_bucket import S3Bucket, Version
from efface_stores.protocol import Residue, StoreError

_MAX_OBJECT_BYTES = 5 * 2**30
_BUFFER_BYTES = 2**18
_KEPT_HEADERS = (
    "BucketKeyEnabled",
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Metadata",
    "ObjectLockLegalHoldStatus",
    "SSEKMSKeyId",
    "ServerSideEncryption",
    "StorageClass",
)
_GRANT_HEADERS = {
    "FULL_CONTROL": "GrantFullControl",
    "READ": "GrantRead",
    "READ_ACP": "GrantReadACP",
    "WRITE_ACP": "GrantWriteACP",
}


class _ObjectReader(io.RawIOBase):
    """Reads one version by ranges, so that no copy of it reaches the worker's disk."""

    def __init__(self, bucket: S3Bucket, key: str, file: StoredFile) -> None:
        self._bucket, self._size, self._position = bucket, file.size, 0
        self._arguments = {"Key": key, "IfMatch": file.version}
        if file.version_id != "null" or not file.is_current:
            self._arguments["VersionId"] = file.version_id

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        end = min(self._position + len(view), self._size)
        if end <= self._position:
            return 0
        byte_range = f"bytes={self._position}-{end - 1}"
        response = self._bucket.call_api("get_object", Range=byte_range, **self._arguments)
        with closing(response["Body"]) as body:
            content = body.read()
        view[: len(content)] = content
        self._position += len(content)
        return len(content)


class S3Storage:
    def __init__(self, bucket: S3Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._prefix = f"{key}/" if key else ""
        self._purged_at: datetime | None = None

    @contextmanager
    def open_session(self, *, exclusive: bool = False) -> Iterator[None]:
        with self._bucket.translate_errors():
            self._refuse_enclosing_dataset()
            yield
        if exclusive:
            self._purged_at = datetime.now(UTC)

    def _refuse_enclosing_dataset(self) -> None:
        for parent in PurePosixPath(self._key).parents:
            prefix = f"{parent}/" if parent.name else ""
            for marker in (*(f"{name}/" for name in TABLE_MARKERS), "metadata/", "_metadata"):
                # A role may be limited to the connected prefix.
                response = self._bucket.call_optional_api(
                    "list_objects_v2", {"AccessDenied"}, Prefix=prefix + marker, Delimiter="/"
                )
                names = [item["Key"] for item in response.get("Contents", ())]
                names += [item["Prefix"] for item in response.get("CommonPrefixes", ())]
                for name in names:
                    refuse_table_file(name)
                if f"{prefix}_metadata" in names:
                    raise StoreError("a `_metadata` file above `path` lists it: connect its prefix")

    def _get_name(self, key: str) -> str | None:
        """Return the name of `key` in the dataset, or None if it is outside the dataset."""
        if key == self._key:
            return ""
        if key == self._prefix:
            return "/"  # The directory marker.
        return key.removeprefix(self._prefix) if key.startswith(self._prefix) else None

    def _get_key(self, file: StoredFile) -> str:
        return self._prefix + file.name if file.name else self._key

    def iter_files(self) -> Iterator[StoredFile]:
        is_empty = True
        for version in self._bucket.iter_versions(self._key):
            if (name := self._get_name(version.key)) is not None:
                is_empty = False
                is_current = version.is_latest and version.etag is not None
                if is_current:
                    refuse_table_file(version.key)
                etag = version.etag or ""
                yield StoredFile(name, version.size, etag, is_current, version.version_id)
        if is_empty and self._key:
            raise StoreError("there is no object at or under `path`: is it misspelt?")

    @contextmanager
    def open_file(self, file: StoredFile) -> Iterator[IO[bytes]]:
        reader = _ObjectReader(self._bucket, self._get_key(file), file)
        with io.BufferedReader(reader, _BUFFER_BYTES) as stream:
            yield stream

    def check_replaceable(self, file: StoredFile) -> None:
        if file.size > _MAX_OBJECT_BYTES:
            raise StoreError("a Parquet object is larger than 5 GiB, the limit for a rewrite")

    def replace_file(self, file: StoredFile, write: Writer) -> None:
        self.check_replaceable(file)
        key = self._get_key(file)
        # The temporary file has no name, and holds only the rows that remain.
        with tempfile.TemporaryFile() as output:
            with self.open_file(file) as source:
                write(source, output)
            output.seek(0)
            attributes = self._get_attributes(key)
            self._bucket.call_api(
                "put_object", Key=key, Body=output, IfMatch=file.version, **attributes
            )

    def _get_attributes(self, key: str) -> dict[str, Any]:
        """Return the arguments of PutObject that keep the headers, tags and grants of `key`."""
        head = self._bucket.call_api("head_object", Key=key)
        attributes = {name: head[name] for name in _KEPT_HEADERS if head.get(name)}
        unsupported = {"NotImplemented"}
        tagging = self._bucket.call_optional_api("get_object_tagging", unsupported, Key=key)
        if tags := tagging.get("TagSet"):
            attributes["Tagging"] = urlencode({tag["Key"]: tag["Value"] for tag in tags})
        acl = self._bucket.call_optional_api("get_object_acl", unsupported, Key=key)
        if len(acl.get("Grants", ())) > 1:  # The first is the owner's default grant.
            for grant in acl["Grants"]:
                grantee, header = grant["Grantee"], _GRANT_HEADERS.get(grant["Permission"])
                value = f'uri="{grantee["URI"]}"' if "URI" in grantee else f'id="{grantee["ID"]}"'
                if header:
                    attributes[header] = ", ".join(filter(None, (attributes.get(header), value)))
        return attributes

    def delete_files(self, files: Sequence[StoredFile]) -> dict[str, StoreError]:
        names = {self._get_key(file): file.name for file in files}
        if self._prefix and self._would_become_empty(files):
            # A directory marker distinguishes the emptied prefix from a misspelt one.
            self._bucket.call_api("put_object", Key=self._prefix, Body=b"")
        errors = self._bucket.delete_versions(
            [
                # A delete marker goes last too, or a version that remains would become current.
                Version(
                    self._get_key(file),
                    file.version_id,
                    file.is_current or not file.version,
                    file.size,
                    file.version or None,
                )
                for file in files
            ]
        )
        return {names[key]: error for key, error in errors.items()}

    def _would_become_empty(self, files: Sequence[StoredFile]) -> bool:
        return bool(files) and set(files).issuperset(islice(self.iter_files(), len(files) + 1))

    def delete_leftovers(self, is_selected: Callable[[str], bool]) -> None:
        for upload in list(self._bucket.iter_uploads(self._prefix)):
            if is_selected(upload.key.removeprefix(self._prefix)):
                self._bucket.abort_upload(upload)

    def find_residue(self) -> list[Residue]:
        residue = self._bucket.find_replication([self._key])
        upload_count = sum(
            self._get_name(upload.key) is not None
            and (self._purged_at is None or upload.initiated_at <= self._purged_at)
            for upload in self._bucket.iter_uploads(self._key)
        )
        if upload_count:
            text = (
                f"{upload_count} unfinished multipart uploads under `path` cannot be read, and may "
                "hold erased rows. Abort them, or forget again after they complete"
            )
            residue.append(Residue(text, lasting=True))
        return residue

    def close(self) -> None:
        self._bucket.close()
