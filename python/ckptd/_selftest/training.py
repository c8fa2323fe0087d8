"""The self-test's trainers. Each function runs in a process of its own."""

import hashlib
import os
import signal
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ckptd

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


class Training:
    """It has all that a capture can get wrong: buffers that the forward pass writes, and random numbers."""

    def __init__(self, device: str, seed: int = 0) -> None:
        torch.use_deterministic_algorithms(True)
        torch.set_num_threads(1)  # on a busy machine, threads that spin for each other take minutes
        torch.manual_seed(seed)
        self._device = device
        # On a GPU a copy must take long enough for the next step to overtake it.
        self._width, self._batch = (4096, 2048) if device == "cuda" else (512, 64)
        layers = [
            layer
            for _ in range(4)
            for layer in (
                nn.Linear(self._width, self._width),
                nn.BatchNorm1d(self._width),
                nn.GELU(),
                nn.Dropout(0.1),
            )
        ]
        self._model = nn.Sequential(*layers).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self.state = {"model": self._model, "optimizer": self._optimizer, "rng": ckptd.Rng()}

    def step(self) -> torch.Tensor:
        inputs = torch.randn(self._batch, self._width, device=self._device)
        loss = nn.functional.mse_loss(self._model(inputs), inputs.roll(1, 1))
        torch.autograd.backward(loss)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def tensors(self) -> list[torch.Tensor]:
        moments = (
            tensor for entry in self._optimizer.state_dict()["state"].values() for tensor in entry.values()
        )
        return [*self._model.state_dict().values(), *moments]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.tensors():
            # PyTorch gives a tensor's bytes only through NumPy, which need not be installed.
            content = bytearray(tensor.nbytes)
            torch.frombuffer(content, dtype=tensor.dtype).copy_(tensor.flatten())
            digest.update(content)
        return digest.hexdigest()


def devices() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def train_unbroken(device: str) -> dict[int, str]:
    """The state's digest after each step, without ckptd."""
    training, digests = Training(device), {}
    for step in range(1, STEPS + 1):
        training.step()
        digests[step] = training.digest()
    return digests


def train_until_killed(case: Case) -> None:
    """Nothing here waits for the device, since that would hide a copy that comes too early or too late."""
    training = Training(case.device)
    checkpointer = case.open("killed")
    for step in range(1, KILLED_IN_STEP):
        checkpointer.save(step, training.state, metrics={"loss": training.step()})
    training.step()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(case: Case) -> dict[str, Any]:
    training = Training(case.device, seed=1)
    with case.open("killed") as checkpointer:
        resumed = checkpointer.restore(training.state)
        if resumed is None:
            raise ckptd.Error("the run holds nothing after the kill")
        found = {"step": resumed.step, "source": resumed.source, "resumed": training.digest()}
        for step in range(resumed.step + 1, STEPS + 1):
            checkpointer.save(step, training.state, metrics={"loss": training.step()})
    from_disk = Training(case.device, seed=2)
    ckptd.load(case.directory / "killed", from_disk.state)
    return {**found, "trained": training.digest(), "loaded": from_disk.digest()}


def measure(case: Case) -> dict[str, float]:
    """Times runs of steps with and without saves, in turn."""
    training = Training(case.device)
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
            training.step().item()  # a last step for the last copy to overlap, and a wait for the device
            checkpointer.fence()
            seconds[saves].append(time.perf_counter() - began)
    plain, saving = (statistics.median(seconds[saves][1:]) for saves in (False, True))
    return {
        "state_bytes": sum(tensor.nbytes for tensor in training.tensors()),
        "step_seconds": plain / (_TIMED_STEPS + 1),
        "lost_seconds": (saving - plain) / _TIMED_STEPS,
    }
