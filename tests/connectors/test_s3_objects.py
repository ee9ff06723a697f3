"""The `s3` connector against moto's server."""

import json
from dataclasses import replace

import pytest
from application import select_subjects
from s3_server import s3_server  # noqa: F401

from efface.testing import ConnectorSuite
from efface_stores.connectors import s3_bucket
from efface_stores.connectors.s3_objects import S3Objects
from efface_stores.protocol import StoreError

ANA, BEN = "ana@example.com", "ben@example.com"


@pytest.fixture
def s3(s3_server):  # noqa: F811
    return s3_server


def connect_bucket(s3, bucket, *keys, **options):
    return S3Objects(bucket, list(keys or ["users/{id}/**"]), **s3.settings, **options)


def put_objects(s3, bucket, *keys, body="text", **arguments):
    for key in keys:
        s3.client.put_object(Bucket=bucket, Key=key, Body=body, **arguments)


class TestS3Objects(ConnectorSuite):
    many = 30

    @pytest.fixture(autouse=True)
    def _create_bucket(self, s3, monkeypatch):
        monkeypatch.setattr(s3_bucket, "PAGE_SIZE", 7)
        self.s3, self.bucket = s3, s3.create_bucket()

    def open(self, folder, ids):
        put_objects(self.s3, self.bucket, *(f"users/{id}/photo" for id in ids))
        return connect_bucket(self.s3, self.bucket)

    def held(self, folder):
        return [key.split("/")[1] for key in self.s3.list_keys(self.bucket)]

    def stored_bytes(self, folder):
        return self.s3.read_all_bytes(self.bucket)


def test_a_purge_removes_the_versions_markers_and_uploads_that_a_delete_leaves(s3):
    bucket = s3.create_bucket()
    for person in (ANA, BEN):
        for draft in ("first", "second"):
            put_objects(s3, bucket, f"users/{person}/cv.txt", body=f"{draft} of {person}")
        s3.client.create_multipart_upload(Bucket=bucket, Key=f"users/{person}/video.mp4")
    s3.client.delete_object(Bucket=bucket, Key=f"users/{ANA}/cv.txt")
    assert f"first of {ANA}".encode() in s3.read_all_bytes(bucket)  # The control.

    connector = connect_bucket(s3, bucket)
    assert connector.purge(select_subjects("ana@example.co")) == {}
    assert connector.purge(select_subjects(ANA)) == {ANA: 2}
    stored = s3.read_all_bytes(bucket).decode()
    assert ANA not in stored
    assert all(text in stored for text in (f"first of {BEN}", f"second of {BEN}", "video.mp4"))
    assert connector.remove_bytes(again=False) == []


def test_a_bucket_without_versioning_is_purged(s3):
    bucket = s3.create_bucket(versioned=False)
    put_objects(s3, bucket, "users/7/a b+c&d", "users/7/", "users/70/a", "avatars/7.png")
    connector = connect_bucket(s3, bucket, "users/{id}/**", "avatars/{id}.png")
    assert connector.purge(select_subjects("7")) == {"7": 3}
    assert s3.list_keys(bucket) == ["users/70/a"]


def test_object_lock_keeps_only_its_own_request_open(s3):
    bucket = s3.create_bucket(object_lock=True)
    key = f"users/{ANA}/contract"
    locked = s3.client.put_object(Bucket=bucket, Key=key, Body="1", ObjectLockLegalHoldStatus="ON")
    put_objects(s3, bucket, f"users/{BEN}/contract", "users/cy/contract")
    connector = connect_bucket(s3, bucket)
    assert "Object Lock" in connector.find_scrub_obstacles()[0].text

    for _ in range(2):
        purged = connector.purge(select_subjects(ANA, BEN))
        assert "Object Lock protects" in str(purged[ANA])
        assert ANA not in str(purged[ANA])
        assert purged.get(BEN, 1) == 1
        assert s3.list_keys(bucket) == ["users/cy/contract"]

    s3.client.put_object_legal_hold(
        Bucket=bucket, Key=key, VersionId=locked["VersionId"], LegalHold={"Status": "OFF"}
    )
    assert connector.purge(select_subjects(ANA)) == {ANA: 1}
    assert ANA.encode() not in s3.read_all_bytes(bucket)


def test_a_bulk_delete_that_fails_for_one_key_fails_only_its_id(s3):
    bucket = s3.create_bucket()
    put_objects(s3, bucket, "users/1/a", "users/2/a")
    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject"}
    statement = denial | {"Resource": f"arn:aws:s3:::{bucket}/users/1/*"}
    s3.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Statement": [statement]}))
    purged = connect_bucket(s3, bucket).purge(select_subjects("1", "2"))
    assert "AccessDenied" in str(purged["1"])
    assert purged["2"] == 1


def test_replication_of_the_keys_is_residue(s3, monkeypatch):
    bucket, replica = s3.create_bucket(), s3.create_bucket()
    destination = {"Bucket": f"arn:aws:s3:::{replica}"}
    rule = {"Status": "Enabled", "Destination": destination}
    s3.client.put_bucket_replication(
        Bucket=bucket, ReplicationConfiguration={"Role": "role", "Rules": [rule]}
    )
    connector = connect_bucket(s3, bucket)
    [residue] = connector.remove_bytes(again=False)
    assert replica in residue.text
    assert residue.external

    # moto does not store a rule's filter.
    response = {"ReplicationConfiguration": {"Rules": [rule]}}
    monkeypatch.setattr(s3_bucket.S3Bucket, "call_api", lambda *_: response)
    for prefix, expected in (("users/7", [residue]), ("logs/", [])):
        rule["Filter"] = {"And": {"Prefix": prefix}}
        assert connector.remove_bytes(again=False) == expected


def test_an_object_that_is_written_during_the_purge_fails_the_read_back(s3, monkeypatch):
    bucket = s3.create_bucket()
    put_objects(s3, bucket, "users/7/a")
    delete_versions = s3_bucket.S3Bucket.delete_versions

    def delete_and_write(self, versions):
        errors = delete_versions(self, versions)
        put_objects(s3, bucket, "users/7/b")
        return errors

    monkeypatch.setattr(s3_bucket.S3Bucket, "delete_versions", delete_and_write)
    assert "there again" in str(connect_bucket(s3, bucket).purge(select_subjects("7"))["7"])


def test_a_key_that_also_names_a_held_person_stays(s3):
    bucket = s3.create_bucket()
    put_objects(s3, bucket, "chats/ana/ben/1", "chats/cy/ana/1", "chats/cy/ben/1")
    connector = connect_bucket(
        s3, bucket, "chats/{id}/*/*", "chats/*/{id}/*", ids_hold_separator=True
    )
    selection = replace(select_subjects("ana"), find_held=lambda values: {"ben"} & set(values))
    assert connector.count(selection) == 1
    assert [entry.shared for entry in connector.export(selection)] == [True, True]
    assert "legal hold" in str(connector.purge(selection)["ana"])
    assert s3.list_keys(bucket) == ["chats/ana/ben/1", "chats/cy/ben/1"]


def test_an_export_has_the_content_of_every_version(s3):
    bucket = s3.create_bucket()
    put_objects(s3, bucket, "users/7/a", body="zoë")
    put_objects(s3, bucket, "users/7/a", body=b"\xff\x00")
    [entry] = connect_bucket(s3, bucket).export(select_subjects("7"))
    contents = {
        version["is_current"]: version.get("text") or version["base64"]
        for version in entry.data["versions"]
    }
    assert (contents, entry.shared) == ({False: "zoë", True: "/wA="}, False)


@pytest.mark.parametrize("pattern", ["user/{id}/**", "users/{id}", "users/{id}/", "{id}.png"])
def test_a_pattern_that_matches_no_key_is_an_error_for_an_id_in_a_key(s3, pattern):
    bucket = s3.create_bucket()
    put_objects(s3, bucket, f"users/{ANA}/photo", f"{BEN}.jpg")
    connector = connect_bucket(s3, bucket, pattern)
    outcomes = connector.purge(select_subjects(ANA, BEN, "cy@example.com"))
    assert outcomes.keys() == {ANA, BEN}
    assert all("no key in the bucket matches" in str(error) for error in outcomes.values())
    with pytest.raises(StoreError, match="misspelt"):
        connector.count(select_subjects(ANA))
    with pytest.raises(StoreError, match="misspelt"):
        list(connector.export(select_subjects(ANA)))
    assert len(s3.list_keys(bucket)) == 2


def test_a_missing_bucket_fails_the_check(s3):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        connect_bucket(s3, "missing").check()
