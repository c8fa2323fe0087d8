"""A job under elastic torchrun on a `nodes.Cluster`, and what can befall it."""

import json
import time

from programs import delete_tree, wait_until


class ElasticJob:
    """One rank on each node. n5 has torchrun's rendezvous, and is never lost."""

    def __init__(self, cluster, nodes="2", timeout_s=15, with_ckptd=True, run=None):
        self.cluster = cluster
        self.run = run or cluster.shared / "run"
        self._command = (
            f"exec torchrun --nnodes={nodes} --nproc-per-node=1 --max-restarts=9 --local-addr=$(hostname) "
            "--rdzv-id=job --rdzv-backend=c10d --rdzv-endpoint=n5:29400 "
            "--rdzv-conf=last_call_timeout=3,keep_alive_interval=2 "
            f"-m elastic_training {self.run if with_ckptd else 'none'} {cluster.folder} {timeout_s}"
        )
        self.agents = {}
        self.fault_time = 0

    def join(self, number):
        self._start_agent(self.cluster.add_node(number))

    def _start_agent(self, node):
        # Without this, torchrun cannot take in a new node.
        self.agents[node] = node.start(self._command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)

    def events(self, kind, since=0):
        path = self.cluster.folder / "events"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        events = [json.loads(line) for line in lines if line.endswith("\n")]
        return [event for event in events if event["kind"] == kind and event["time"] > since]

    def wait_for_steps(self, size, count):
        """Until a job of this size has begun since the last fault, and has made so many steps."""

        def steps():
            assert all(agent.poll() is None for agent in self.agents.values()), "an agent has given up"
            begun = [each["time"] for each in self.events("resumed", self.fault_time) if each["size"] == size]
            found = [each for each in self.events("step", begun[0]) if each["size"] == size] if begun else []
            time.sleep(0.1)
            return found if len(found) >= count * size else None

        return wait_until(steps, 300)

    def _node(self, number):
        (node,) = [node for node in self.agents if node.name == f"n{number}"]
        return node

    def kill_worker(self, number):
        node = self._node(number)
        pid = [each["pid"] for each in self.events("step") if each["node"] == node.name][-1]
        node.run(f"kill -KILL {pid}")
        self.fault_time = time.time()

    def lose(self, number):
        node = self._node(number)
        del self.agents[node]
        node.lose()
        self.fault_time = time.time()

    def finish(self):
        (self.cluster.folder / "stop").touch()
        assert [agent.wait(180) for agent in self.agents.values()] == [0] * len(self.agents)


class JobOnOwnDisks(ElasticJob):
    """The nodes share no directory, and keep one copy. Any may be lost: n5 has nothing but the rendezvous."""

    _STORE = (
        "import time, torch; s = torch.distributed.TCPStore('n5', 29400, is_master=True); time.sleep(3600)"
    )

    def __init__(self, cluster, nodes):
        super().__init__(cluster, nodes, run="$TMPDIR/run")
        cluster.add_node(5).start(f'exec python -c "{self._STORE}"')

    def _start_agent(self, node):
        (node.folder / "ckptd.toml").write_text("peers.copies = 1\nstorage.shared = false\n")
        super()._start_agent(node)

    def lose(self, number):
        disk = self._node(number).folder / "tmp"
        super().lose(number)
        delete_tree(disk)

    def cut_power(self, replacements):
        """Of all nodes. `replacements` maps each new node to the old one whose disk it gets, if any."""
        old = {int(node.name[1:]): node for node in self.agents}
        for node in old.values():
            node.lose()
        for node in old.values():
            node.shut_down()
        self.agents, self.fault_time = {}, time.time()
        for number, heir_to in replacements.items():
            node = self.cluster.add_node(number)
            if heir_to:
                (old[heir_to].folder / "tmp/run").rename(node.folder / "tmp/run")
            self._start_agent(node)


# Ranks follow the order of the nodes' names. So n5 is rank 0 beside n6, and rank 1 beside n4.
def _killed_worker(job):
    job.kill_worker(6)


def _replaced_at_once(job):
    job.lose(6)
    job.join(7)


def _replaced_late(job):
    job.lose(6)
    wait_until(lambda: job.events("closed", job.fault_time), 120)
    time.sleep(10)
    job.join(7)


def _replaced_by_rank_0(job):
    job.lose(6)
    job.join(4)


def _shrink(job):
    job.lose(6)


def _regrow(job):
    job.lose(6)
    job.wait_for_steps(1, 3)
    job.fault_time = time.time()
    job.join(7)


# What happens; torchrun's --nnodes; the second node; and the number of ranks in the end.
FAULTS = {
    "a killed worker": (_killed_worker, "2", 6, 2),
    "a lost node, replaced at once": (_replaced_at_once, "2", 6, 2),
    "a lost node, replaced late": (_replaced_late, "2", 6, 2),
    "a lost node, replaced by a new rank 0": (_replaced_by_rank_0, "2", 6, 2),
    "a shrink": (_shrink, "1:2", 6, 1),
    "a shrink that loses rank 0": (lambda job: job.lose(4), "1:2", 4, 1),
    "a regrow": (_regrow, "1:2", 6, 2),
}


def train_through(cluster, fault, **options):
    """Returns the job, a few steps after it has recovered."""
    befall, nodes, second, size = FAULTS[fault]
    job = ElasticJob(cluster, nodes, **options)
    for number in (5, second):
        job.join(number)
    job.wait_for_steps(2, 30)
    befall(job)
    job.wait_for_steps(size, 3)
    return job
