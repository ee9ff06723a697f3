"""An externally managed server: TLS only, an ordinary owner role, archiving and a standby."""

import json
import secrets
import subprocess

import httpx2
import pytest
import trustme
from backup_helpers import run_postgres_tool
from compose_runner import ROOT
from deploy_helpers import LOOPBACK, TcpPostgres, find_files_containing
from harness import QUICK_EMBEDDER, STORES, Stack, make_canary, search_keys, wait_until
from prometheus_client.parser import text_string_to_metric_families

from efface.local.servers import POSTGRES_SETTINGS
from efface.local.state import get_local_url

OWNER = "Efface-App"  # A name that needs quotes.
PASSWORD = secrets.token_hex()
AUTHORITY = trustme.CA()


class StockPostgres(TcpPostgres):
    """None of the local stack's settings, and TCP access only by TLS with a password."""

    def _write_config(self):
        local_setting_names = POSTGRES_SETTINGS.keys() - {
            "listen_addresses",
            "port",
            "unix_socket_permissions",
        }
        self._settings = {
            name: self._settings[name] for name in self._settings.keys() - local_setting_names
        }
        self._settings |= {
            "ssl": "on",
            "log_statement": "all",
            "archive_mode": "on",
            "archive_command": "mkdir -p archive && cp %p archive/%f",
        }
        super()._write_config()
        certificate = AUTHORITY.issue_cert(LOOPBACK)
        certificate.cert_chain_pems[0].write_to_path(self.data_directory / "server.crt")
        certificate.private_key_pem.write_to_path(self.data_directory / "server.key")
        (self.data_directory / "server.key").chmod(0o600)
        (self.data_directory / "pg_hba.conf").write_text(
            "local all efface trust\n"
            f"hostssl efface all {LOOPBACK}/32 scram-sha-256\n"
            f"hostssl replication replicator {LOOPBACK}/32 scram-sha-256\n"
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    postgres = StockPostgres(tmp_path_factory.mktemp("external"))
    postgres.start()
    postgres.execute_as_admin(
        f"""CREATE ROLE "{OWNER}" LOGIN PASSWORD '{PASSWORD}'""",
        f'ALTER DATABASE efface OWNER TO "{OWNER}"',
    )
    yield postgres
    postgres.stop()


@pytest.fixture
def standby(server, tmp_path):
    """A streaming standby, which holds a replication slot on `server`."""
    connection_string = f"host={LOOPBACK} port={server.port} user=replicator password={PASSWORD}"
    connection_string += " sslcert=absent"  # The default is in a home that the server cannot read.
    server.execute_as_admin(f"CREATE ROLE replicator REPLICATION LOGIN PASSWORD '{PASSWORD}'")
    postgres = StockPostgres(tmp_path / "standby")
    run_postgres_tool(
        *("pg_basebackup", "-d", connection_string, "-D", postgres.data_directory),
        *("--write-recovery-conf", "--create-slot", "--slot=standby", "--checkpoint=fast"),
        "--no-sync",
    )
    postgres.start()
    yield postgres
    postgres.stop()


def make_home(authority, directory, server, sslmode="verify-full"):
    authority.cert_pem.write_to_path(root := directory / "root.pem")
    url = f"postgresql://{OWNER}:{PASSWORD}@{LOOPBACK}:{server.port}/efface"
    settings = f"database_url = '{url}?sslmode={sslmode}&sslrootcert={root}'"
    return Stack(directory / "home", QUICK_EMBEDDER + settings)


@pytest.fixture(scope="module")
def stack(server, tmp_path_factory):
    external = make_home(AUTHORITY, tmp_path_factory.mktemp("client"), server).start()
    yield external
    external.stop()


def test_every_session_is_an_ordinary_roles_and_encrypted(server, stack):
    sessions = server.execute_as_admin(
        """
        SELECT DISTINCT usename, usesuper, ssl
        FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) JOIN pg_user USING (usename)
        WHERE application_name ~ '^efface'
        """
    )
    assert sessions == [(OWNER, False, True)]


@pytest.mark.parametrize(
    ("authority", "sslmode", "cause"),
    [(trustme.CA(), "verify-full", "certificate verify failed"), (AUTHORITY, "disable", "pg_hba")],
)
def test_a_refused_connection_gives_its_cause_and_no_password(
    server, tmp_path, authority, sslmode, cause
):
    completed = make_home(authority, tmp_path, server, sslmode).run_cli("migrate")
    assert (completed.returncode, cause in completed.stderr, PASSWORD in completed.stderr) == (
        1,
        True,
        False,
    )


def test_with_archiving_and_a_standby_a_forget_is_scrubbed_and_nothing_is_reported(
    server, standby, stack, mem, tmp_path
):
    word, retained_canary = make_canary(), make_canary()
    mem.write("user:ana", "note", word)
    mem.replicate("user:ana", "note", to="team:copy")
    mem.write("user:ben", "note", retained_canary)
    mem.sync()
    assert stack.find_residue(word)

    receipt = mem.forget_subject("ana", wait="scrubbed")
    assert (receipt.status, receipt.residue, receipt.cascaded) == ("scrubbed", [], STORES)
    assert not stack.find_residue(word)
    assert search_keys(mem, "user:ben", retained_canary) == ["note"]

    [(segment,)] = server.execute_as_admin("SELECT pg_walfile_name(pg_switch_wal())")
    archived_query = f"SELECT 1 FROM pg_stat_archiver WHERE last_archived_wal >= '{segment}'"
    wait_until(lambda: server.execute_as_admin(archived_query))
    wait_until(lambda: standby.execute_as_admin("SELECT 1 FROM efface.requests"))
    assert server.execute_as_admin("SELECT active FROM pg_replication_slots") == [(True,)]
    assert "efface.get_receipt" in server.log.read_text()  # The statement log is also scanned.
    for home in (server.home, standby.home):
        assert find_files_containing(home, word) == set()
        assert find_files_containing(home, retained_canary) == set()

    assert_firing_alerts(stack, mem, tmp_path, ["EffaceKeyringHasNoSecondCopy"])
    stack.run_cli_json("keyring", "backup", tmp_path / "backup")
    assert_firing_alerts(stack, mem, tmp_path, [])
    checks = stack.run_cli_json("doctor")["checks"]
    assert [check for check in checks if check["result"] != "ok"] == []


def assert_firing_alerts(stack, mem, directory, expected_names):
    """Evaluate the alert rules as if the current metrics had been scraped for an hour."""
    headers = {"Authorization": f"Bearer {mem.create_token('viewer').token}"}
    response = httpx2.get(f"{get_local_url(stack.home)}/metrics", headers=headers, trust_env=False)
    input_series = [{"series": 'up{job="efface"}', "values": "1x60"}]
    for family in text_string_to_metric_families(response.raise_for_status().text):
        for sample in family.samples:
            labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
            series = f'{sample.name}{{job="efface",{labels}}}'
            input_series.append({"series": series, "values": f"{sample.value:f}x60"})
    query_test = {
        "expr": "count by (alertname) (ALERTS)",
        "eval_time": "1h",
        "exp_samples": [
            {"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected_names
        ],
    }
    rule_test = {
        "rule_files": [str(ROOT / "deploy/prometheus/alerts.yml")],
        "tests": [
            {"interval": "1m", "input_series": input_series, "promql_expr_test": [query_test]}
        ],
    }
    (path := directory / "alerts.test.yml").write_text(json.dumps(rule_test))
    process = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_a_client_reconnects_after_the_server_has_ended_its_idle_session(server, stack, mem):
    mem.write("user:dee", "note", "text")
    database = mem.session.database
    with database.connection() as connection:
        connection.execute("SET idle_session_timeout = 10")
        session = f"SELECT pid FROM pg_stat_activity WHERE pid = {connection.info.backend_pid}"
    wait_until(lambda: not server.execute_as_admin(session))
    assert mem.forget_subject("dee").records == 1
