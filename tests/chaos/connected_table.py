"""The application's side of the connected Postgres table."""

import psycopg

import efface

STORE_NAME = "customers"


class ConnectedTable:
    def __init__(self, url):
        self._url = url

    def format_settings(self, tenant):
        return (
            f'[stores.{STORE_NAME}]\ntype = "postgres"\nby = "subject"\ntenant = "{tenant}"\n'
            f'url = "{self._url}"\ntable = "{STORE_NAME}"\ncolumn = "subject"\n'
        )

    def create_table(self):
        self._execute_query(f"CREATE TABLE {STORE_NAME} (subject text, word text)")

    def insert_row(self, subject, word):
        self._execute_query(f"INSERT INTO {STORE_NAME} VALUES (%s, %s)", subject, word)

    def fetch_words(self):
        return [word for (word,) in self._execute_query(f"SELECT word FROM {STORE_NAME}")]

    def _execute_query(self, query, *arguments):
        try:
            with psycopg.connect(self._url, autocommit=True, connect_timeout=5) as connection:
                cursor = connection.execute(query, arguments)
                return cursor.fetchall() if cursor.description else []
        except psycopg.OperationalError as error:
            raise efface.Unavailable(f"Table {STORE_NAME}: {type(error).__name__}") from None
