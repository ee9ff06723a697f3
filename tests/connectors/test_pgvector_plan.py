"""The documented settings for LangChain's PGVector, on its tables in plain Postgres."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from sql_servers import create_database
from vector_helpers import ANA, select_subjects

from efface_stores.connectors.postgres_table import PostgresTable
from efface_stores.sql.store import SqlStore

GUIDE = Path(__file__).parents[2] / "docs" / "how-to" / "agent-stores.md"
SCHEMA = f"""
    CREATE TABLE langchain_pg_collection (
        uuid uuid PRIMARY KEY, name varchar NOT NULL UNIQUE, cmetadata json);
    CREATE TABLE langchain_pg_embedding (
        id varchar PRIMARY KEY,
        collection_id uuid REFERENCES langchain_pg_collection ON DELETE CASCADE,
        embedding real[], document varchar, cmetadata jsonb);
    CREATE INDEX ix_cmetadata_gin ON langchain_pg_embedding USING gin (cmetadata jsonb_path_ops);
    INSERT INTO langchain_pg_collection VALUES (gen_random_uuid(), 'a'), (gen_random_uuid(), 'b');
    INSERT INTO langchain_pg_embedding
    SELECT name || number, uuid, ARRAY[number, 1], 'note', metadata::jsonb
    FROM langchain_pg_collection, (VALUES
        (1, '{{"user_id": "{ANA.title()}"}}'), (2, '{{"user_id": "bo@example.com"}}'),
        (3, '{{"editor": "{ANA}"}}'), (4, NULL)) documents (number, metadata)
"""


@pytest.mark.parametrize("store_type", ["sql", "postgres"])
def test_a_persons_documents_are_erased_from_every_collection(store_type, tmp_path):
    database = create_database("postgresql", tmp_path)
    database.run_sql(SCHEMA)
    [plan] = re.findall(r"```toml\n(\[tables\..*?)```", GUIDE.read_text(), re.DOTALL)
    (tmp_path / "pgvector.toml").write_text(plan)
    connector = (
        SqlStore(database.url, tmp_path / "pgvector.toml")
        if store_type == "sql"
        else PostgresTable(database.url, "langchain_pg_embedding", "cmetadata.user_id")
    )
    with closing(connector):
        connector.check()
        assert {entry.data["id"] for entry in connector.export(select_subjects(ANA))} == {
            "a1",
            "b1",
        }
        assert connector.purge(select_subjects(ANA)) == {ANA: 2}
        assert connector.purge(select_subjects(ANA)) == {}
    remaining_ids = {id for (id,) in database.run_sql("SELECT id FROM langchain_pg_embedding")}
    assert remaining_ids == {"a2", "a3", "a4", "b2", "b3", "b4"}
    assert database.run_sql("SELECT count(*) FROM langchain_pg_collection") == [(2,)]
