"""The registry in Postgres: records, fences, the ledger, and each store's pending work."""
