import itertools
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest

from efface.local.process import Process, wait_until
from efface.local.servers import Postgres, Redis
from efface.local.stack import start_stack, stop_stack
from efface.local.state import list_processes
from efface.local.supervisor import MAX_BACKOFF_SECONDS, ProcessMonitor
from efface_registry.config.settings import load_settings
from efface_registry.errors import SetupError
from efface_workers.main import list_roles

SERVERS = {"postgres", "redis"}


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("stack") / ('Zoë\'s "memory" 記憶 ' * 6)
    yield home
    stop_stack(home)


@pytest.fixture
def home(shared_home):
    start_stack(shared_home)
    return shared_home


def get_process_names(home):
    return {"supervisor", "service", *SERVERS, *list_roles(load_settings(home))}


def find_live_processes(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return {name for name, pid in pids.items() if is_alive(pid)}


def kill_processes(pids):
    for pid in pids.values():
        os.kill(pid, signal.SIGKILL)
    assert wait_until(lambda: not find_live_processes(pids), 30)


def can_query(home):
    with psycopg.connect(load_settings(home).database_url) as connection:
        return connection.execute("SELECT true").fetchone()[0]


def test_two_ups_at_once_start_one_stack(shared_home):
    stop_stack(shared_home)
    steps = []
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: start_stack(shared_home, steps.append), range(2)))
    assert steps.count("Starting Postgres") == 1
    assert list_processes(shared_home).keys() == get_process_names(shared_home)
    assert can_query(shared_home)


def test_up_changes_nothing_in_a_healthy_stack(home):
    before = list_processes(home)
    start_stack(home)
    assert list_processes(home) == before


def test_the_roles_cannot_dump_core(home):
    if not hasattr(resource, "prlimit"):
        pytest.skip("Only Linux shows another process's limits.")
    for name in ("supervisor", "redis", *list_roles(load_settings(home))):
        assert resource.prlimit(list_processes(home)[name], resource.RLIMIT_CORE) == (0, 0)


def test_an_exited_process_is_restarted_and_a_suspended_one_is_not(home):
    before = list_processes(home)
    crashing_process = {name: before[name] for name in ("postgres", "redis", "scheduler")}
    os.kill(before["search"], signal.SIGSTOP)
    try:
        kill_processes(crashing_process)
        assert wait_until(lambda: list_processes(home).keys() == before.keys(), 60)
        assert psutil.Process(before["search"]).status() == psutil.STATUS_STOPPED
    finally:
        os.kill(before["search"], signal.SIGCONT)
    assert wait_until(Postgres(home).is_ready, 60)
    assert can_query(home)
    assert list_processes(home)["supervisor"] == before["supervisor"]


def test_a_crash_loop_backs_off_until_the_process_stays_up(tmp_path):
    class CrashingProcess(Process):
        def launch(self):
            launches.append(now)

    launches = []
    watch = ProcessMonitor(CrashingProcess(tmp_path, "doomed"), launched_at=0)
    for tick in range(1000):
        watch.restart_if_exited(now := tick / 8)
    delays = [later - earlier for earlier, later in itertools.pairwise(launches)]
    assert delays == sorted(delays)
    assert delays[0] < 0.2
    assert delays[-1] == pytest.approx(MAX_BACKOFF_SECONDS, abs=0.2)

    watch = ProcessMonitor(watch.process, launched_at=0, crash_count=watch.crash_count)
    watch.restart_if_exited(now := 3600)
    assert launches[-1] == 3600


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("audit_seconds = -1", "audit_seconds"),
        ('[stores.users]\ntype = "postgres"\nby = "subject"\ncolum = "email"', "colum"),
        ('callback_url = "https://shop.invalid"\ncallback_secret = "short"', "callback_secret"),
        ('jobs_broker_url = "redis+socket://{home}/missing.sock"', "jobs_broker_url"),
        ('database_url = "host={home}"', "not stopped"),
        ('model = "{home}/missing"', "has no config.json"),
    ],
)
def test_a_wrong_setting_is_refused_and_the_stack_runs_on(home, tmp_path, settings, message):
    before = list_processes(home)
    (home / "efface.toml").write_text(settings.format(home=tmp_path))
    try:
        with pytest.raises(SetupError, match=message):
            start_stack(home)
    finally:
        (home / "efface.toml").unlink()
    assert list_processes(home) == before


def test_changed_settings_restart_the_roles_and_a_users_broker_replaces_ours(home, tmp_path):
    before = list_processes(home)
    broker = Redis(tmp_path)
    broker.start()
    (home / "efface.toml").write_text(f'broker_url = "{broker.url}"\n')
    try:
        start_stack(home)
        assert find_live_processes(before) == {"postgres"}
        assert list_processes(home).keys() == before.keys() - {"redis"}
        assert "broker_url" not in (home / "local.toml").read_text()
    finally:
        (home / "efface.toml").unlink()
        stop_stack(home)
        assert stop_stack(tmp_path)


def test_after_the_supervisor_is_killed_the_next_takes_over_its_servers(home):
    before = list_processes(home)
    kill_processes({"supervisor": before["supervisor"]})
    start_stack(home)
    assert find_live_processes(before) == SERVERS
    assert list_processes(home).keys() == before.keys()
    kill_processes({"redis": before["redis"]})
    assert wait_until(Redis(home).is_ready, 60)


def test_the_stack_starts_again_after_everything_is_killed(home):
    before = list_processes(home)
    kill_processes({"supervisor": before.pop("supervisor")})
    kill_processes(before)
    assert list_processes(home) == {}
    start_stack(home)
    assert list_processes(home).keys() == get_process_names(home)
    assert can_query(home)


def test_down_ends_suspended_and_orphaned_processes(home):
    before = list_processes(home)
    kill_processes({"supervisor": before["supervisor"]})
    for name in ("postgres", "scheduler"):
        os.kill(before[name], signal.SIGSTOP)
    assert stop_stack(home) is True
    assert not find_live_processes(before)
    assert list_processes(home) == {}
    assert stop_stack(home) is False
    assert load_settings(home).database_url is None


def test_a_failed_start_gives_the_cause_and_leaves_nothing_running(tmp_path):
    (tmp_path / "efface.toml").write_text(f'database_url = "{Postgres(tmp_path).url}"\n')
    try:
        with pytest.raises(SetupError, match=r"provision exited with code 1.*last lines.*\n  \S"):
            start_stack(tmp_path)
        assert list_processes(tmp_path) == {}
        assert not (tmp_path / "postgres").exists()
    finally:
        stop_stack(tmp_path)


def test_a_stack_stops_when_its_home_is_deleted(home):
    before = list_processes(home)
    shutil.rmtree(home, ignore_errors=True)
    assert wait_until(lambda: not find_live_processes(before), 90)
