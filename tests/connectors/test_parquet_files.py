"""The `parquet` connector: what it removes from files and directories, and what it keeps."""

import io
import os
import uuid
from dataclasses import replace
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from application import select_subjects
from parquet_helpers import (
    ANA,
    BEN,
    CY,
    make_table,
    purge_subjects,
    read_ids,
    read_names_and_bytes,
    write_file,
)

from efface.testing import ConnectorSuite
from efface_stores.connectors.parquet import footer, rewrite
from efface_stores.connectors.parquet_files import ParquetFiles
from efface_stores.protocol import StoreError

UUID = uuid.UUID("0a1b2c3d-0000-4000-8000-00000000000f")


class TestParquetFile(ConnectorSuite):
    id_type = pa.string()

    def open(self, folder, ids):
        table = pa.table({"user_id": pa.array(ids, pa.string()).cast(self.id_type)})
        path = write_file(folder / "rows.parquet", table, row_group_size=1000)
        return ParquetFiles(path, "user_id")

    def held(self, folder):
        return map(str, read_ids(folder / "rows.parquet"))


class TestIntegerColumn(TestParquetFile):
    id_type, text_ids = pa.int64(), False

    def trace(self, id):
        return int(id).to_bytes(8, "little")


class TestPartitionedById(ConnectorSuite):
    many = 40

    def open(self, folder, ids):
        pq.write_to_dataset(make_table(*ids), folder, ["user_id"], compression="none")
        return ParquetFiles(folder, "user_id")

    def held(self, folder):
        notes = (pq.ParquetFile(path).read()["note"] for path in folder.rglob("*.parquet"))
        return [note.removeprefix("note of ") for column in notes for note in column.to_pylist()]

    def stored_bytes(self, folder):
        return read_names_and_bytes(folder)


def test_a_rewrite_keeps_the_settings_and_leaves_nothing_in_footers_or_indexes(tmp_path):
    table = make_table(ANA, BEN, ANA, ANA, CY).replace_schema_metadata({"owner": "sales"})
    path = write_file(
        tmp_path / "rows.parquet",
        table.append_column("amount", pa.array(range(5))),
        compression={"user_id": "none", "note": "none", "amount": "zstd"},
        row_group_size=2,
        use_dictionary=["user_id"],
        write_page_index=True,
        bloom_filter_options={"user_id": {"ndv": 10}},
        sorting_columns=[pq.SortingColumn(2)],
    )
    path.chmod(0o640)
    os.setxattr(path, "user.team", b"sales")
    original, original_metadata = pq.read_table(path), pq.read_metadata(path)

    assert purge_subjects(path, ANA) == {ANA: 3}
    assert ANA.encode() not in read_names_and_bytes(tmp_path)
    expected = original.filter(pc.field("user_id") != ANA)
    assert pq.read_table(path).equals(expected, check_metadata=True)
    metadata = pq.read_metadata(path)
    assert metadata.metadata == original_metadata.metadata
    group = metadata.row_group(0)
    id_chunk, note_chunk, amount_chunk = map(group.column, range(3))
    assert (id_chunk.statistics.min, id_chunk.has_column_index) == (BEN, True)
    assert (id_chunk.has_dictionary_page, note_chunk.has_dictionary_page) == (True, False)
    assert (amount_chunk.compression, group.sorting_columns) == ("ZSTD", (pq.SortingColumn(2),))
    assert (path.stat().st_mode & 0o777, os.getxattr(path, "user.team")) == (0o640, b"sales")

    def read_bloom_filter(path):
        chunk = pq.read_metadata(path).row_group(0).column(0)
        return path.read_bytes()[chunk.bloom_filter_offset :][: chunk.bloom_filter_length]

    options = {"bloom_filter_options": {"user_id": {"ndv": 2}}}
    reference_path = write_file(tmp_path / "reference", make_table(BEN), **options)
    assert read_bloom_filter(path) == read_bloom_filter(reference_path)


def test_a_mistyped_id_rewrites_nothing(tmp_path):
    path = write_file(tmp_path / "rows.parquet", make_table(ANA))
    original_stat = path.stat()
    assert purge_subjects(tmp_path, "ana@example.co") == {}
    assert (path.stat().st_ino, read_ids(path)) == (original_stat.st_ino, [ANA])


def test_legacy_types_keep_their_schema_and_values(tmp_path):
    table = pa.table(
        {
            "user_id": [ANA, BEN, CY],
            "valid_until": pa.array([datetime.max, datetime.max, datetime(1500, 1, 1)]),  # noqa: DTZ001, DTZ901
            "seen_at": pa.array([1, 1_700_000_000_123_456_789, None], pa.timestamp("ns")),
            "price": pa.array([Decimal("1.5"), Decimal("-2.5"), None], pa.decimal128(5, 1)),
            "total": pa.array([1, -(10**24), 3], pa.decimal128(30, 2)),
            "tags": [["a"], [], None],
            "settings": pa.array([[("a", 1)], [("b", None)], []], pa.map_(pa.string(), pa.int8())),
            "visits": pa.array([1, 2**32 - 1, 0], pa.uint32()),
        }
    )
    path = write_file(
        tmp_path / "000000_0",
        table,
        use_deprecated_int96_timestamps=True,
        use_compliant_nested_type=False,
        store_decimal_as_integer=True,
        store_schema=False,
    )

    def read_rows():
        units = ("us", "ns")
        return [pq.read_table(path, coerce_int96_timestamp_unit=unit) for unit in units]

    with path.open("rb") as file:
        original_schema = footer.read_footer(file)[footer.SCHEMA]
    expected_tables = [original.slice(1) for original in read_rows()]
    assert purge_subjects(tmp_path, ANA) == {ANA: 1}
    assert read_rows() == expected_tables
    with path.open("rb") as file:
        assert footer.read_footer(file)[footer.SCHEMA] == original_schema
    assert pq.read_table(path, filters=[("price", "<", Decimal(0))]).num_rows == 1


def test_a_footer_survives_decoding_and_encoding(tmp_path):
    table = pa.table({f"column_{index}": [-index, None] for index in range(20)})
    content = write_file(tmp_path / "rows.parquet", table, write_page_index=True).read_bytes()
    assert content.endswith(footer.encode_footer(footer.read_footer(io.BytesIO(content))))


@pytest.mark.parametrize(
    ("values", "field", "id"),
    [
        (pa.array([7.0, 7.5, None]), "user_id", "7"),
        (pa.array([Decimal(7), Decimal(70), None]), "user_id", "7"),
        (pa.array([2**64 - 1, 7, None], pa.uint64()), "user_id", str(2**64 - 1)),
        (pa.array([b"Ana@example.com", b"\xff", None]), "USER_ID", ANA),
        (pa.array([UUID.bytes, bytes(16), None], pa.uuid()), "user_id", str(UUID)),
        (pa.array([ANA, BEN, None], pa.large_string()), "user_id", ANA),
        (pa.array([{"id": 7}, {"id": 8}, None]), "user_id.id", "7"),
        (pa.array([[{"id": BEN}, {"id": ANA}], [{"id": BEN}], None]), "user_id.id", ANA),
    ],
)
def test_ids_are_found_in_each_column_type(tmp_path, values, field, id):
    path = write_file(tmp_path / "rows.parquet", pa.table({"user_id": values}))
    assert purge_subjects(path, id, field=field) == {id: 1}
    assert read_ids(path) == values.to_pylist()[1:]


def test_ids_are_found_in_a_delta_encoded_column(tmp_path):
    options = {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"}
    path = write_file(tmp_path / "rows.parquet", make_table(ANA, BEN), **options)
    assert purge_subjects(path, ANA) == {ANA: 1}
    assert read_ids(path) == [BEN]


def test_an_id_in_the_schemas_metadata_keeps_its_request_open(tmp_path):
    id_field = pa.field("user_id", pa.string(), metadata={"enum": f"15;{ANA}16;x{BEN}"})
    path = write_file(tmp_path / "rows.parquet", pa.table([[ANA, BEN, CY]], pa.schema([id_field])))
    purged = purge_subjects(path, ANA, BEN)
    assert ("key-value metadata" in str(purged[ANA]), purged[BEN]) == (True, 1)
    assert read_ids(path) == [CY]


def test_a_row_that_also_names_a_held_person_stays(tmp_path):
    rows = [[ANA, BEN], [CY, ANA, ANA.upper()], [BEN], []]
    path = write_file(tmp_path / "rows.parquet", pa.table({"user_id": rows}))
    connector = ParquetFiles(path, "user_id")
    selection = replace(select_subjects(ANA), find_held=lambda values: {BEN} & set(values))
    assert connector.count(selection) == 1
    assert [entry.shared for entry in connector.export(selection)] == [True, True]
    assert "legal hold" in str(connector.purge(selection)[ANA])
    assert read_ids(path) == [[ANA, BEN], [BEN], []]
    assert connector.purge(select_subjects(ANA)) == {ANA: 1}


@pytest.mark.parametrize("remaining_ids", [[BEN], []])
def test_a_dictionary_that_outlived_the_applications_delete_is_cleared(tmp_path, remaining_ids):
    table = pa.table({"user_id": pa.array([ANA, BEN]).dictionary_encode()})
    mask = pa.array([False, bool(remaining_ids)])
    path = write_file(tmp_path / "rows.parquet", table.filter(mask))
    is_left = ANA.encode() in path.read_bytes()
    assert is_left or not remaining_ids  # The control.
    assert purge_subjects(path, ANA) == {}
    assert ANA.encode() not in path.read_bytes()
    assert read_ids(path) == remaining_ids


@pytest.mark.parametrize("partition", ["user_id", "day"])
def test_categories_leave_every_file_and_keep_their_order(tmp_path, partition):
    def make_categorical(indexes, values, ordered):
        return pa.DictionaryArray.from_arrays(indexes, values, ordered=ordered)

    columns = {
        "user_id": [ANA, BEN, CY],
        "day": [1, 2, 2],
        "name": make_categorical([0, 1, 2], ["Ana Silva", "Ben", "Cy"], False),
        "tier": make_categorical([1, 3, 0], ["low", "only hers", "unused", "high"], True),
    }
    pq.write_to_dataset(pa.table(columns), tmp_path, [partition], compression="none")
    assert all(b"Ana Silva" in path.read_bytes() for path in tmp_path.rglob("*.parquet"))
    assert purge_subjects(tmp_path, ANA) == {ANA: 1}
    stored = read_names_and_bytes(tmp_path)
    assert not any(text in stored for text in (b"Ana Silva", b"only hers", b"ana@", b"ana%40"))
    table = pq.read_table(tmp_path)
    assert table["name"].to_pylist() == ["Ben", "Cy"]
    assert table["tier"].to_pylist() == ["high", "low"]
    assert table["tier"].chunks[-1].dictionary.to_pylist() == ["low", "unused", "high"]


@pytest.mark.parametrize("partitions", [["day"], ["day", "user_id"]])
def test_summary_and_checksum_files_follow_the_data_files(tmp_path, partitions):
    table = make_table(ANA, BEN, CY).append_column("day", pa.array([1, 1, 2]))
    collector = []
    pq.write_to_dataset(table, tmp_path, partitions, metadata_collector=collector)
    schema = table.drop_columns(partitions).schema
    pq.write_metadata(schema, tmp_path / "_metadata", collector)
    pq.write_metadata(schema, tmp_path / "_common_metadata")
    (tmp_path / "_SUCCESS").touch()
    for path in list(tmp_path.rglob("*.parquet")):
        path.with_name(f".{path.name}.crc").write_bytes(b"crc\0")
    assert ANA.encode() in (tmp_path / "_metadata").read_bytes()

    assert purge_subjects(tmp_path, ANA) == {ANA: 1}
    stored = read_names_and_bytes(tmp_path)
    assert not any(text in stored for text in (b"ana@", b"ana%40"))
    summarised = ds.parquet_dataset(tmp_path / "_metadata", partitioning="hive").to_table()
    assert sorted(summarised["user_id"].to_pylist()) == [BEN, CY]
    assert len(list(tmp_path.rglob("*.crc"))) == len(partitions)  # Those of unchanged files.


def test_a_file_that_is_named_after_the_person_goes_with_its_last_row(tmp_path):
    for id in (ANA, BEN):
        write_file(tmp_path / f"{id}.parquet", make_table(id))
    assert purge_subjects(tmp_path, ANA) == {ANA: 1}
    assert [path.stem for path in tmp_path.iterdir()] == [BEN]


def test_a_large_row_group_is_copied_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite, "MAX_BATCH_BYTES", 2000)
    ids = [f"user-{index}" for index in range(500)]
    path = write_file(tmp_path / "rows.parquet", make_table(*ids))
    assert len(purge_subjects(path, *ids[::7])) == 72
    assert read_ids(path) == [id for index, id in enumerate(ids) if index % 7]
    assert pq.read_metadata(path).num_row_groups > 5


@pytest.mark.parametrize("connected_path", [".", "data", "data/rows.parquet"])
@pytest.mark.parametrize(
    ("marker", "table_format"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_a_table_format_is_refused(tmp_path, marker, table_format, connected_path):
    path = write_file(tmp_path / "data/rows.parquet", make_table(ANA))
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(StoreError, match=table_format):
        ParquetFiles(tmp_path / connected_path, "user_id").check()
    with pytest.raises(StoreError, match=table_format):
        purge_subjects(tmp_path / connected_path, ANA)
    assert read_ids(path) == [ANA]


def test_a_directory_with_only_other_formats_fails_the_check(tmp_path):
    connector = ParquetFiles(tmp_path, "user_id")
    (tmp_path / "_SUCCESS").write_text("{}")
    connector.check()
    (tmp_path / "rows.csv").write_text(f"user_id\n{ANA}\n")
    with pytest.raises(StoreError, match="no Parquet file: is it"):
        connector.check()
    write_file(tmp_path / "rows.parquet", make_table(BEN))
    connector.check()


def test_what_could_hide_rows_is_an_error(tmp_path):
    path = write_file(tmp_path / "rows.parquet", make_table(ANA, BEN))
    with pytest.raises(StoreError, match="No such file"):
        purge_subjects(tmp_path / "missing", ANA)
    with pytest.raises(StoreError, match="no Parquet file has"):
        ParquetFiles(tmp_path, "userid", allow_missing_field=True).check()

    (tmp_path / "link").hardlink_to(path)
    assert "hard link" in str(purge_subjects(path, ANA)[ANA])
    (tmp_path / "link").unlink()

    other_path = tmp_path / f"{ANA}-2.parquet"
    other_path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StoreError, match=r"^a Parquet file is being written, or is damaged$"):
        purge_subjects(tmp_path, ANA)
    assert read_ids(path) == [BEN]

    write_file(other_path, pa.table({"customer": [ANA]}))
    with pytest.raises(StoreError, match="allow_missing_field"):
        purge_subjects(tmp_path, ANA)
    assert purge_subjects(tmp_path, ANA, allow_missing_field=True) == {}
