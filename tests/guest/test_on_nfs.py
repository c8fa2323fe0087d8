"""Nodes with caches of their own on the kernel's NFS. It changes the system, so it runs only in a guest."""

import subprocess
from pathlib import Path

import file_systems
import pytest
from nodes import Cluster
from shared_runs import check_crash_and_lost_node


@pytest.fixture(scope="module", autouse=True)
def installed():
    subprocess.run(["dpkg", "-i", "/opt/ckptd.deb"], check=True, capture_output=True)
    subprocess.run(["modprobe", "-a", "nfsd", "nfsv3", "nfsv4", "veth", "bridge"], check=True)
    Path("/etc/hosts").touch()


@pytest.mark.parametrize("version", ["3", "4.2"])
def test_two_nodes_live_through_a_crash_and_the_loss_of_one(tmp_path, version):
    cluster = Cluster(tmp_path / "cluster")
    try:
        file_systems.serve(cluster, f"nfs {version}")
        check_crash_and_lost_node(cluster)
    except Exception:
        print(cluster.logs())
        raise
    # A lost node's mount cannot be undone, so the cluster ends with the guest.
