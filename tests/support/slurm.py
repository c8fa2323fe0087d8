"""A real Slurm on a `nodes.Cluster`."""

import os

from programs import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")

_CONFIG = """
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
AuthInfo=cred_expire=10
KillWait=30
NodeName=n[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, cluster):
        self.cluster, folder = cluster, cluster.folder / "slurm"
        self.nodes = [cluster.add_node(1), cluster.add_node(2)]
        self.head = self.nodes[0]
        (folder / "state").mkdir(parents=True)
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o400)
        # A job carries the head's variables to every node, where these must lead to a socket of that node's.
        self.head.environment["CKPTD_SOCKET"] = "/run/ckptd-of-job/socket"
        for node in self.nodes:
            node.environment["SLURM_CONF"] = str(folder / "slurm.conf")
            munged = f"munged --foreground --force --key-file={folder}/key --seed-file=/run/munge/seed"
            node.start(f"mkdir /run/munge && exec {munged}", "munged.out")
            wait_until(lambda node=node: "MUNGE:" in node.run("munge --no-input", status=None))
        self.head.start("exec slurmctld -D", "slurmctld.log")
        for node in self.nodes:
            node.start("exec slurmd -D", "slurmd.log")
        wait_until(lambda: self.head.run("sinfo -h -N -o %T", status=None).split() == ["idle", "idle"])

    def submit(self, arguments):
        """The job's output goes to `head.read("job.log")`."""
        (self.head.folder / "job.log").touch()
        return self.head.run(f"sbatch --parsable --output={self.head.folder}/job.log {arguments}")

    def state(self, job):
        return self.head.run(f"sleep 0.2; squeue -h -t all -j {job} -o %T")

    def wait_for_end(self, job, timeout=120):
        """Returns the state that it is then in."""
        wait_until(lambda: self.state(job) not in ("RUNNING", "COMPLETING"), timeout)
        return self.state(job)
