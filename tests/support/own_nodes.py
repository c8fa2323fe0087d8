"""Nodes that are no more than a daemon and a directory each. `nodes` has real ones, which need root."""

import json
import os
import shutil
import subprocess
import textwrap

from programs import BIN, wait_until

_PRELUDE = """
from trainers import MIB, noise
run = Path(directories[rank])
config = {**config, "policy": {"interval": "off", "every": "off", **config.get("policy", {})}}
caught = warnings.catch_warnings(record=True).__enter__()
warnings.simplefilter("always")

def open_run(**options):
    return ckptd.Checkpointer(run, config=config, **options)

def state_at(step, size_bytes=6 * MIB):
    whole = noise(step, size_bytes)
    begin, end = (whole.size * each // size for each in (rank, rank + 1))
    own = ckptd.Shard(whole[begin:end].copy(), [whole.size], [begin])
    return {"w": own, "replica": noise(step + 500, 4096)}

def restore(checkpointer, **options):
    state = state_at(0)
    resumed = checkpointer.restore(state, **options)
    if resumed:
        wanted = state_at(resumed.step)
        assert (state["w"].local == wanted["w"].local).all() and (state["replica"] == wanted["replica"]).all()
    report(step=resumed and resumed.step, source=resumed and resumed.source, warned=warned())
    return resumed.step if resumed else 0

def train(checkpointer, steps, persist=()):
    for step in steps:
        checkpointer.save(step, state_at(step), persist=step in persist)
        checkpointer.flush()

def warned():
    return " ".join(str(each.message) for each in caught)

def crash():
    report(warned=warned())
    dist.barrier()
    os._exit(0)
"""


class OwnNodes:
    """`config` is the jobs'. Unless it says that storage is not shared, all nodes have one directory."""

    def __init__(self, start_daemon, start_job, folder, config=None, daemon_config=""):
        self._start_daemon, self._start_job, self._folder = start_daemon, start_job, folder
        self.config, self._daemon_config = config or {}, daemon_config
        self.daemons = {}

    def socket(self, node):
        if node not in self.daemons:
            self.daemons[node] = self._start_daemon(self._daemon_config, self._folder / f"node-{node}.sock")
        return self.daemons[node].socket

    def directory(self, node):
        is_shared = self.config.get("storage", {}).get("shared", True)
        return self._folder / ("run" if is_shared else f"disk-{node}/run")

    def start(self, nodes, script, **values):
        """With a rank on each of `nodes`."""
        values |= {"config": self.config, "directories": [str(self.directory(node)) for node in nodes]}
        sockets = [self.socket(node) for node in nodes]
        return self._start_job(len(nodes), _PRELUDE + textwrap.dedent(script), sockets=sockets, **values)

    def run(self, nodes, script, **values):
        return self.start(nodes, script, **values).wait()

    def lose_during(self, nodes, script, lost, **values):
        """Once all ranks wait for their kill. So the lost nodes' daemons write nothing for the dead job."""
        job = self.start(nodes, script, **values)
        wait_until(
            lambda: (
                all("waiting" in each for each in job.reports())
                or not all(each.is_alive() for each in job.processes)
            )
        )
        assert all(each.is_alive() for each in job.processes), job.log.read_text()
        for node in lost:
            self.daemons[node].freeze()  # a rank that saw it die would start another
        job.kill()
        self.lose(*lost)
        return job.reports()

    def cut_power(self, *nodes):
        for node in nodes or list(self.daemons):
            self.daemons.pop(node).kill()

    def lose(self, *nodes):
        """With their disks, if they have their own."""
        self.cut_power(*(node for node in nodes if node in self.daemons))
        for node in nodes:
            shutil.rmtree(self._folder / f"disk-{node}", ignore_errors=True)

    def status(self, node, *arguments):
        environment = {**os.environ, "CKPTD_SOCKET": str(self.socket(node))}
        text = subprocess.check_output([BIN / "ckpt", "status", *arguments], env=environment, text=True)
        return json.loads(text) if arguments else text


def resumed(reports):
    """The step, on which all ranks must agree, and each rank's source."""
    (step,) = {each["step"] for each in reports}
    return step, [each["source"] for each in reports]
