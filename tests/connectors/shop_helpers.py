"""Helpers for the shop's `users` table, its uploads and their results in a receipt."""

from harness import make_canary, wait_until


def insert_users(app, *emails):
    app.run_sql("INSERT INTO users (email) SELECT unnest(%s::text[])", list(emails))


def count_users(app, *emails):
    return len(app.run_sql("SELECT FROM users WHERE email = ANY (%s)", list(emails)))


def create_upload(app, memory, **lineage):
    memory.track("uploads", [name := make_canary()], **lineage)
    app.cache.set(f"upload:{name}", "bytes")
    return name


def is_uploaded(app, name):
    return bool(app.cache.exists(f"upload:{name}"))


def get_store_result(receipt, store):
    [store_result] = [result for result in receipt.stores if result.store == store]
    return store_result


def wait_for_store_error(memory, receipt, store):
    return wait_until(lambda: get_store_result(memory.receipt(receipt.id), store).error)
