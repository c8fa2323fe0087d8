"""How ranks connect when gloo's own choice of address does not work, which an NCCL job never notices."""

import shlex
import sys

SCRIPT = """
import os, sys, ckptd, torch.distributed as dist
# The job's own group finds its network by itself, as NCCL does.
os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
dist.init_process_group("gloo", "tcp://n1:29500", rank=int(sys.argv[1]), world_size=2)
def attempt(name, interface=None, before=None):
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update({"GLOO_SOCKET_IFNAME": interface} if interface else {})
    assert before is None or os.system(before) == 0
    dist.barrier()
    try:
        print(f"{name}: step", ckptd.Checkpointer(f"shared/{name}").finish(1, {}).history.latest().step)
    except ckptd.Error as error:
        print(f"{name}:", error)
attempt("unset")
attempt("loopback", "lo")
rules = "add table t; add chain t c { type filter hook input priority 0; }; add rule t c tcp flags syn drop"
attempt("firewall", before=f"nft '{rules}'")
"""


def test_ranks_connect_although_host_names_are_loopback_or_else_name_the_variable(make_cluster):
    cluster = make_cluster(programs=["nft"])
    nodes = [cluster.add_node(number, own_name_is_loopback=True) for number in (1, 2)]
    ranks = [
        node.start(f"{sys.executable} -c {shlex.quote(SCRIPT)} {rank}") for rank, node in enumerate(nodes)
    ]
    assert [rank.wait(180) for rank in ranks] == [0, 0]
    for node in nodes:
        said = dict(line.split(": ", 1) for line in node.read().splitlines() if ": " in line)
        assert said["unset"] == "step 1"
        assert "would listen at 127.0.0.1" in said["loopback"] and "GLOO_SOCKET_IFNAME" in said["loopback"]
        assert "cannot connect to rank 1 at 10.77.0.2" in said["firewall"]
        assert "GLOO_SOCKET_IFNAME" in said["firewall"]
