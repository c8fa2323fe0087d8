"""A private daemon, and runs in it that persist only on demand."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ckptd

from bench.harness import evict, finish_gpu_work, sampled, stir, timed
from bench.training import State

# More saves than a ring has slots: the first use of each slot allocates it.
WARM_UP_SAVES = 4
STOP_TIMEOUT_S = 60

Table = dict[str, Any]


def ckpt(*arguments: str | Path) -> str:
    """Runs the command line and returns what it printed."""
    command = [Path(sys.executable).parent / "ckpt", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def daemon_pid() -> int:
    return int(json.loads(ckpt("status", "--json"))["pid"])


@contextmanager
def private_daemon(settings: str = "") -> Iterator[None]:
    """Points clients at a new socket, where the first starts a daemon, and stops that daemon at the end."""
    # Not in the scratch directory, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="ckptd-") as directory:
        socket = Path(directory) / "socket"
        (file := Path(directory) / "ckptd.toml").write_text(settings)
        with mock.patch.dict(os.environ, CKPTD_SOCKET=str(socket), CKPTD_CONFIG=str(file)):
            try:
                yield
            finally:
                if socket.exists():
                    _stop()


def _stop() -> None:
    # Waits for the exit, since freeing the rings would disturb the next measurement.
    with os.fdopen(os.pidfd_open(daemon_pid()), "rb") as process:
        ckpt("stop")
        if not select.select([process], [], [], STOP_TIMEOUT_S)[0]:
            raise TimeoutError(f"the daemon still runs {STOP_TIMEOUT_S} s after `ckpt stop`")


def resident_bytes(pid: int) -> int:
    """The rings are RssShmem, which is left out."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssFile:")))


def sampled_memory(pid: int) -> AbstractContextManager[list[int]]:
    return sampled(partial(resident_bytes, pid))


def config(**tables: Table) -> dict[str, Table]:
    """The defaults and `tables`, under a policy that never writes in the middle of a measurement."""
    return {"policy": {"every": 0, "interval": "off", "health": False}, **tables}


class Run:
    """A run that numbers its own steps. Each verb returns the seconds it took."""

    def __init__(self, directory: Path, **tables: Table) -> None:
        self.directory = directory
        self.checkpointer = ckptd.Checkpointer(directory, config=config(**tables))
        self.written_shares: list[float] = []  # written over raw bytes, for each checkpoint
        self.step = 0

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.checkpointer.close()

    def warm_up(self, tensors: State, state: object = None) -> None:
        """Saves the tensors, or a state that holds them. They change each time, and end as they were."""
        for _ in range(WARM_UP_SAVES):
            stir(tensors)
            self.save(state or tensors)

    def save(self, state: object, *, persist: bool = False) -> ckptd.Save:
        self.step += 1
        return self.checkpointer.save(self.step, state, persist=persist)

    def is_durable(self, step: int) -> bool:
        latest = self.checkpointer.latest()
        return latest is not None and latest.step >= step

    def capture(self, state: object) -> float:
        finish_gpu_work()
        start = time.perf_counter()
        save = self.save(state)
        seconds = time.perf_counter() - start
        if save.skipped:
            raise RuntimeError(f"step {self.step} was skipped, so its time is not that of a capture")
        return seconds

    def capture_changed(self, state: State) -> float:
        stir(state)
        return self.capture(state)

    def persist(self, state: object) -> float:
        os.sync()  # as before fio's write: blocks that were just freed may still have to be discarded
        finish_gpu_work()
        start = time.perf_counter()
        info = self.save(state, persist=True).wait()
        seconds = time.perf_counter() - start
        self.written_shares.append(info.written_bytes / info.raw_bytes)
        # Retention must not run into the next contender's time.
        self.checkpointer.flush()
        return seconds

    def restore_from_ring(self, into: object) -> float:
        start = time.perf_counter()
        restored = self.checkpointer.restore(into)
        seconds = time.perf_counter() - start
        if restored is None or restored.source != "memory":
            raise RuntimeError("the restore did not come from the ring")
        self.step = restored.step
        return seconds

    def load_cold(self, into: State) -> float:
        evict(self.directory)
        return timed(lambda: ckptd.load(self.directory, into))
