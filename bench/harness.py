"""What every benchmark shares: its directories, and fair timing."""

import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.report import Report
from bench.training import State

ROOT = Path(__file__).parent.parent
NOISE_ELEMENTS = 2**22

# Does one trial, with any preparation that it needs, and returns the seconds that count.
Trial = Callable[[], float]


@dataclass(frozen=True)
class Bench:
    scratch: Path  # empty at the start, removed at the end
    cache: Path  # trained states, kept from run to run
    report: Report


def built_program(name: str) -> Path:
    if directory := os.environ.get("CKPTD_BUILD_DIR"):
        return Path(directory).resolve() / "bin" / name
    for arguments in (["--preset", "release"], ["--build", "--preset", "release", "--target", name]):
        subprocess.run(["cmake", *arguments], cwd=ROOT, check=True, stdout=sys.stderr)
    return ROOT / "build" / "release" / "bin" / name


def devices() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def finish_gpu_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed(action: Callable[[], object]) -> float:
    finish_gpu_work()
    start = time.perf_counter()
    action()
    finish_gpu_work()
    return time.perf_counter() - start


def new_processes(count: int = 1) -> ProcessPoolExecutor:
    """They share no mapping with this one."""
    return ProcessPoolExecutor(count, mp_context=multiprocessing.get_context("spawn"))


def interleave(trials: Mapping[str, Trial], *, rounds: int, warm_up: int = 1) -> dict[str, list[float]]:
    """Runs the trials in turn, so that a noisy spell hits all alike. Each round starts with another."""
    names = list(trials)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(warm_up + rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(trials[name]())
    return {name: samples[warm_up:] for name, samples in seconds.items()}


def size_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def copy_state(source: State, destination: State) -> None:
    """With a GPU on either side, it has only been queued."""
    for name, tensor in destination.items():
        tensor.copy_(source[name], non_blocking=True)


def copy_trial(state: State) -> Trial:
    """The limit of a capture: a copy into tensors that are warm, and pinned for a GPU."""
    warm = {name: torch.zeros(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for name, t in state.items()}
    return lambda: timed(lambda: copy_state(state, warm))


def refill(state: State) -> None:
    """Replaces every element, so that neither references nor differences can spare a write."""
    first = next(iter(state.values()))
    noise = torch.randn(NOISE_ELEMENTS + 2**16, device=first.device) * 0.02
    for tensor in state.values():
        for piece in tensor.view(-1).split(NOISE_ELEMENTS):
            start = random.randrange(2**16)
            torch.mul(noise[start : start + len(piece)], random.uniform(0.5, 1), out=piece)


def require_same_bits(restored: State, saved: State) -> None:
    for key, tensor in saved.items():
        if not torch.equal(restored[key].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)):
            raise RuntimeError(f"{key} did not come back as it was saved")


def files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def evict(directory: Path) -> None:
    """Drops a directory's files from the page cache. They must have been synced."""
    for path in files(directory):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
