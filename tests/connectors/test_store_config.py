"""Stores that are added to or removed from the settings, and invalid store settings."""

import os
import re
from pathlib import Path

import pytest
from application import SECRET, make_email_address
from harness import QUICK_EMBEDDER, STORES, make_canary, wait_until

import efface
from efface.diagnostics.doctor import run_checks
from efface_registry.config.settings import load_settings
from efface_workers.instances.store_config import load_store_configs
from efface_workers.provision import provision_installation

GUIDE = (Path(__file__).parents[2] / "docs/how-to/writing-a-store.md").read_text()
AVATARS = '[stores.avatars]\ntype = "avatars"\nby = "subject"\npath = "../pictures"\n'
FILES = '[stores.files]\ntype = "guide:JsonFiles"\n'


@pytest.fixture
def guide_package(tmp_path, monkeypatch):
    """The guide's code as an installed package, with an entry point."""
    (info := tmp_path / "site" / "guide-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: guide\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[efface.stores]\navatars = guide:Avatars\n")
    code = re.findall(r"^```python\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
    (info.parent / "guide.py").write_text("\n".join(code))
    monkeypatch.setenv("PYTHONPATH", f"{info.parent}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.syspath_prepend(info.parent)


def test_the_guides_stores_are_added_later_and_never_removed_silently(
    new_stack, tmp_path, guide_package
):
    early, pending, held, late = subjects = [make_email_address() for _ in range(4)]
    (pictures := tmp_path / "pictures").mkdir()
    for subject in subjects:
        (pictures / f"{subject}.png").touch()

    def list_avatar_owners():
        return {file.stem for file in pictures.iterdir()}

    stack = new_stack().start()
    with stack.connect() as mem:
        mem.write(f"user:{late}", "note", canary := make_canary())
        first = mem.forget_subject(early)
        mem.hold(held, reason="CASE-1")
        mem.write(f"user:{held}", "note", "evidence")
        mem.forget_subject(held)
        stack.configure(QUICK_EMBEDDER + AVATARS + FILES)
        for erase in (
            lambda new_client: new_client.forget_subject(late),
            lambda new_client: new_client.link(early, late, confirm=True),
            lambda new_client: new_client.release(held, reason="CASE-1"),
        ):
            with stack.connect() as new_client, pytest.raises(efface.SetupError, match="efface up"):
                erase(new_client)
        with stack.pause_processes("inverted_index"):
            open_request = mem.forget_subject(pending, wait="fenced")
            provision_installation(stack.settings)

    with stack.start().connect() as mem:
        wait_until(lambda: "files files" in stack.find_residue(canary)[canary])
        # No store needed their plain ids when they were forgotten, so the ids must be resent.
        released = mem.release(held, reason="CASE-1", wait="fenced")
        for request, subject in ((open_request, pending), (released, held)):
            assert "lacks the plain form" in wait_until(lambda r=request: get_store_error(mem, r))
            wait_until(lambda r=request: suspend_retries(stack, r))
            mem.forget_subject(subject)
            assert "avatars" in mem.receipt(request.id, "erased").cascaded
        assert list_avatar_owners() == {early, late}
        repeated = mem.forget_subject(early)
        assert (repeated.id != first.id, repeated.cascaded, list_avatar_owners()) == (
            True,
            ["avatars"],
            {late},
        )
        assert "files" in mem.forget(f"user:{late}", "note", wait="scrubbed").cascaded
        assert stack.find_residue(canary, early, pending, held) == {}

    stack.configure(QUICK_EMBEDDER + AVATARS.replace('"subject"', '"reference"'))
    with pytest.raises(efface.EffaceError, match="another `tenant` or `by`"):
        provision_installation(stack.settings)

    stack.configure(QUICK_EMBEDDER)
    with stack.start().connect() as mem:
        last = mem.forget_subject(late, wait="fenced")
        wait_until(lambda: mem.receipt(last.id).pending == ["avatars", "files"])
        assert "no longer in the settings" in get_store_error(mem, last)
        removed_stores = [
            check.name
            for check in run_checks(str(stack.home))
            if "left the settings" in check.detail
        ]
        assert removed_stores == ["avatars", "files"]
        stack.run_sql(
            "UPDATE efface.instances SET seen_at = NULL WHERE name = ANY (%s)", removed_stores
        )
        for name in removed_stores:
            mem.retire_dead_instance(name, reason="GONE")
        outcomes = {
            store_result.store: store_result.outcome
            for store_result in mem.receipt(last.id, "erased").stores
        }
        assert (outcomes["avatars"], outcomes["files"], list_avatar_owners()) == (
            "retired",
            "retired",
            {late},
        )


def test_a_database_that_is_older_than_a_store_is_not_opened_without_it(new_stack):
    stack = new_stack().start()
    stack.configure(QUICK_EMBEDDER + AVATARS)
    with stack.connect() as mem, stack.pause_processes("scheduler", "service", *STORES):
        stack.run_sql("UPDATE efface.installation SET verified_epoch = 'another server'")
        with pytest.raises(efface.SetupError, match=r"stores\.avatars"):
            mem.holds()


MASKED_TABLE_AND_SHARED_KEYS = """
[stores.orders]
type = "postgres"
by = "subject"
url = "{app.postgres.url}"
table = "masked_orders"
column = "email"
set_null = ["email"]

[stores.chats]
type = "redis"
by = "subject"
url = "{app.redis_url}"
keys = ["thread:{{id}}:*", "thread:*:{{id}}"]
"""


def test_a_receipt_names_a_masked_store_and_waits_for_another_persons_hold(new_stack, app):
    ana, ben = make_email_address(), make_email_address()
    app.run_sql("CREATE TABLE masked_orders (email text)")
    app.run_sql("INSERT INTO masked_orders VALUES (%s), (%s)", f"Ana <{ana}>", ben)
    app.cache.set(shared_key := f"thread:{ana}:{ben}", 1)
    stack = new_stack(QUICK_EMBEDDER + MASKED_TABLE_AND_SHARED_KEYS.format(app=app)).start()
    with stack.connect() as mem:
        mem.hold(ben, reason="CASE-1")
        request = mem.forget_subject(ana, wait="fenced")
        assert "legal hold" in wait_until(lambda: get_store_error(mem, request, "chats"))
        assert app.cache.exists(shared_key)
        mem.release(ben, reason="CASE-1")
        receipt = mem.receipt(request.id, "scrubbed")
    assert (receipt.entries, receipt.not_scrubbed) == (2, {"orders": "masked"})
    assert not app.cache.exists(shared_key)
    assert app.run_sql("SELECT * FROM masked_orders ORDER BY 1") == [(ben,), (None,)]
    app.run_sql("DROP TABLE masked_orders")


def suspend_retries(stack, receipt):
    """Postpone the retry of `receipt` indefinitely. Returns no rows if an attempt may be running.

    Only a resent id then resumes it, so the new request cannot purge the entry first.
    """
    query = """
        UPDATE efface.outbox SET retry_at = 'infinity'
        WHERE position = %s AND retry_at > clock_timestamp() RETURNING position
    """
    return stack.run_sql(query, receipt.position)


def get_store_error(memory, receipt, store="avatars"):
    return next(
        store_result.error
        for store_result in memory.receipt(receipt.id).stores
        if store_result.store == store
    )


REDIS = 'type = "redis"\nby = "subject"\nurl = "unix:///nowhere"\n'


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('by = "subject"', "missing required field `type`"),
        ('type = "mongo"\nby = "subject"', "one of .*'postgres'"),
        ('type = "no.such:Class"\nby = "subject"', "cannot be loaded"),
        ('type = "pathlib:Path"\nby = "subject"', "dataclass"),
        ('type = "faiss"\npath = "x"', "`by` must be"),
        ('type = "faiss"\nby = "user"\npath = "x"', r"\$\.by"),
        ('type = "faiss"\nby = "subject"', "missing required field `path`"),
        ('type = "faiss"\nby = "subject"\npath = 7', r"\$\.path"),
        ('type = "faiss"\nby = "subject"\npath = "x"\nscrubs = true', "`scrubs` is not one of"),
        ('type = "faiss"\nby = "subject"\npath = { env = "NOT_SET_AT_ALL" }', "is not set"),
        ('type = "qdrant"\nby = "subject"\ncollection = "x"', "either `url` or `path`"),
        (
            'type = "whoosh"\nby = "subject"\npath = "x"\nfield = "f"\nparents = "post"',
            "and a term",
        ),
        (REDIS + "keys = []", "must list a pattern"),
        (REDIS + 'keys = "user:{id}"', "Expected `array`"),
        (REDIS + 'keys = ["user:*"]', "must hold {id} once"),
        (REDIS + 'keys = ["user:{id}*"]', "longer ids"),
        (REDIS + 'keys = ["user:**:{id}"]', "only at its end"),
        (REDIS + 'keys = ["u:{id}:**"]\nids_hold_separator = true', "longer ids"),
        ('type = "redis"\nby = "subject"\nurl = "hunter2"\nkeys = ["{id}"]', "must start with"),
        (
            'type = "postgres"\nby = "subject"\nurl = "hunter2"\ntable = "t"\ncolumn = "c"',
            "connection string",
        ),
        (
            'type = "postgres"\nby = "subject"\nurl = ""\ntable = "t"\ncolumn = "c"',
            "connection string",
        ),
        (
            f'type = "webhook"\nby = "subject"\nurl = "hunter2"\nsecret = "{SECRET}"',
            "https",
        ),
    ],
)
def test_an_invalid_table_is_refused_by_name_without_its_secrets(tmp_path, table, cause):
    (tmp_path / "efface.toml").write_text(f"[stores.mine]\n{table}")
    with pytest.raises(efface.SetupError, match=rf"\[stores.mine\] is wrong: .*{cause}") as raised:
        load_store_configs(load_settings(tmp_path))["mine"].create_store()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["redis", "jobs", "embedding_cache", "Users", "a-2", '"../up"'])
def test_a_name_that_could_clash_is_refused(tmp_path, name):
    (tmp_path / "efface.toml").write_text(f'[stores.{name}]\ntype = "faiss"')
    with pytest.raises(efface.SetupError, match="name"):
        load_store_configs(load_settings(tmp_path))
