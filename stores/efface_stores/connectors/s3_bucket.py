"""The versions, delete markers and multipart uploads in an S3 bucket."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple

from efface_stores.protocol import Residue, StoreError

PAGE_SIZE = 1000
"""S3's limit for one listing or bulk delete."""

_INVALID_IN_XML = re.compile("[\0-\x1f\ufffe\uffff]")
_NOT_CONFIGURED = {
    "ReplicationConfigurationNotFoundError",
    "ObjectLockConfigurationNotFoundError",
    "NotImplemented",
}
_OBJECT_LOCK_ERROR = (
    "S3 Object Lock protects a version of an object. It is deleted after its retention period "
    "ends and its S3 legal hold is removed"
)


class Version(NamedTuple):
    key: str
    version_id: str
    is_latest: bool
    size: int
    etag: str | None
    """None for a delete marker."""


class Upload(NamedTuple):
    key: str
    upload_id: str
    initiated_at: datetime


@dataclass(kw_only=True)
class S3Settings:
    """How to reach S3. boto3 takes an omitted value from its usual configuration."""

    endpoint_url: str | None = field(default=None, repr=False)
    region: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)


class S3Bucket:
    """Call its methods within `translate_errors`."""

    def __init__(self, name: str, settings: S3Settings) -> None:
        if (settings.access_key_id is None) != (settings.secret_access_key is None):
            raise ValueError("give both `access_key_id` and `secret_access_key`, or neither")
        import boto3  # Local Parquet files do not need the s3 extra.
        from botocore import config, exceptions

        self.name = name
        self._settings = settings
        self._session_class, self._exceptions = boto3.Session, exceptions
        self._config = config.Config(
            connect_timeout=5, read_timeout=60, retries={"mode": "standard"}
        )
        self._client: Any = None

    def call_api(self, operation: str, **arguments: Any) -> Any:
        return getattr(self._get_client(), operation)(Bucket=self.name, **arguments)

    def call_optional_api(self, operation: str, ignored_codes: set[str], **arguments: Any) -> Any:
        """Like `call_api`, but return {} for an error whose code is in `ignored_codes`."""
        try:
            return self.call_api(operation, **arguments)
        except self._exceptions.ClientError as error:
            if error.response["Error"].get("Code") not in ignored_codes:
                raise
            return {}

    def _get_client(self) -> Any:
        if self._client is None:
            settings = self._settings
            session = self._session_class(
                settings.access_key_id, settings.secret_access_key, region_name=settings.region
            )
            try:
                self._client = session.client(
                    "s3", endpoint_url=settings.endpoint_url, config=self._config
                )
            except ValueError:
                raise StoreError("`endpoint_url` or `region` is not valid") from None
        return self._client

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise StoreError in place of boto3's errors, which quote keys."""
        try:
            yield
        except self._exceptions.ClientError as error:
            code = error.response["Error"].get("Code")
            if code in ("PreconditionFailed", "ConditionalRequestConflict", "412"):
                raise StoreError("the application rewrote an object during the purge") from None
            raise StoreError(f"S3 refused {error.operation_name} on {self.name}: {code}") from None
        except self._exceptions.BotoCoreError as error:
            raise StoreError(f"the request to S3 failed: {type(error).__name__}") from None

    def _iter_pages(self, operation: str, prefix: str) -> Iterable[Any]:
        paginator = self._get_client().get_paginator(operation)
        pages: Iterable[Any] = paginator.paginate(
            Bucket=self.name, Prefix=prefix, PaginationConfig={"PageSize": PAGE_SIZE}
        )
        return pages

    def iter_versions(self, prefix: str) -> Iterator[Version]:
        for page in self._iter_pages("list_object_versions", prefix):
            for item in page.get("Versions", ()):
                version_id = item.get("VersionId") or "null"
                yield Version(item["Key"], version_id, item["IsLatest"], item["Size"], item["ETag"])
            for item in page.get("DeleteMarkers", ()):
                yield Version(item["Key"], item["VersionId"], item["IsLatest"], 0, None)

    def iter_uploads(self, prefix: str) -> Iterator[Upload]:
        for page in self._iter_pages("list_multipart_uploads", prefix):
            for item in page.get("Uploads", ()):
                yield Upload(item["Key"], item["UploadId"], item["Initiated"])

    def abort_upload(self, upload: Upload) -> None:
        self.call_optional_api(
            "abort_multipart_upload", {"NoSuchUpload"}, Key=upload.key, UploadId=upload.upload_id
        )

    def delete_versions(self, versions: Sequence[Version]) -> dict[str, StoreError]:
        """Delete `versions` permanently, and return an error for each key that keeps one.

        A key's latest version is deleted last, so that an older one never becomes current.
        """
        errors = self._delete_batch([version for version in versions if not version.is_latest])
        return errors | self._delete_batch(
            [version for version in versions if version.is_latest and version.key not in errors]
        )

    def _delete_batch(self, versions: Sequence[Version]) -> dict[str, StoreError]:
        failures, bulk_objects = [], []
        for version in versions:
            target = {"Key": version.key, "VersionId": version.version_id}
            if not _INVALID_IN_XML.search(version.key):
                bulk_objects.append(target)
                continue
            try:
                self.call_api("delete_object", **target)
            except self._exceptions.ClientError as error:
                failures.append(error.response["Error"] | target)
        for page in batched(bulk_objects, PAGE_SIZE, strict=False):
            response = self.call_api("delete_objects", Delete={"Objects": page, "Quiet": True})
            failures += response.get("Errors", ())  # The status is 200 even if every key failed.
        return {failure["Key"]: _make_delete_error(failure) for failure in failures}

    def find_replication(self, prefixes: Sequence[str]) -> list[Residue]:
        """Return the residue in buckets that receive copies of keys under `prefixes`."""
        try:
            with self.translate_errors():
                response = self.call_optional_api("get_bucket_replication", _NOT_CONFIGURED)
        except StoreError as error:
            if not str(error).endswith("AccessDenied"):
                raise
            text = f"{self.name} may be replicated. Grant s3:GetReplicationConfiguration"
            return [Residue(text, lasting=True)]
        destinations = set()
        # A disabled rule counts too: its earlier copies remain.
        for rule in response.get("ReplicationConfiguration", {}).get("Rules", ()):
            rule_filter = rule.get("Filter", rule)
            rule_prefix = rule_filter.get("And", rule_filter).get("Prefix", "")
            if any(p.startswith(rule_prefix) or rule_prefix.startswith(p) for p in prefixes):
                destinations.add(rule["Destination"]["Bucket"].rpartition(":")[2])
        return [
            Residue(
                f"S3 replication copies {self.name} to {destination}, and does not replicate the "
                "deletion of a version. Connect that bucket as a store too",
                lasting=True,
                external=True,
            )
            for destination in sorted(destinations)
        ]

    def find_object_lock(self) -> list[Residue]:
        """Return a warning if the bucket has Object Lock. A purge reports each locked version."""
        ignored_codes = {*_NOT_CONFIGURED, "AccessDenied"}
        response = self.call_optional_api("get_object_lock_configuration", ignored_codes)
        if response.get("ObjectLockConfiguration", {}).get("ObjectLockEnabled") != "Enabled":
            return []
        text = f"{self.name} has S3 Object Lock: a request stays open while a version is locked"
        return [Residue(text, lasting=True)]

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None


def _make_delete_error(failure: dict[str, str]) -> StoreError:
    if re.search("object lock|WORM", failure.get("Message") or "", re.IGNORECASE):
        return StoreError(_OBJECT_LOCK_ERROR)
    return StoreError(
        f"S3 refused to delete a version: {failure.get('Code')}. Check s3:DeleteObjectVersion, "
        "the bucket policy, MFA delete and Object Lock"
    )
