"""The network interface on which gloo connects the processes of several machines."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

VIRTUAL_INTERFACE_PREFIXES = ("docker", "br-", "virbr", "cni", "flannel")


def configure_gloo_interface() -> None:
    """Set GLOO_SOCKET_IFNAME where gloo would otherwise advertise a loopback address.

    gloo listens on the address of the host name, which Debian and Ubuntu map to 127.0.1.1.
    """
    is_single_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if is_single_machine or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    with suppress(OSError):  # For a name that does not resolve, gloo uses loopback too.
        if not ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return
    if interface := find_interface(os.environ.get("MASTER_ADDR", "localhost")):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def find_interface(main_host: str) -> str | None:
    """Return the external interface that routes to `main_host`.

    On the main machine itself that route can be loopback. Then return the first external
    interface, preferring those that NCCL_SOCKET_IFNAME names, and then physical ones.
    """
    statistics = psutil.net_if_stats()
    interfaces = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not ip_address(entry.address).is_loopback
        if name in statistics and statistics[name].isup
    }
    with suppress(OSError, KeyError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((main_host, 1))  # This looks up the route, and sends no packet.
        return interfaces[probe.getsockname()[0]]
    nccl_names = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    nccl_prefixes = tuple(filter(None, nccl_names.split(",")))

    def rank_interface(name: str) -> tuple[bool, bool]:
        return not name.startswith(nccl_prefixes), name.startswith(VIRTUAL_INTERFACE_PREFIXES)

    return min(interfaces.values(), key=rank_interface, default=None)
