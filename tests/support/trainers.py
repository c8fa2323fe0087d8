"""States that any process can rebuild from their step, and trainers in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import ckptd
import numpy as np

FIXTURES = Path(__file__).parents[1] / "fixtures"
MIB = 1 << 20
# A state of a few MiB then takes a second or two to write.
SLOW_DISK = {"storage": {"max_write_rate": "2MiB/s", "compression": "off"}}


def noise(seed, size):
    return np.random.default_rng(seed).standard_normal(size // 4, dtype=np.float32)


def state_at(step, size=1 << 16):
    """No two steps share a chunk."""
    return {"weights": noise(step, size), "step": step}


def bits(state):
    return {
        key: (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
        for key, value in state.items()
    }


def assert_same(state, expected):
    same = bits(state) == bits(expected)  # apart, or pytest would spend minutes on a diff of the bytes
    assert same, f"{state} differs from {expected}"


def assert_holds(restored, step, size=1 << 16):
    assert restored.step == step
    assert_same(restored.state, state_at(step, size))


def persist_steps(run, steps, size=1 << 16, **options):
    """One attempt that makes each step durable."""
    with ckptd.Checkpointer(run, fresh=True, **options) as checkpointer:
        return [checkpointer.save(step, state_at(step, size), persist=True).wait() for step in steps]


def history(run):
    return ckptd.RunHistory(run).history()


def steps_in(run):
    return [info.step for info in history(run)]


def packs_of(info):
    """The packs that a checkpoint wrote itself."""
    return sorted(info.path.parents[1].glob(f"packs/{info.path.name}.*"))


def pack_bytes(run):
    return sum(pack.stat().st_size for pack in run.glob("packs/*"))


def report(value=None):
    """From a trainer to its test."""
    print(json.dumps(value), flush=True)


def pause(value=None):
    """Reports, then waits to be told to go on. It never outlives its test."""
    report(value)
    if not sys.stdin.readline():
        os._exit(1)


class Trainer:
    """Runs a script that has this module's names, and its run's directory as `run`."""

    def __init__(self, run, script, launcher=()):
        prelude = "from trainers import *\nrun = Path(sys.argv[1])\n"
        paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        self.process = subprocess.Popen(
            [*launcher, sys.executable, "-c", prelude + textwrap.dedent(script), run],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
        )

    def next_report(self):
        line = self.process.stdout.readline()
        assert line, f"the trainer ended with status {self.process.wait()}"
        return json.loads(line)

    def go_on(self):
        print(file=self.process.stdin, flush=True)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def kill_at_pause(self):
        value = self.next_report()
        self.kill()
        return value
