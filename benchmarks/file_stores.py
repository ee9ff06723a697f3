"""Erasing from Parquet files and S3."""

import random
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from botocore.client import BaseClient

from benchmarks.helpers import Bench, Figure, check_result, time_call
from benchmarks.helpers.store_erasure import (
    ENTRIES_PER_PERSON,
    MAX_TIME_RATIO,
    compare_memory,
    compare_times,
    make_subject,
    measure_erasure,
    purge_and_scrub,
)
from efface_stores.connectors.parquet_files import ParquetFiles
from efface_stores.connectors.s3_objects import S3Objects
from efface_stores.segments.files import sync_path

ROWS_PER_GROUP = 25_000


def run(bench: Bench) -> Iterator[Figure]:
    yield from measure_parquet(bench)
    yield from measure_s3(bench)


def sample_subjects(bench: Bench, entry_count: int) -> list[str]:
    """Return a tenth of the people in a store of `entry_count` entries."""
    person_count = entry_count // ENTRIES_PER_PERSON
    indexes = random.Random(bench.seed).sample(range(person_count), person_count // 10)
    return list(map(make_subject, indexes))


def write_rows(bench: Bench, path: Path, row_count: int) -> None:
    generator = random.Random(bench.seed)
    people = list(range(row_count // ENTRIES_PER_PERSON)) * ENTRIES_PER_PERSON
    generator.shuffle(people)
    schema = pa.schema({"user_id": pa.string(), "amount": pa.int64(), "text": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for group in batched(people, ROWS_PER_GROUP, strict=False):
            texts = [generator.randbytes(100).hex() for _ in group]
            writer.write_table(pa.table([list(map(make_subject, group)), group, texts], schema))


def rewrite_with_pyarrow(path: Path, subjects: list[str]) -> None:
    """Read, filter and durably replace the file, which is the only way to delete from Parquet."""
    table, temp_path = pq.read_table(path), path.with_suffix(".tmp")
    kept = table.filter(~pc.field("user_id").isin(subjects))
    pq.write_table(kept, temp_path, row_group_size=ROWS_PER_GROUP)
    sync_path(str(temp_path))
    temp_path.replace(path)
    sync_path(str(path.parent))


def measure_parquet(bench: Bench) -> Iterator[Figure]:
    row_count = bench.select_size(small=20_000, full=200_000)
    subjects = sample_subjects(bench, row_count)
    original, own_path, path = (bench.directory / f"{name}.parquet" for name in "abc")
    write_rows(bench, original, row_count)
    own_times, efface_times = [], []
    for _ in range(5):
        for copy_path in (own_path, path):
            shutil.copy(original, copy_path)
            sync_path(str(copy_path))
        own_times.append(time_call(lambda: rewrite_with_pyarrow(own_path, subjects))[0])
        connector = ParquetFiles(path, "user_id")
        efface_times.append(time_call(lambda c=connector: purge_and_scrub(c, subjects))[0])
        check_result(pq.read_table(path) == pq.read_table(own_path), "the same remaining rows")
    name = f"Parquet: {len(subjects):,} people from {row_count:,} rows"
    yield from compare_times(name, statistics.median(own_times), statistics.median(efface_times))

    megabytes, settings = {}, {"path": path, "field": "user_id"}
    for size in (row_count, 5 * row_count):
        write_rows(bench, path, size)
        megabytes[size] = measure_erasure(partial(ParquetFiles, **settings), subjects)[1]
    yield from compare_memory("Parquet", megabytes)


def fill_bucket(server, object_count: int) -> str:
    """Write to moto's backend directly, which is far faster than a request for each object."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    bucket, backend = server.create_bucket(), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    for index in range(object_count):
        person, number = divmod(index, ENTRIES_PER_PERSON)
        backend.put_object(bucket, f"users/{make_subject(person)}/{number}.txt", b"text")
    return bucket


def delete_with_boto3(client, bucket: str, subjects: list[str]) -> None:
    """Delete the people's objects in bulk, and then their versions, markers and uploads."""
    selected = set(subjects)

    def list_items(operation: str, *sections: str) -> list[dict]:
        pages = client.get_paginator(operation).paginate(Bucket=bucket, Prefix="users/")
        items = (item for page in pages for name in sections for item in page.get(name, ()))
        return [item for item in items if item["Key"].split("/")[1] in selected]

    def delete_items(items: list[dict], *fields: str) -> None:
        for page in batched(items, 1000, strict=False):
            objects = [{name: item[name] for name in fields} for item in page]
            client.delete_objects(Bucket=bucket, Delete={"Objects": objects, "Quiet": True})

    delete_items(list_items("list_objects_v2", "Contents"), "Key")
    versions = list_items("list_object_versions", "Versions", "DeleteMarkers")
    delete_items(versions, "Key", "VersionId")
    for upload in list_items("list_multipart_uploads", "Uploads"):
        client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])


def time_requests(call: Callable[[], None]) -> tuple[float, int]:
    """Return the seconds that `call` takes, and the number of S3 requests that it sends."""
    original = BaseClient._make_api_call
    with patch.object(BaseClient, "_make_api_call", autospec=True, side_effect=original) as spy:
        return time_call(call)[0], spy.call_count


def measure_s3(bench: Bench) -> Iterator[Figure]:
    """moto copies the whole bucket for each page of versions, which limits the size."""
    from tests.s3_server import run_s3_server

    object_count = bench.select_size(small=400, full=4000)
    subjects = sample_subjects(bench, object_count)
    with run_s3_server() as server:
        settings = {"keys": ["users/{id}/**"], **server.settings}
        own_bucket, bucket = (fill_bucket(server, object_count) for _ in range(2))
        connector = S3Objects(bucket, **settings)
        connector.check()
        own_seconds, own_request_count = time_requests(
            lambda: delete_with_boto3(server.client, own_bucket, subjects)
        )
        efface_seconds, request_count = time_requests(lambda: purge_and_scrub(connector, subjects))
        check_result(server.list_keys(bucket) == server.list_keys(own_bucket), "the same keys")
        name = f"S3 (moto): {len(subjects):,} people from {object_count:,} objects"
        yield from compare_times(name, own_seconds, efface_seconds)
        yield Figure(
            f"{name}, requests relative to its own delete and clean-up",
            request_count / own_request_count,
            "x",
            at_most=MAX_TIME_RATIO,
            note="Efface lists the versions again to verify, and that is moto's slowest request.",
        )

        megabytes, subjects = {}, sample_subjects(bench, object_count // 2)
        for size in (object_count // 2, 2 * object_count):
            settings["bucket"] = fill_bucket(server, size)
            megabytes[size] = measure_erasure(partial(S3Objects, **settings), subjects)[1]
        yield from compare_memory("S3 (moto)", megabytes)
