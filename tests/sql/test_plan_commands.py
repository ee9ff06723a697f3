"""`efface plan`, in a home that has only settings and a plan."""
# ruff: noqa: F811

import json

import pytest
from click.testing import CliRunner
from draft_helpers import SHOP_DECISIONS, SHOP_SQL, create_draft, fill_decisions
from sql_servers import sqlite_database  # noqa: F401

import efface
from efface.cli import main


@pytest.fixture
def home(sqlite_database, tmp_path):
    plan = fill_decisions(create_draft(sqlite_database, SHOP_SQL), **SHOP_DECISIONS)
    (tmp_path / "plan.toml").write_text(plan)
    (tmp_path / "efface.toml").write_text(
        f'[stores.shop]\ntype = "sql"\nurl = "{sqlite_database.url}"\nplan = "plan.toml"\n'
        '[stores.cache]\ntype = "redis"\nby = "subject"\nurl = { env = "UNSET_CACHE_URL" }\n'
    )
    return tmp_path


def run_plan_command(home, *arguments):
    return CliRunner().invoke(main, ["plan", *arguments, "--home", str(home)])


def test_draft_prints_the_plan_and_refuses_a_mistyped_table(home, sqlite_database):
    arguments = ["draft", "--url", sqlite_database.url, "--column", "email", "--table"]
    result = run_plan_command(home, *arguments, "Customer")
    assert result.stdout == efface.draft_plan(sqlite_database.url, table="customer", column="email")
    result = run_plan_command(home, *arguments, "customers")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "Did you mean customer?" in result.stderr


def test_check_passes_and_gives_a_statement_for_each_missing_index(home, sqlite_database):
    result = run_plan_command(home, "check")
    assert result.exit_code == 0
    assert "each erasure scans payment for customer_id" in result.stdout
    sqlite_database.run_sql(*(line for line in result.stdout.splitlines() if "CREATE" in line))
    assert run_plan_command(home, "check", "shop").stdout == "shop: passed (0 errors, 0 warnings)\n"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("CREATE TABLE wishlist (customer_id integer)", "the table wishlist is not in the plan"),
        ("ALTER TABLE customer ADD nickname text", "customer.nickname is not in the plan"),
        ("DROP TABLE payment", "there is no such table: payment"),
    ],
)
def test_check_fails_on_drift(home, sqlite_database, statement, message):
    sqlite_database.run_sql(statement)
    result = run_plan_command(home, "check", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["ok"]) == (1, False)
    assert message in document["stores"][0]["findings"][0]["message"]


def test_a_new_column_is_drift_in_a_table_with_nothing_to_mask(home, sqlite_database):
    draft = efface.draft_plan(sqlite_database.url, table="customer", column="email")
    (home / "plan.toml").write_text(fill_decisions(draft, "mask"))
    assert efface.check_plans(home=home)[0].ok
    sqlite_database.run_sql("ALTER TABLE payment ADD card_holder text")
    [check] = efface.check_plans(home=home)
    assert not check.ok
    assert "payment.card_holder is not in the plan" in check.findings[0].message


def test_check_fails_if_it_checks_nothing(home, sqlite_database):
    assert "store must be one of shop" in run_plan_command(home, "check", "shp").stderr
    (sqlite_database.data_directory / "app.db").unlink()
    assert run_plan_command(home, "check").exit_code == 1
    (home / "efface.toml").write_text("")
    assert run_plan_command(home, "check").exit_code == 2


@pytest.mark.parametrize(
    ("settings", "matched_type", "emitted_type", "expected_error"),
    [
        ("", "user_id", "user_id", None),
        ("", "userid", "user_id", "matches the id type userid"),
        ('id_type = "user_id"', "user_id", "users_id", "emits the id type users_id"),
        ('id_type = "employee_id"', "employee_id", "user_id", None),
    ],
)
def test_check_fails_on_a_mistyped_id_type(
    home, settings, matched_type, emitted_type, expected_error
):
    plan_path, settings_path = home / "plan.toml", home / "efface.toml"
    plan = plan_path.read_text().replace('= "customer_id"', f'= "{emitted_type}"')
    section = "[tables.payment]\n"
    plan_path.write_text(plan.replace(section, f'{section}match.customer_id = "{matched_type}"\n'))
    settings_path.write_text(settings_path.read_text() + settings)
    [check] = efface.check_plans(home=home)
    errors = [finding.message for finding in check.findings if finding.severity == "error"]
    assert [expected_error in error for error in errors] == [True] * bool(expected_error)


def test_a_mistyped_store_or_table_is_named(home, sqlite_database):
    assert "not shp" in run_plan_command(home, "check", "shp").stderr
    arguments = ["draft", "--url", sqlite_database.url, "--column", "email", "--table"]
    assert "custmer is not a table" in run_plan_command(home, *arguments, "custmer").stderr
    assert "hunter2" not in run_plan_command(home, *arguments, "mysql://u:hunter2@db").stderr
