"""Ranks that reach each other over plain sockets, for jobs on several nodes that can do without PyTorch."""

import array
import json
import shlex
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import ckptd
from ckptd._core.group import Place
from programs import wait_until

_PRELUDE = """
import os, sys, time
from pathlib import Path
import ckptd, pytest
from socket_ranks import join, report
from trainers import noise
run, rank, size = Path("shared/run").resolve(), {rank}, {size}
barrier = join(rank, size, {address!r})
def state_at(step):
    own = noise(100 * step + rank, 1 << 16)
    return {{"w": ckptd.Shard(own, [size * own.size], [rank * own.size])}}
def restore(checkpointer):
    state = state_at(0)
    resumed = checkpointer.restore(state)
    assert not resumed or (state["w"].local == state_at(resumed.step)["w"].local).all()
    return resumed and [resumed.step, resumed.source]
"""


def join(rank, size, address):
    """Has every Checkpointer of this process use these ranks. Returns a barrier."""
    if size == 1:
        return lambda: None
    if rank == 0:
        with Listener(address) as listener:
            others = [listener.accept() for _ in range(1, size)]
    else:
        first = wait_until(lambda: _connect(address), 120)
    thread = ThreadPoolExecutor(1)

    def reduce(values):
        if rank > 0:
            first.send_bytes(values)
            return first.recv_bytes()
        rows = [array.array("q", row) for row in (values, *(other.recv_bytes() for other in others))]
        result = array.array("q", map(max, *rows)).tobytes()
        for other in others:
            other.send_bytes(result)
        return result

    def start(values):
        future = thread.submit(reduce, values)
        return lambda: future.result() if future.done() else None

    ckptd._group.join = lambda *_: Place(rank, size, start)
    return lambda: thread.submit(reduce, bytes(8)).result()


def _connect(address):
    try:
        return Client(address)
    except ConnectionRefusedError:
        return None


def report(value):
    print("report:", json.dumps(value), flush=True)


class NodesJob:
    """A script with a rank on each of `nodes`, on the run shared/run."""

    _count = 0

    def __init__(self, nodes, script):
        NodesJob._count += 1
        self.nodes, self._log = nodes, f"job-{self._count}.log"
        address = (nodes[0].name, 20000 + self._count)
        self.ranks = []
        for rank, node in enumerate(nodes):
            program = _PRELUDE.format(rank=rank, size=len(nodes), address=address) + textwrap.dedent(script)
            self.ranks.append(node.start(f"exec {sys.executable} -c {shlex.quote(program)}", self._log))

    def output(self, rank):
        return self.nodes[rank].read(self._log)

    def reports(self, rank=0):
        lines = self.output(rank).splitlines(keepends=True)
        return [json.loads(line[7:]) for line in lines if line.startswith("report:") and line.endswith("\n")]

    def wait_for_report(self, value, rank=0):
        def has_come():
            has_ended = self.ranks[rank].poll() is not None
            assert value in self.reports(rank) or not has_ended, self.output(rank)
            return value in self.reports(rank)

        wait_until(has_come, 300)

    def wait(self):
        """Returns rank 0's reports."""
        for rank, process in enumerate(self.ranks):
            assert process.wait(300) == 0, self.output(rank)
        return self.reports()
