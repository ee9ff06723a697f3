"""Private network, mount and process namespaces for a run.

They have no external network link, and the kernel removes their contents however the run ends.
"""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SANDBOX_VARIABLE = "CHAOS_SANDBOX"
_UNASSIGNED_MAC_ADDRESS = "02:00:00:00:00:ff"


def enter_sandbox():
    """Re-execute this command in new namespaces. Return only in the re-executed process."""
    if os.environ.get(_SANDBOX_VARIABLE):
        assert os.getppid() == 1, f"{_SANDBOX_VARIABLE} is set outside the sandbox"
        return
    command = ["unshare", "--net", "--mount-proc", "--ipc", "--pid", "--kill-child"]
    if os.geteuid() != 0:
        command += ["--map-current-user", "--keep-caps"]
    if sys.platform != "linux" or subprocess.run([*command, "true"]).returncode:
        sys.exit("A fault run requires Linux, and root or permission to create user namespaces")
    # The shell is process 1, and reaps orphans.
    command += ["sh", "-c", '"$@"; exit $?', "sh", *sys.orig_argv]
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    # A developer's EFFACE_* variables must not point the run at their data.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("EFFACE_")
    }
    os.execvpe(command[0], command, environment | {_SANDBOX_VARIABLE: "1", "PATH": path})


class Network:
    """Hosts on one bridge. The first of `hosts` is the namespace of this process."""

    def __init__(self, hosts):
        self.hosts = hosts
        self._namespaces = {host: _open_namespace(is_new=host != hosts[0]) for host in hosts}
        self._run_ip_commands(hosts[0], "link add name eth0 type bridge")
        for index, host in enumerate(hosts[1:]):
            namespace_path = f"/proc/{os.getpid()}/fd/{self._namespaces[host]}"
            self._run_ip_commands(
                hosts[0],
                f"link add name port{index} type veth peer name eth0 netns {namespace_path}",
                f"link set dev port{index} master eth0 up",
            )
        for host in hosts:
            self._run_ip_commands(
                host,
                "link set dev lo up",
                f"link set dev eth0 address {self._get_mac_address(host)} up",
                f"address add {self.get_ip_address(host)}/24 dev eth0",
            )

    def get_ip_address(self, host):
        return f"10.213.0.{self.hosts.index(host) + 1}"

    def _get_mac_address(self, host):
        return f"02:00:00:00:00:{self.hosts.index(host) + 1:02x}"

    def call_on_host(self, host, function):
        """Call `function` in the namespace of `host`, which its child processes inherit."""

        def call_in_namespace():
            os.setns(self._namespaces[host], os.CLONE_NEWNET)
            return function()

        return _call_in_thread(call_in_namespace)

    def cut_link(self, sender, receiver):
        """Silently drop packets from `sender` to `receiver`, by using an unassigned MAC address."""
        self._set_neighbour(sender, receiver, _UNASSIGNED_MAC_ADDRESS)

    def restore_link(self, sender, receiver):
        self._set_neighbour(sender, receiver, self._get_mac_address(receiver))

    def _set_neighbour(self, sender, receiver, mac_address):
        neighbour = f"{self.get_ip_address(receiver)} lladdr {mac_address} dev eth0 nud permanent"
        self._run_ip_commands(sender, f"neighbour replace {neighbour}")

    def _run_ip_commands(self, host, *commands):
        script = "".join(f"{command}\n" for command in commands).encode()
        self.call_on_host(
            host, lambda: subprocess.run(["ip", "-batch", "-"], input=script, check=True)
        )


def _open_namespace(is_new):
    def open_descriptor():
        if is_new:
            os.unshare(os.CLONE_NEWNET)
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    return _call_in_thread(open_descriptor)


def _call_in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


class Disk:
    """A tmpfs, which is made full by shrinking it to its used size."""

    def __init__(self, path: Path, megabytes):
        self.path, self._size_option = path, f"size={megabytes}m"
        self.capacity_lock = threading.Lock()
        """Held while the disk is full, and by operations that require free space."""
        path.mkdir(parents=True, exist_ok=True)
        options = f"{self._size_option},mode=700"
        self._run_mount("-t", "tmpfs", "-o", options, "chaos").check_returncode()

    def shrink_to_used_size(self):
        """Return whether it succeeded: the kernel refuses if the usage has grown meanwhile."""
        usage = os.statvfs(self.path)
        used_bytes = max(1, usage.f_blocks - usage.f_bfree) * usage.f_frsize
        return self._set_size(f"size={used_bytes}").returncode == 0

    def restore_size(self):
        self._set_size(self._size_option).check_returncode()

    def _set_size(self, size_option):
        return self._run_mount("--options-mode", "ignore", "-o", f"remount,{size_option}")

    def _run_mount(self, *arguments):
        return subprocess.run(["mount", "--no-mtab", *arguments, self.path], capture_output=True)
