"""The `parquet` connector on S3, and both file connectors through real workers."""

import io

import pyarrow.parquet as pq
import pytest
from harness import QUICK_EMBEDDER, Stack
from parquet_helpers import (
    ANA,
    BEN,
    CY,
    encode_table,
    make_table,
    purge_subjects,
    read_ids,
    write_file,
)
from s3_server import s3_server  # noqa: F401
from shop_helpers import get_store_result

import efface
from efface_stores.connectors.parquet.s3_storage import S3Storage
from efface_stores.connectors.parquet_files import ParquetFiles
from efface_stores.protocol import StoreError

KEY = "events/rows.parquet"


@pytest.fixture
def s3(s3_server):  # noqa: F811
    return s3_server


def put_rows(s3, bucket, key, *ids, **arguments):
    body = encode_table(make_table(*ids))
    return s3.client.put_object(Bucket=bucket, Key=key, Body=body, **arguments)


def read_object_ids(s3, bucket, key=KEY):
    return read_ids(io.BytesIO(s3.read_object(bucket, key)))


def purge_prefix(s3, bucket, *ids, key="events", **options):
    return purge_subjects(f"s3://{bucket}/{key}", *ids, **s3.settings, **options)


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize("connected_key", [KEY, "events/"])
def test_a_rewrite_keeps_the_objects_attributes(s3, versioned, connected_key):
    bucket = s3.create_bucket(versioned=versioned)
    attributes = {"ContentType": "a/b", "Metadata": {"job": "7"}, "ServerSideEncryption": "AES256"}
    put_rows(s3, bucket, KEY, ANA, BEN, Tagging="team=sales", ACL="public-read", **attributes)
    put_rows(s3, bucket, "events-2/rows.parquet", ANA)
    assert purge_prefix(s3, bucket, ANA, key=connected_key) == {ANA: 1}
    assert read_object_ids(s3, bucket) == [BEN]
    assert read_object_ids(s3, bucket, "events-2/rows.parquet") == [ANA]
    target = {"Bucket": bucket, "Key": KEY}
    assert attributes.items() <= s3.client.head_object(**target).items()
    assert s3.client.get_object_tagging(**target)["TagSet"] == [{"Key": "team", "Value": "sales"}]
    grants = s3.client.get_object_acl(**target)["Grants"]
    assert sorted(grant["Permission"] for grant in grants) == ["FULL_CONTROL", "READ"]
    assert len(s3.client.list_object_versions(Bucket=bucket, Prefix=KEY)["Versions"]) == 1


def test_only_the_old_versions_that_hold_the_person_are_deleted(s3):
    bucket = s3.create_bucket()
    for ids in ([CY], [ANA, BEN], [BEN]):  # The last is the application's own delete.
        put_rows(s3, bucket, KEY, *ids)
    put_rows(s3, bucket, "events/deleted.parquet", ANA)
    s3.client.delete_object(Bucket=bucket, Key="events/deleted.parquet")
    assert purge_prefix(s3, bucket, ANA, scrub=False) == {}
    assert ANA.encode() in s3.read_all_bytes(bucket)  # The control.

    assert purge_prefix(s3, bucket, ANA) == {}
    stored = s3.read_all_bytes(bucket)
    assert (ANA.encode() in stored, CY.encode() in stored) == (False, True)
    assert (s3.list_keys(bucket), read_object_ids(s3, bucket)) == ([KEY], [BEN])


def test_a_partition_goes_with_its_markers_uploads_and_old_summaries(s3):
    bucket, summary = s3.create_bucket(), io.BytesIO()
    names = [f"user_id={id}/rows.parquet" for id in ("ana%40example.com", "ben%40example.com")]
    collector = []
    for name, id in zip(names, (ANA, BEN), strict=True):
        put_rows(s3, bucket, f"events/{name}", id)
        collector.append(pq.read_metadata(io.BytesIO(encode_table(make_table(id)))))
        collector[-1].set_file_path(name)
    pq.write_metadata(make_table(ANA).schema, summary, collector)
    s3.client.put_object(Bucket=bucket, Key="events/_metadata", Body=summary.getvalue())
    s3.client.delete_object(Bucket=bucket, Key=f"events/{names[0]}.old")
    s3.client.create_multipart_upload(Bucket=bucket, Key=f"events/{names[0]}.new")

    assert purge_prefix(s3, bucket, ANA) == {ANA: 1}
    stored = s3.read_all_bytes(bucket)
    assert not any(text in stored for text in (b"ana@", b"ana%40"))
    assert pq.read_metadata(io.BytesIO(s3.read_object(bucket, "events/_metadata"))).num_rows == 1
    assert read_object_ids(s3, bucket, f"events/{names[1]}") == [BEN]


def test_an_emptied_prefix_passes_the_check_and_a_misspelt_one_fails(s3):
    bucket = s3.create_bucket()
    put_rows(s3, bucket, "events/user_id=7/rows.parquet", "7")
    assert purge_prefix(s3, bucket, "7") == {"7": 1}
    ParquetFiles(f"s3://{bucket}/events", "user_id", **s3.settings).check()
    with pytest.raises(StoreError, match="misspelt"):
        ParquetFiles(f"s3://{bucket}/event", "user_id", **s3.settings).check()


def test_a_concurrent_upload_is_kept(s3, monkeypatch):
    bucket = s3.create_bucket()
    put_rows(s3, bucket, KEY, ANA, BEN)
    with monkeypatch.context() as patch:
        patch.setattr(
            S3Storage, "_get_attributes", lambda *_: put_rows(s3, bucket, KEY, ANA, BEN, CY) and {}
        )
        with pytest.raises(StoreError, match="the application rewrote"):
            purge_prefix(s3, bucket, ANA)
    assert purge_prefix(s3, bucket, ANA) == {ANA: 1}
    assert read_object_ids(s3, bucket) == [BEN, CY]
    assert ANA.encode() not in s3.read_all_bytes(bucket)


def test_a_locked_version_and_an_unfinished_upload_are_named(s3):
    bucket = s3.create_bucket(object_lock=True)
    put_rows(s3, bucket, KEY, ANA, BEN, ObjectLockLegalHoldStatus="ON")
    assert "Object Lock" in str(purge_prefix(s3, bucket, ANA)[ANA])
    assert read_object_ids(s3, bucket) == [BEN]
    s3.client.create_multipart_upload(Bucket=bucket, Key="events/other.parquet")
    connector = ParquetFiles(f"s3://{bucket}/events", "user_id", **s3.settings)
    [residue] = connector.remove_bytes(again=False)
    assert "unfinished multipart" in residue.text


@pytest.mark.parametrize("marker", ["_delta_log/0.json", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("connected_key", ["", "events"])
def test_a_table_format_is_refused(s3, marker, connected_key):
    bucket = s3.create_bucket()
    put_rows(s3, bucket, KEY, ANA)
    s3.client.put_object(Bucket=bucket, Key=marker, Body="{}")
    with pytest.raises(StoreError, match="would corrupt"):
        purge_prefix(s3, bucket, ANA, key=connected_key)
    assert read_object_ids(s3, bucket) == [ANA]


def test_a_forget_scrubs_the_stores_of_its_tenant_and_respects_a_hold(s3, tmp_path):
    bucket = s3.create_bucket()
    put_rows(s3, bucket, KEY, ANA, BEN)
    for id in (ANA, BEN):
        s3.client.put_object(Bucket=bucket, Key=f"users/{id}/cv.txt", Body=id)
    path = write_file(tmp_path / "rows.parquet", make_table(ANA.upper(), BEN))
    settings = f"""
        [stores.uploads]
        type = "s3"
        by = "subject"
        bucket = "{bucket}"
        keys = ["users/{{id}}/**"]
        {s3.format_settings()}
        [stores.events]
        type = "parquet"
        by = "subject"
        path = "s3://{bucket}/events"
        field = "user_id"
        {s3.format_settings()}
        [stores.extract]
        type = "parquet"
        by = "subject"
        path = "{path}"
        field = "user_id"
    """
    (tmp_path / "home").mkdir()
    stack = Stack(tmp_path / "home", QUICK_EMBEDDER + settings).start()
    try:
        with stack.connect("other") as other_tenant, stack.connect() as memory:
            other_tenant.forget_subject(BEN, wait="scrubbed")
            memory.hold(subject=BEN, reason="litigation")
            memory.forget_subject(BEN, wait="fenced")
            store_names = ("uploads", "events", "extract")
            expected_counts = dict.fromkeys(store_names, efface.Count(1))
            assert memory.preview(subject=ANA).connected == expected_counts
            receipt = memory.forget_subject(ANA, wait="scrubbed")
    finally:
        stack.stop()
    assert [get_store_result(receipt, name).removed for name in store_names] == [1, 1, 1]
    assert ANA.encode() not in s3.read_all_bytes(bucket) + path.read_bytes().lower()
    assert read_ids(path) == read_object_ids(s3, bucket) == [BEN]
    assert s3.list_keys(bucket) == [KEY, f"users/{BEN}/cv.txt"]
