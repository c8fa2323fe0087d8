"""A state with one shard on each rank, for the scripts of `ranks.Job`."""

import textwrap

import ckptd
import numpy as np
from programs import wait_until
from trainers import noise

STATE = """
from trainers import MIB, noise
def state_at(step, size_bytes=4096):
    own = noise(100 * step + rank, size_bytes)
    return {"w": ckptd.Shard(own, [size * own.size], [rank * own.size]), "step": step}
"""


def sharded(script):
    return STATE + textwrap.dedent(script)


def assert_whole(run, step, ranks, size_bytes=4096):
    expected = np.concatenate([noise(100 * step + rank, size_bytes) for rank in range(ranks)])
    assert ckptd.load(run, step=step).state["w"].tobytes() == expected.tobytes()


def all_waiting(job, ranks):
    return wait_until(lambda: all(job.reports()[rank].get("waiting") for rank in ranks))
