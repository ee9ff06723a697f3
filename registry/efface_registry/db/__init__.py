"""The connection pool, migrations and notifications."""
