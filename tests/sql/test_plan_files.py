"""Reading plan files and URLs."""

import pytest
from sql_helpers import SHOP_PLAN

from efface_stores.protocol import StoreError
from efface_stores.sql.plan import PlanEdge, PlanError, load_plan, parse_plan
from efface_stores.sql.store import SqlStore

USERS = '[tables.users]\nmatch = { email = "email" }\n'
DELETE = USERS + 'action = "delete"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"no \[tables.NAME\]"),
        ("[tables.users", "not TOML"),
        ("[table.users]", "`table` is unknown"),
        (USERS, "`action` must be"),
        (USERS + "action = []", "`action` must be"),
        (USERS + 'action = "review"', "choose delete, mask, retain or ignore"),
        (USERS + 'action = "retain"', "`reason` must be a code"),
        (USERS + 'action = "mask"', "needs `set` or `set_null`"),
        (USERS + 'action = "delete"\nmatches = 1', "`matches` is not a key"),
        (USERS + 'action = "mask"\nset_null = "name"', "must be a list"),
        (USERS + 'action = "mask"\nset_null = ["a"]\nkeep = ["a"]', "more than once"),
        (DELETE + '[tables.cart]\naction = "delete"', "no `match` or `join` leads to it"),
        (DELETE + '[tables.cart]\naction = "delete"\njoin = { a = "user.id" }', "TABLE.COLUMN"),
        (DELETE + '[tables.sales.cart]\naction = "delete"', "Quote a name"),
        ('[tables.users]\naction = "ignore"', "no table has `match`"),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(PlanError, match=rf"plan\.toml is invalid: .*{cause}"):
        load_plan(tmp_path / "plan.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_is_the_same_plan(tmp_path, encoding):
    (tmp_path / "plan.toml").write_text(SHOP_PLAN, encoding, newline="\r\n")
    assert load_plan(tmp_path / "plan.toml") == parse_plan(SHOP_PLAN)


def test_edges_include_composite_joins_and_emitted_ids():
    key = ("customer_id", "number")
    assert {
        PlanEdge("cart", key, "cart_line", key),
        PlanEdge("customer", ("id",), "event", ("payload.user.id",), "customer_id"),
    } < set(parse_plan(SHOP_PLAN).list_edges())


@pytest.mark.parametrize("url", ["", "hunter2", "oracle://a:hunter2@b/c", "sqlite://", "mysql://b"])
def test_a_bad_url_is_refused_without_being_quoted(tmp_path, url):
    with pytest.raises(ValueError, match="`url`") as error:
        SqlStore(url, tmp_path / "plan.toml")
    assert "hunter2" not in str(error.value)


def test_a_missing_sqlite_file_is_an_error_and_is_not_created(tmp_path):
    (tmp_path / "plan.toml").write_text(DELETE)
    with pytest.raises(StoreError, match="does not exist"):
        SqlStore("sqlite:///typo.db", tmp_path / "plan.toml").check()
    assert [path.name for path in tmp_path.iterdir()] == ["plan.toml"]
