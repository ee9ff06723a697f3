import stat

import pytest

from efface.local import logs, programs
from efface.local.home import prepare_home
from efface.local.sockets import get_socket_directory, get_socket_path
from efface.local.stack import stop_stack
from efface.local.state import list_processes
from efface_registry.errors import SetupError


def get_file_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_home_that_was_never_started_is_not_created_by_inspection(tmp_path):
    assert list_processes(tmp_path / "home") == {}
    assert stop_stack(tmp_path / "home") is False
    assert list(tmp_path.iterdir()) == []


def test_only_a_directory_used_by_efface_alone_is_made_private(tmp_path):
    for name, content in (("ours", "efface.toml"), ("shared", "notes.txt")):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
        (tmp_path / name / content).touch()
        prepare_home(tmp_path / name)
    assert get_file_mode(tmp_path / "ours") == 0o700
    assert get_file_mode(tmp_path / "shared") == 0o755
    assert get_file_mode(tmp_path / "shared" / "run") == 0o700


def test_a_file_is_refused_as_a_home(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot be used as a home"):
        prepare_home(tmp_path / "file")


def test_each_home_has_one_short_socket_directory_however_it_is_named(tmp_path):
    first, second = (tmp_path / ("long " * 40) / name for name in "ab")
    (tmp_path / "link").symlink_to(first)
    assert get_socket_path(first) == get_socket_path(tmp_path / "link") != get_socket_path(second)
    assert len(bytes(get_socket_path(first) / "postgres" / ".s.PGSQL.65535")) < 104


def test_a_symlink_at_the_socket_directory_path_is_refused(tmp_path):
    directory = get_socket_path(tmp_path / "with space")
    directory.symlink_to(tmp_path)
    try:
        with pytest.raises(SetupError, match="not a directory that you own"):
            get_socket_directory(tmp_path / "with space")
    finally:
        directory.unlink()


def test_a_full_log_is_trimmed_under_its_writer(tmp_path):
    log = tmp_path / "worker.log"
    with log.open("ab", buffering=0) as writer:
        writer.write(b"old\n" * logs.MAX_BYTES + b"recent\n")
        logs.rotate_log(log)
        writer.write(b"new\n")
    assert log.read_bytes() == b"new\n"
    earlier = (tmp_path / "worker.log.1").read_bytes()
    assert (len(earlier), earlier[-7:]) == (logs.MAX_BYTES, b"recent\n")


@pytest.fixture
def program_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "_list_search_directories", lambda: [tmp_path])
    return tmp_path


def install_fake_program(directory, name, version_output):
    (directory / name).write_text(f"#!/bin/sh\necho '{version_output}'\n")
    (directory / name).chmod(0o755)


@pytest.mark.parametrize("find", [programs.find_postgres, programs.find_redis])
def test_a_missing_server_gets_the_install_command(program_directory, find):
    with pytest.raises(SetupError, match=r"Install it with `.*(apt-get|brew) install"):
        find()


def test_a_postgres_that_is_too_old_is_named(program_directory):
    for name in ("postgres", "initdb"):
        install_fake_program(program_directory, name, f"{name} (PostgreSQL) 14.9")
    with pytest.raises(SetupError, match="postgres is version 14"):
        programs.find_postgres()


def test_valkey_replaces_a_redis_that_is_too_old(program_directory):
    install_fake_program(program_directory, "redis-server", "Redis server v=6.0.16 sha=00000000:0")
    install_fake_program(program_directory, "valkey-server", "Valkey server v=8.1.1 sha=00000000:0")
    assert programs.find_redis() == program_directory / "valkey-server"
