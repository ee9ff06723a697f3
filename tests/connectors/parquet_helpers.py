"""Writers and readers of Parquet files, independent of the connector."""

import pyarrow as pa
import pyarrow.parquet as pq
from application import select_subjects

from efface_stores.connectors.parquet_files import ParquetFiles

ANA, BEN, CY = "ana@example.com", "ben@example.com", "cy@example.com"


def make_table(*user_ids):
    return pa.table({"user_id": user_ids, "note": [f"note of {id}" for id in user_ids]})


def write_file(path, table, **options):
    """Write without compression, so that a scan of the bytes finds every value."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **{"compression": "none"} | options)
    return path


def encode_table(table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="none")
    return sink.getvalue().to_pybytes()


def read_ids(path):
    return pq.read_table(path)["user_id"].to_pylist()


def read_names_and_bytes(directory):
    return b"\n".join(
        bytes(path.relative_to(directory)) + (path.read_bytes() if path.is_file() else b"")
        for path in sorted(directory.rglob("*"))
    )


def purge_subjects(path, *ids, field="user_id", **options):
    return ParquetFiles(path, field, **options).purge(select_subjects(*ids))
