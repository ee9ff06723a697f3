"""Making a deletion in Redis survive a restart or a failover."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis

from efface_stores.protocol import StoreError

_REWRITE_TIMEOUT_SECONDS = 600
_REPLICATION_TIMEOUT_SECONDS = 10
_BUSY_FIELDS = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
_STATUS_FIELDS = {"BGREWRITEAOF": "aof_last_bgrewrite_status", "BGSAVE": "rdb_last_bgsave_status"}

type Info = dict[str, Any]


def get_primary_info(client: redis.Redis) -> Info:
    """Return the reply to INFO. Raises StoreError unless the server is a standalone primary."""
    info: Info = client.info()
    if info.get("cluster_enabled"):
        raise StoreError("Redis Cluster is not supported: one node sees only its own keys")
    if info.get("role") != "master":
        raise StoreError("this Redis is a replica: name its primary")
    return info


def get_rewrite_commands(client: redis.Redis, info: Info) -> list[str]:
    """Return the commands that rewrite the files in which the server may have keys."""
    commands = ["BGREWRITEAOF"] if info.get("aof_enabled") else []
    return [*commands, "BGSAVE"] if _may_have_snapshot(client, info) else commands


def _may_have_snapshot(client: redis.Redis, info: Info) -> bool:
    """A snapshot is loaded at the next start even if `save` is empty, so INFO is consulted too."""
    if info.get("rdb_saves") or info.get("rdb_bgsave_in_progress"):
        return True
    if info.get("rdb_last_load_keys_loaded") and not info.get("aof_enabled"):
        return True
    # Redis 6 lacks those counters, and CONFIG RESETSTAT clears the first.
    started_at = info.get("server_time_usec", time.time() * 1e6) / 1e6 - info["uptime_in_seconds"]
    if info.get("rdb_last_save_time", 0) > started_at + 2:
        return True
    with suppress(redis.ResponseError):
        return bool(client.config_get("save").get("save"))
    return "rdb_saves" not in info


def rewrite_files(client: redis.Redis, info: Info) -> None:
    """Replace the append-only file and the snapshot with ones that were started after this call."""
    for command in get_rewrite_commands(client, info):
        _start_rewrite(client, info, command)
        if _wait_until_idle(client, info)[_STATUS_FIELDS[command]] != "ok":
            raise StoreError(f"{command} failed, so a restart could restore keys: see Redis's log")


def _start_rewrite(client: redis.Redis, info: Info, command: str) -> None:
    while True:
        _wait_until_idle(client, info)
        try:
            client.execute_command(command)  # type: ignore[no-untyped-call]
        except redis.ResponseError as error:
            if "in progress" not in str(error) and "child process is active" not in str(error):
                raise
        else:
            return


def wait_for_replicas(client: redis.Redis, info: Info) -> None:
    """Wait until every connected replica has applied all writes made before this call."""
    offset = _refresh_info(client, info).get("master_repl_offset", 0)

    def is_replicated(current: Info) -> bool:
        replicas = (current[f"slave{index}"] for index in range(current.get("connected_slaves", 0)))
        return all(replica["offset"] >= offset for replica in replicas)

    _wait_until(client, info, is_replicated, _REPLICATION_TIMEOUT_SECONDS, "its replicas")


def _wait_until_idle(client: redis.Redis, info: Info) -> Info:
    def is_idle(current: Info) -> bool:
        return not any(map(current.get, _BUSY_FIELDS))

    return _wait_until(client, info, is_idle, _REWRITE_TIMEOUT_SECONDS, "a rewrite of its files")


def _wait_until(
    client: redis.Redis,
    info: Info,
    condition: Callable[[Info], bool],
    timeout: int,
    description: str,
) -> Info:
    deadline = time.monotonic() + timeout
    while not condition(current := _refresh_info(client, info)):
        if time.monotonic() > deadline:
            raise StoreError(f"Redis timed out after {timeout} seconds, waiting for {description}")
        time.sleep(0.02)
    return current


def _refresh_info(client: redis.Redis, info: Info) -> Info:
    current = get_primary_info(client)
    if current.get("run_id") != info.get("run_id"):
        raise StoreError("Redis restarted during the purge, which is repeated")
    return current
