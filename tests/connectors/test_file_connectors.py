"""Behaviour specific to FAISS, Whoosh and Qdrant's local mode."""

import fcntl
import os
import uuid
from contextlib import closing
from dataclasses import replace

import faiss
import numpy as np
import pytest
from application import select_subjects
from qdrant_client import QdrantClient, models

from efface import Selection, StoreError
from efface_stores.connectors.faiss_file import FaissFile
from efface_stores.connectors.qdrant_collection import QdrantCollection
from efface_stores.connectors.whoosh_index import WhooshIndex, analysis, fields, index

VECTORS = np.random.default_rng(0).random((200, 8), "float32")


def create_faiss_file(directory, factory_string="IDMap2,Flat"):
    created_index = faiss.index_factory(8, factory_string)
    created_index.train(VECTORS)
    if factory_string.startswith(("IDMap", "IVF")):
        created_index.add_with_ids(VECTORS, np.arange(200) + 1000)
    else:
        created_index.add(VECTORS)
    faiss.write_index(created_index, str(directory / "index"))
    return directory / "index"


@pytest.mark.parametrize(
    ("factory_string", "reason"),
    [
        ("Flat", "renumbers"),
        ("HNSW8", "IndexHNSWFlat cannot remove"),
        ("IDMap2,HNSW8", "IndexHNSWFlat cannot remove"),
        ("IDMap2,IVF2,Flat", "wrong ids"),
        ("IVF2,FlatDedup", "outside its lists"),
        ("IDMap,FlatL2Panorama4", "Panorama cannot remove"),
        ("IVF2,FlatPanorama4", "Panorama cannot remove"),
        ("IVF2,Flat", "was trained.*scrub = false"),
        ("IDMap2,SQ8", "was trained.*scrub = false"),
    ],
)
def test_an_unsafe_index_is_refused_with_the_reason_and_left_unchanged(
    tmp_path, factory_string, reason
):
    before = (path := create_faiss_file(tmp_path, factory_string)).read_bytes()
    for call in (
        FaissFile(path).check,
        lambda: FaissFile(path).purge(select_subjects("7", "1007")),
    ):
        with pytest.raises(StoreError, match=reason):
            call()
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "factory_string",
    [
        *("IDMap,Flat", "IDMap2,Flat", "IDMap2,SQ8", "IDMap2,PQ8x4np"),
        *("IVF2,Flat", "IVF2,SQ8", "IVF2,PQ8x4np"),
    ],
)
def test_the_other_vectors_keep_their_ids(tmp_path, factory_string):
    (path := create_faiss_file(tmp_path, factory_string)).chmod(0o640)
    assert FaissFile(path, scrub=False).purge(select_subjects("1007", "7")) == {"1007": 1}
    nearest = faiss.read_index(str(path)).search(VECTORS, 1)[1][:, 0]
    assert [row for row, id in enumerate(nearest) if id != row + 1000] == [7]
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_missing_or_truncated_file_is_not_an_empty_one(tmp_path):
    with pytest.raises(StoreError, match="cannot be read"):
        FaissFile(tmp_path / "index").purge(select_subjects("1"))
    os.truncate(path := create_faiss_file(tmp_path), 100)
    with pytest.raises(StoreError, match="not a FAISS index"):
        FaissFile(path).purge(select_subjects("1"))


def test_a_check_notices_that_the_file_was_replaced(tmp_path):
    connector = FaissFile(create_faiss_file(tmp_path))
    connector.check()
    create_faiss_file(tmp_path, "Flat")
    with pytest.raises(StoreError, match="renumbers"):
        connector.check()


def test_a_link_is_followed_and_a_hard_link_refused(tmp_path):
    (link := tmp_path / "current").symlink_to(path := create_faiss_file(tmp_path))
    FaissFile(link).purge(select_subjects("1007"))
    assert link.is_symlink()
    assert VECTORS[7].tobytes() not in path.read_bytes()
    (tmp_path / "copy").hardlink_to(path)
    with pytest.raises(StoreError, match="hard link"):
        FaissFile(path).purge(select_subjects("1008"))


def test_the_applications_own_writes_are_never_lost(tmp_path, monkeypatch):
    path = create_faiss_file(tmp_path)
    with (tmp_path / "index.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match=r"holds index\.lock"):
            FaissFile(path).purge(select_subjects("1007"))
    original_write = faiss.write_index
    monkeypatch.setattr(
        faiss,
        "write_index",
        lambda *arguments: (path.write_bytes(b"newer"), original_write(*arguments)),
    )
    with pytest.raises(StoreError, match="rewrote the file"):
        FaissFile(path).purge(select_subjects("1007"))
    assert path.read_bytes() == b"newer"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["index", "index.lock"]


def create_whoosh_index(directory, body=None):
    body = body or fields.TEXT(stored=True)
    created_index = index.create_in(
        directory, fields.Schema(owner=fields.ID(stored=True), body=body)
    )
    for segment in ([("ana", "xylophone"), ("ben", "zeppelin")], [("ana", "xylophone quagga")]):
        writer = created_index.writer()
        for owner, words in segment:
            writer.add_document(owner=owner, body=words)
        writer.commit(merge=False)
    return created_index


def test_a_scrub_removes_the_terms_from_every_segment_and_search_still_works(tmp_path):
    created_index, connector = create_whoosh_index(tmp_path), WhooshIndex(tmp_path, "owner")

    def read_terms():
        with closing(created_index.reader()) as reader:
            return set(reader.lexicon("body"))

    assert connector.scrubs
    assert connector.purge(select_subjects("ana")) == {"ana": 2}
    assert b"xylophone" in read_terms()
    assert list(connector.remove_bytes(again=False)) == []
    assert read_terms() == {b"zeppelin"}
    assert b"quagga" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())
    with created_index.searcher() as searcher:
        assert [hit["owner"] for hit in searcher.find("body", "zeppelin")] == ["ben"]
    created_index.writer().cancel()  # The lock is free again.


def test_a_scrub_completes_after_a_purge_that_matched_nothing(tmp_path):
    """That purge cancels its writer, which leaves the files of an empty segment."""
    created_index, connector = create_whoosh_index(tmp_path), WhooshIndex(tmp_path, "owner")
    document_count = created_index.doc_count()
    assert connector.purge(select_subjects("nobody")) == {}
    assert list(connector.remove_bytes(again=False)) == []
    assert created_index.doc_count() == document_count > 0


def test_a_scrub_leaves_a_spelling_list_intact_and_reports_it(tmp_path):
    body = fields.TEXT(analyzer=analysis.StemmingAnalyzer(), spelling=True)
    created_index, connector = create_whoosh_index(tmp_path, body), WhooshIndex(tmp_path, "owner")
    connector.check()
    connector.purge(select_subjects("ana"))
    [residue] = connector.remove_bytes(again=False)
    assert (residue.lasting, "spelling list" in residue.text) == (True, True)
    assert connector.find_scrub_obstacles() == [residue]
    with created_index.searcher() as searcher:
        assert searcher.suggest("body", "zepelin") == ["zeppelin"]


def create_grouped_index(directory, is_owner_stored):
    """Two segments of posts, each followed by a child document that has no owner."""
    schema = fields.Schema(
        owner=fields.ID(stored=is_owner_stored), kind=fields.ID, name=fields.STORED
    )
    created_index = index.create_in(directory, schema)
    for owners in (["cy"], ["ben", "ana", None, "dee"]):
        writer = created_index.writer()
        for owner in owners:
            with writer.group():
                writer.add_document(owner=owner, kind="post", name=f"{owner} post")
                writer.add_document(kind="comment", name=f"{owner} comment")
        writer.commit(merge=False)
    return created_index


def get_document_names(opened_index):
    with opened_index.searcher() as searcher:
        return {document["name"] for document in searcher.documents()}


@pytest.mark.parametrize("is_owner_stored", [True, False])
def test_child_documents_are_purged_with_their_parent(tmp_path, is_owner_stored):
    created_index = create_grouped_index(tmp_path, is_owner_stored)
    before = get_document_names(created_index)
    connector = WhooshIndex(tmp_path, "owner", parents="kind:post")
    assert connector.count(select_subjects("ana", "dee")) == 4
    assert connector.purge(select_subjects("ana", "dee")) == {"ana": 2, "dee": 2}
    assert list(connector.remove_bytes(again=False)) == []
    purged_names = {"ana post", "ana comment", "dee post", "dee comment"}
    assert get_document_names(created_index) == before - purged_names


@pytest.mark.parametrize("is_owner_stored", [True, False])
def test_a_possible_parent_stays_until_the_settings_describe_the_groups(tmp_path, is_owner_stored):
    created_index = create_grouped_index(tmp_path, is_owner_stored)
    before = get_document_names(created_index)
    assert "may be its child" in str(
        WhooshIndex(tmp_path, "owner").purge(select_subjects("ana"))["ana"]
    )
    with pytest.raises(StoreError, match="misspelt"):
        WhooshIndex(tmp_path, "owner", parents="kind:psot").purge(select_subjects("ana"))
    assert get_document_names(created_index) == before
    assert WhooshIndex(tmp_path, "owner", parents=False).purge(select_subjects("ana")) == {"ana": 1}
    assert get_document_names(created_index) == before - {"ana post"}


@pytest.mark.parametrize("is_owner_stored", [True, False])
def test_a_document_of_two_people_stays_while_the_other_is_held(tmp_path, is_owner_stored):
    schema = fields.Schema(owner=fields.ID(stored=is_owner_stored), name=fields.STORED)
    created_index = index.create_in(tmp_path, schema)
    with created_index.writer() as writer:
        for owners in (["ana", "ben"], ["ana", "cy"], ["ben"]):
            writer.add_document(owner=owners, name=" ".join(owners))
    connector = WhooshIndex(tmp_path, "owner")
    selection = replace(select_subjects("ana"), find_held={"ben"}.intersection)
    assert "legal hold" in str(connector.purge(selection)["ana"])
    assert get_document_names(created_index) == {"ana ben", "ben"}
    assert connector.purge(select_subjects("ana")) == {"ana": 1}
    assert get_document_names(created_index) == {"ben"}


def test_whoosh_is_refused_where_terms_do_not_say_whose_a_document_is(tmp_path):
    with pytest.raises(StoreError, match="holds no Whoosh index"):
        WhooshIndex(tmp_path, "owner").purge(select_subjects("ana"))
    create_whoosh_index(tmp_path)
    for field in ("body", "misspelt"):
        with pytest.raises(StoreError, match="to be an ID field"):
            WhooshIndex(tmp_path, field).purge(select_subjects("ana"))


def test_a_purge_fails_while_the_application_holds_the_write_lock(tmp_path):
    writer = create_whoosh_index(tmp_path).writer()
    with pytest.raises(StoreError, match="write lock"):
        WhooshIndex(tmp_path, "owner").purge(select_subjects("ana"))
    writer.add_document(owner="ana", body="late")
    writer.commit()
    assert WhooshIndex(tmp_path, "owner").purge(select_subjects("ana")) == {"ana": 3}


@pytest.fixture
def points(tmp_path):
    ids = [1, 2, 3, str(uuid.uuid4())]
    payloads = [{"users": ["Ana@example.com", "ben"]}, {"users": 7}, {"users": "ben"}, {}]
    with closing(QdrantClient(path=tmp_path)) as client:
        client.create_collection("notes", models.VectorParams(size=1, distance="Dot"))
        client.upsert("notes", models.Batch(ids=ids, vectors=[[1.0]] * 4, payloads=payloads))
    return ids


def test_qdrant_matches_lists_numbers_and_uuid_points(tmp_path, points):
    by_payload = QdrantCollection("notes", path=tmp_path, field="users")
    assert by_payload.purge(select_subjects("ana@example.com")) == {"ana@example.com": 1}
    assert by_payload.purge(Selection(frozenset(["7"]))) == {"7": 1}
    by_point = QdrantCollection("notes", path=tmp_path)
    assert by_point.purge(select_subjects(points[3], "ben")) == {points[3]: 1}
    with closing(QdrantClient(path=tmp_path)) as client:
        assert [point.id for point in client.scroll("notes")[0]] == [3]


@pytest.mark.parametrize("select", [select_subjects, lambda *ids: Selection(frozenset(ids))])
def test_qdrant_looks_into_a_list_of_objects_by_its_own_notation(tmp_path, points, select):
    with closing(QdrantClient(path=tmp_path)) as client:
        client.set_payload("notes", {"people": [{"id": "cy"}, {"id": "ana"}]}, [1])
        client.set_payload("notes", {"people": [{"id": "cy"}]}, [2])
    connector = QdrantCollection("notes", path=tmp_path, field="people[].id")
    connector.check()
    assert connector.purge(select("ana")) == {"ana": 1}
    assert connector.count(select("cy")) == 1


@pytest.mark.parametrize("field", ["", "people[0].id", 'meta."user.id"', "meta..id"])
def test_a_qdrant_field_that_would_find_nobody_is_refused(tmp_path, field):
    with pytest.raises(ValueError, match="joined by dots"):
        QdrantCollection("notes", path=tmp_path, field=field)


def test_a_qdrant_point_whose_uuid_has_no_hyphens_is_found(tmp_path, points):
    target_id, kept_id = ids = [uuid.uuid4().hex, uuid.uuid4().hex]
    with closing(QdrantClient(path=tmp_path)) as client:
        client.upsert("notes", models.Batch(ids=ids, vectors=[[1.0]] * 2))
    assert QdrantCollection("notes", path=tmp_path).purge(Selection(frozenset([target_id]))) == {
        target_id: 1
    }
    with closing(QdrantClient(path=tmp_path)) as client:
        assert [uuid.UUID(point.id).hex for point in client.retrieve("notes", ids)] == [kept_id]


def get_point_ids(directory):
    with closing(QdrantClient(path=directory)) as client:
        return {point.id for point in client.scroll("notes", limit=100)[0]}


def upsert_points(directory, payloads):
    points = [
        models.PointStruct(id=id, vector=[1.0], payload=payload) for id, payload in payloads.items()
    ]
    with closing(QdrantClient(path=directory)) as client:
        client.upsert("notes", points)


def test_qdrant_point_ids_are_unsigned_64_bit_integers(tmp_path, points):
    upsert_points(tmp_path, {2**63: {}, 2**63 + 1: {}, 2**64 - 1: {}})
    ids = [str(2**63), str(2**64 - 1)]
    purged = QdrantCollection("notes", path=tmp_path).purge(select_subjects(*ids, str(2**64)))
    assert (purged, get_point_ids(tmp_path)) == (dict.fromkeys(ids, 1), {*points, 2**63 + 1})


@pytest.mark.parametrize("select", [select_subjects, lambda *ids: Selection(frozenset(ids))])
def test_qdrant_matches_whole_floats_and_large_integers_in_a_payload(tmp_path, points, select):
    values = {10: 8.0, 11: 2**63 + 1, 12: 8.5, 13: 2**63 + 2, 14: "8.0"}
    upsert_points(tmp_path, {id: {"users": value} for id, value in values.items()})
    connector = QdrantCollection("notes", path=tmp_path, field="users")
    assert connector.purge(select("8", str(2**63 + 1))) == {"8": 1, str(2**63 + 1): 1}
    assert get_point_ids(tmp_path) == {*points, 12, 13, 14}


def test_qdrant_waits_for_queued_writes_before_it_searches(tmp_path, points, monkeypatch):
    """Local mode has no queue, so this emulates a server's: an awaited update applies it."""
    queued = [models.PointStruct(id=10, vector=[1.0], payload={"users": "dee"})]
    delete = QdrantClient.delete

    def apply_queue_then_delete(client, collection, selector, *, wait):
        if wait and queued:
            client.upsert(collection, [queued.pop()])
        return delete(client, collection, selector, wait=wait)

    upsert_points(tmp_path, {0: {"users": "ben"}})
    monkeypatch.setattr(QdrantClient, "delete", apply_queue_then_delete)
    connector = QdrantCollection("notes", path=tmp_path, field="users")
    assert connector.purge(select_subjects("dee")) == {"dee": 1}
    assert get_point_ids(tmp_path) == {*points, 0}


def test_a_point_of_two_people_stays_while_the_other_is_held(tmp_path, points):
    connector = QdrantCollection("notes", path=tmp_path, field="users")
    selection = replace(select_subjects("ana@example.com", "7"), find_held={"ben"}.intersection)
    assert connector.count(selection) == 1
    purged = connector.purge(selection)
    assert (purged["7"], "legal hold" in str(purged["ana@example.com"])) == (1, True)
    assert get_point_ids(tmp_path) == set(points) - {2}


def test_a_qdrant_check_fails_where_the_field_holds_objects_and_not_ids(tmp_path, points):
    upsert_points(tmp_path, {10: {"author": {"id": "ana"}}})
    QdrantCollection("notes", path=tmp_path, field="author.id").check()
    with pytest.raises(StoreError, match="no point has an id under author"):
        QdrantCollection("notes", path=tmp_path, field="author").check()


def test_qdrant_check_reports_the_cause_of_a_failure(tmp_path, points):
    for connector, cause in [
        (QdrantCollection("notes", path=tmp_path / "none"), "not a Qdrant directory"),
        (QdrantCollection("other", path=tmp_path), "no collection named other"),
        (QdrantCollection("notes", path=tmp_path, field="user"), "misspelt"),
    ]:
        with pytest.raises(StoreError, match=cause):
            connector.check()
    with closing(QdrantClient(path=tmp_path)), pytest.raises(StoreError, match=r"has .* open"):
        QdrantCollection("notes", path=tmp_path).purge(select_subjects("1"))


def test_each_connector_verifies_a_removal_by_reading_back(tmp_path, points, monkeypatch):
    path = create_faiss_file(tmp_path)
    create_whoosh_index(tmp_path)
    monkeypatch.setattr(faiss.IndexIDMap2, "remove_ids", lambda self, ids: len(ids))
    monkeypatch.setattr("whoosh.writing.SegmentWriter.delete_document", lambda *_: None)
    monkeypatch.setattr(QdrantClient, "delete", lambda *_, wait: None)
    for connector, cause in [
        (FaissFile(path), "does not hold just the other"),
        (WhooshIndex(tmp_path, "owner"), "there again"),
        (QdrantCollection("notes", path=tmp_path), "still there"),
    ]:
        with pytest.raises(StoreError, match=cause):
            connector.purge(select_subjects("1007", "ana", "1"))
