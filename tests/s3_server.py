"""An S3 server on loopback. Import the `s3_server` fixture into a test module or a conftest."""

import logging
import uuid
from contextlib import contextmanager

import boto3
import pytest
from moto.server import ThreadedMotoServer

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}
"""Keeps boto3 away from the developer's credentials and from the instance metadata service."""


class S3Server:
    def __init__(self, endpoint_url):
        self.endpoint_url = endpoint_url
        self.settings = {
            "endpoint_url": endpoint_url,
            "region": "us-east-1",
            "access_key_id": "testing",
            "secret_access_key": "testing",
        }
        """The connection settings of an `s3` or `parquet` store."""
        self.client = boto3.Session("testing", "testing", region_name="us-east-1").client(
            "s3", endpoint_url=endpoint_url
        )

    def format_settings(self):
        """Return `settings` as lines of TOML."""
        return "".join(f'{name} = "{value}"\n' for name, value in self.settings.items())

    def create_bucket(self, *, versioned=True, object_lock=False):
        bucket = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=object_lock)
        if versioned:
            self.client.put_bucket_versioning(
                Bucket=bucket, VersioningConfiguration={"Status": "Enabled"}
            )
        return bucket

    def list_keys(self, bucket):
        """Return the keys that an application sees."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def read_object(self, bucket, key, **arguments):
        return self.client.get_object(Bucket=bucket, Key=key, **arguments)["Body"].read()

    def read_all_bytes(self, bucket):
        """Return every version's key and body, and the key of every marker and upload."""
        uploads = self.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
        parts = [upload["Key"].encode() for upload in uploads]
        for page in self.client.get_paginator("list_object_versions").paginate(Bucket=bucket):
            parts += [marker["Key"].encode() for marker in page.get("DeleteMarkers", [])]
            for version in page.get("Versions", []):
                key = version["Key"]
                parts += key.encode(), self.read_object(bucket, key, VersionId=version["VersionId"])
        return b"\n".join(parts)


@contextmanager
def run_s3_server():
    """Yield an S3Server. Processes that start meanwhile inherit `ENVIRONMENT`."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.delenv("AWS_PROFILE", raising=False)
        server.start()
        try:
            yield S3Server(f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        finally:
            server.stop()


@pytest.fixture(scope="module")
def s3_server():
    with run_s3_server() as server:
        yield server
