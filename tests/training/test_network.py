"""Multi-node training with host names that resolve to loopback, simulated by network namespaces."""

import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from dapt.training import network
from tests.factories import ROOT
from tests.runs import write_recipe_file

# Everything is private to the namespaces that `unshare` creates, and ends with its process.
UNSHARE = "unshare --map-root-user --mount --net --uts --pid --fork --kill-child --mount-proc"
CREATE_HOSTS = """
mount -t tmpfs tmpfs /run
hostname localhost
ip netns add host0
ip netns add host1
ip link add eth0 netns host0 type veth peer name eth0 netns host1
for rank in 0 1; do
    ip -n host$rank addr add 10.213.0.1$rank/24 dev eth0
    ip -n host$rank link set eth0 up
    ip -n host$rank link set lo up
done
"""
# On rank 0, MASTER_ADDR also resolves to loopback.
RUN_ON_HOSTS = """
RANK=1 MASTER_ADDR=10.213.0.10 nsenter --net=/run/netns/host1 "$@" &
RANK=0 MASTER_ADDR=localhost nsenter --net=/run/netns/host0 "$@"
wait $!
"""


@pytest.mark.xdist_group("processes")
def test_nodes_connect_when_host_names_resolve_to_loopback(recipe_factory):
    shell = [*UNSHARE.split(), "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*shell, CREATE_HOSTS]).returncode:
        pytest.skip("requires iproute2 and permission to create network namespaces")
    environment = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    environment |= {"MASTER_PORT": "29500", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "dapt/run.py", write_recipe_file(recipe_factory())]
    process = subprocess.run(
        [*shell, CREATE_HOSTS + RUN_ON_HOSTS, "sh", *command],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert process.returncode == 0, process.stderr
    assert "on 2 × cpu" in process.stderr


@pytest.mark.parametrize(
    ("environment", "host_address", "expected"),
    [
        ({}, "127.0.1.1", "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "127.0.1.1", "ib0"),
        ({"GLOO_SOCKET_IFNAME": "bond0"}, "127.0.1.1", "bond0"),
        ({"LOCAL_WORLD_SIZE": "2"}, "127.0.1.1", None),
        ({}, "10.0.0.5", None),
    ],
)
def test_configure_gloo_interface_overrides_only_loopback(
    environment, host_address, expected, monkeypatch
):
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5", "ib0": "10.1.0.5"}
    interfaces = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)]
        for name, address in addresses.items()
    }
    interface_stats = dict.fromkeys(addresses, SimpleNamespace(isup=True))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: interface_stats)
    monkeypatch.setattr(socket, "gethostbyname", lambda name: host_address)
    launch_environment = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    monkeypatch.setattr(os, "environ", launch_environment | environment)
    network.configure_gloo_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
