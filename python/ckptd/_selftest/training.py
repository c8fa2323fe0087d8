"""The self-test's trainers. Each function runs in a process of its own."""

import importlib.util
import os
import signal
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ckptd
from ckptd._selftest.plain_model import PlainModel

STEPS = 12
KILLED_IN_STEP = 8
_TIMED_ROUNDS, _TIMED_STEPS = 7, 4


@dataclass(frozen=True)
class Case:
    device: str
    capture: str
    directory: Path

    def open(self, name: str) -> ckptd.Checkpointer:
        config = {
            "ring": {"capture": self.capture},
            "policy": {"every": "off", "interval": "off", "health": False},
        }
        return ckptd.Checkpointer(self.directory / name, config=config, world_size=1)


class _Model(Protocol):
    state: dict[str, Any]

    def step(self) -> Any: ...
    def size_bytes(self) -> int: ...
    def digest(self) -> str: ...


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _new_model(device: str, seed: int = 0) -> _Model:
    if not has_torch():
        return PlainModel(seed)
    from ckptd._selftest.torch_model import TorchModel

    return TorchModel(device, seed)


def devices() -> list[str]:
    has_gpu = has_torch() and importlib.import_module("torch").cuda.is_available()
    return ["cpu", "cuda"] if has_gpu else ["cpu"]


def train_unbroken(device: str) -> dict[int, str]:
    """The state's digest after each step, without ckptd."""
    training, digests = _new_model(device), {}
    for step in range(1, STEPS + 1):
        training.step()
        digests[step] = training.digest()
    return digests


def train_until_killed(case: Case) -> None:
    """Nothing here waits for the device, since that would hide a copy that comes too early or too late."""
    training = _new_model(case.device)
    checkpointer = case.open("killed")
    for step in range(1, KILLED_IN_STEP):
        checkpointer.save(step, training.state, metrics={"loss": training.step()})
    training.step()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(case: Case) -> dict[str, Any]:
    training = _new_model(case.device, seed=1)
    with case.open("killed") as checkpointer:
        resumed = checkpointer.restore(training.state)
        if resumed is None:
            raise ckptd.Error("the run holds nothing after the kill")
        found = {"step": resumed.step, "source": resumed.source, "resumed": training.digest()}
        for step in range(resumed.step + 1, STEPS + 1):
            checkpointer.save(step, training.state, metrics={"loss": training.step()})
    from_disk = _new_model(case.device, seed=2)
    ckptd.load(case.directory / "killed", from_disk.state)
    return {**found, "trained": training.digest(), "loaded": from_disk.digest()}


def measure(case: Case) -> dict[str, float]:
    """Times runs of steps with and without saves, in turn."""
    training = _new_model(case.device)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    step = 0
    with case.open("timed") as checkpointer:
        for saves in [False, True] * (1 + _TIMED_ROUNDS):
            began = time.perf_counter()
            for _ in range(_TIMED_STEPS):
                training.step()
                step += 1
                if saves:
                    checkpointer.save(step, training.state)
            float(training.step())  # a last step for the last copy to overlap, and a wait for the device
            checkpointer.fence()
            seconds[saves].append(time.perf_counter() - began)
    plain, saving = (statistics.median(seconds[saves][1:]) for saves in (False, True))
    return {
        "state_bytes": training.size_bytes(),
        "step_seconds": plain / (_TIMED_STEPS + 1),
        "lost_seconds": (saving - plain) / _TIMED_STEPS,
    }
