"""docker-compose.yml, as far as it can be tested without a Docker engine."""

import json
import re
import secrets
import subprocess
import sys
import tomllib
from urllib.request import ProxyHandler, Request, build_opener

import psycopg
import pytest
import yaml
from compose_runner import (
    COMPOSE_FILE,
    ROOT,
    ComposeRunner,
    get_mounts,
    read_dockerfile_instructions,
    read_services,
)
from deploy_helpers import find_files_containing
from harness import STORES, make_canary, wait_until

from efface.local.servers import POSTGRES_SETTINGS
from efface_registry.config.settings import Settings
from efface_workers.main import list_roles

PASSWORDS = {f"{name}_PASSWORD": secrets.token_hex() for name in ("POSTGRES", "REDIS", "GRAFANA")}
SERVICES = read_services(PASSWORDS)
DEFAULT_SERVICES = [name for name, service in SERVICES.items() if "profiles" not in service]


def test_the_file_fits_the_compose_schema(tmp_path):
    (broken := tmp_path / "broken.yml").write_text(
        COMPOSE_FILE.read_text().replace("read_only:", "readonly:")
    )
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "compose-spec"]
    completed = subprocess.run([*check, "-o", "json", COMPOSE_FILE, broken], capture_output=True)
    report = json.loads(completed.stdout)
    assert {error["filename"] for error in report["errors"]} == {str(broken)}
    assert report["parse_errors"] == []


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_is_not_root_is_checked_and_is_reached_only_on_loopback(name):
    service = SERVICES[name]
    [user] = read_dockerfile_instructions("USER") if "build" in service else [service["user"]]
    assert user.partition(":")[0] not in ("0", "root")
    assert "healthcheck" in service or service["restart"] == "no"
    assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
    assert all((ROOT / source).is_dir() for source in get_mounts(service).values() if "/" in source)


def test_no_password_has_a_default():
    assert set(re.findall(r"\$\{?(\w+PASSWORD..)", COMPOSE_FILE.read_text())) == {
        f"{name}:?" for name in PASSWORDS
    }


def test_it_runs_every_role_and_sets_postgres_up_as_the_local_stack_does(tmp_path):
    commands = [service.get("command", [""]) for service in SERVICES.values()]
    workers = {command[1] for command in commands if command[0] == "worker"}
    assert workers == set(list_roles(Settings(home=tmp_path)))
    server_settings = dict(
        word.removeprefix("--").split("=") for word in SERVICES["postgres"]["command"][1:]
    )
    different = {
        name for name, value in POSTGRES_SETTINGS.items() if server_settings.get(name) != value
    }
    # The stock values of the last two allow base backups, archiving and standbys.
    assert different <= {
        "listen_addresses",
        "unix_socket_permissions",
        "wal_level",
        "max_wal_senders",
    }
    assert not {"wal_level", "max_wal_senders"} & server_settings.keys()


def test_only_the_keyring_worker_and_migrate_can_write_the_keyring():
    mount = "keyring:/var/lib/efface/keyring"
    volumes = {name: SERVICES[name].get("volumes", []) for name in DEFAULT_SERVICES}
    assert {name for name in volumes if mount in volumes[name]} == {"keyring", "migrate"}
    readers = {name for name in volumes if f"{mount}:ro" in volumes[name]}
    assert readers == {*STORES, "scheduler", "search", "service"}


def test_the_image_gets_the_whole_package_and_owns_every_mounted_directory():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    required_paths = {project["project"]["readme"], *(path.partition("/")[0] for path in packages)}
    assert required_paths <= set(
        re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    )
    [home], [setup] = read_dockerfile_instructions("WORKDIR"), read_dockerfile_instructions("RUN")
    created_directories = {f"{home}/{word}" for word in setup.partition("install -d")[2].split()}
    assert {
        path for service in SERVICES.values() if "build" in service for path in get_mounts(service)
    } <= created_directories


def test_the_image_installs_the_extra_of_every_connector():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = project["optional-dependencies"].keys() & project["entry-points"]["efface.stores"]
    dockerfile = (ROOT / "Dockerfile").read_text()
    [extras] = re.findall("^ARG EXTRAS=(.*)", dockerfile, re.MULTILINE)
    assert required <= set(extras.split(","))
    assert re.search(r'pip install .* "\.\[\$EXTRAS\]"', dockerfile)


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    embedder_variables = {
        "EFFACE_EMBEDDER": "word_embedder:WordEmbedder",
        "PYTHONPATH": str(ROOT / "tests"),
    }
    composition = ComposeRunner(
        tmp_path_factory.mktemp("compose"), PASSWORDS, {"efface.env": embedder_variables}
    )
    try:
        composition.up(*DEFAULT_SERVICES)
        yield composition
    finally:
        composition.down()


def run_cli_json(compose, *arguments):
    completed = compose.exec("service", "efface", *arguments, "--json")
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return json.loads(completed.stdout)


def test_its_processes_scrub_a_forget_from_every_volume(compose):
    word, retained_canary = make_canary(), make_canary()
    run_cli_json(compose, "write", "user:ana", "note", word)
    run_cli_json(compose, "write", "user:ben", "note", retained_canary)

    def find_volumes_containing(word):
        return {
            path.split("/")[1]
            for path in find_files_containing(compose.directory, word)
            if "volumes/" in path
        }

    wait_until(lambda: find_volumes_containing(word) == {"stores"})
    receipt = run_cli_json(compose, "forget", "--subject", "ana")
    assert (receipt["status"], receipt["records"], receipt["residue"]) == ("scrubbed", 1, [])
    assert sorted(receipt["cascaded"] + receipt["skipped"]) == STORES
    [keyring_ack] = [ack for ack in receipt["stores"] if ack["store"] == "keyring"]
    assert (keyring_ack["method"], keyring_ack["removed"]) == ("key_destroyed", 1)
    assert find_files_containing(compose.directory, word) == set()
    wait_until(
        lambda: retained_canary in str(run_cli_json(compose, "search", "user:ben", retained_canary))
    )
    assert run_cli_json(compose, "doctor")["ok"]
    assert receipt["id"] in (compose.get_volume_path("journal") / "ledger-v1.jsonl").read_text()


def test_the_documented_backup_command_records_a_backup(compose, tmp_path):
    [command] = re.findall(r"docker compose run .* -v DIR:/backup (.*)", COMPOSE_FILE.read_text())
    service, *arguments = command.replace("/backup", str(tmp_path)).split()
    completed = compose.exec(service, "efface", *arguments)
    assert completed.returncode == 0, completed.stderr
    assert len(run_cli_json(compose, "status")["keyring"]["backups"]) == 1


def test_a_process_without_the_keyring_volume_uses_the_key_service(compose, tmp_path):
    run_cli_json(compose, "write", "user:cy", "note", "tea")
    (tmp_path / "keys").symlink_to(compose.get_volume_path("keys"))
    assert (
        run_cli_json(compose, "read", "user:cy", "note", "--home", str(tmp_path))["value"] == "tea"
    )
    checks = run_cli_json(compose, "doctor", "--home", str(tmp_path))["checks"]
    [check] = [check for check in checks if check["name"] == "record keys"]
    assert check["detail"].startswith("this host reads them from the key service of keyring at")


def test_doctor_reads_a_model_that_the_workers_downloaded(compose):
    repository, commit = compose.get_volume_path("models") / "hub/models--acme--small", "0" * 40
    files = {
        "refs/main": commit,
        f"snapshots/{commit}/config.json": '{"hidden_size": 7}',
        f"snapshots/{commit}/tokenizer.json": "{}",
        f"snapshots/{commit}/onnx/model_quantized.onnx": "graph",
    }
    for name in "modules", "1_Pooling/config", "config_sentence_transformers":
        files[f".no_exist/{commit}/{name}.json"] = ""
    files[f".no_exist/{commit}/sentence_bert_config.json"] = ""
    for name, content in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(content)
    variables = "EFFACE_EMBEDDER=", "EFFACE_MODEL=acme/small", "HF_HUB_OFFLINE=1"
    completed = compose.exec("service", "env", *variables, "efface", "doctor", "--json")
    [check] = [
        check for check in json.loads(completed.stdout)["checks"] if check["name"] == "model"
    ]
    assert re.search(r"the settings name onnx:\w+ \(7\)", check["detail"])


def test_prometheus_finds_a_token_that_reads_the_metrics(compose):
    compose.up("metrics_token")
    [job] = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())[
        "scrape_configs"
    ]
    directory, _, file = job["authorization"]["credentials_file"].rpartition("/")
    token = (
        (compose.get_volume_path(get_mounts(SERVICES["prometheus"])[directory]) / file)
        .read_text()
        .strip()
    )
    [target] = job["static_configs"][0]["targets"]
    url = compose.localize_text("prometheus", f"http://{target}/metrics")
    request = Request(url, headers={"Authorization": f"Bearer {token}"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        assert b"\nefface_" in response.read()


def test_a_stopped_process_ends_cleanly_and_fails_its_health_check(compose):
    stopped = ["inverted_index", "search", "service"]
    assert set(compose.stop(*stopped).values()) <= {0, -15}
    url = compose.localize_text(
        "service", SERVICES["service"]["environment"]["EFFACE_DATABASE_URL"]
    )
    with psycopg.connect(url, password=PASSWORDS["POSTGRES_PASSWORD"]) as advance_time:
        advance_time.execute("UPDATE efface.instances SET seen_at = now() - interval '11 s'")
    wait_until(lambda: compose.is_healthy("embedding_cache"))
    assert [name for name in stopped if compose.is_healthy(name)] == []


def test_nothing_is_written_outside_the_volumes(compose):
    """The containers' own file systems are read-only."""
    containers = compose.directory / "containers"
    inside = {path for path in containers.glob("*/var/lib/efface/*") if not path.is_symlink()}
    assert (inside, len(list(containers.iterdir())) >= 7) == (set(), True)
