"""What every benchmark shares: its directories, and fair timing."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.report import Report
from bench.training import State

ROOT = Path(__file__).parent.parent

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


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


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


def copy_state(source: State, destination: State, *, non_blocking: bool = False) -> None:
    for name, tensor in destination.items():
        tensor.copy_(source[name], non_blocking=non_blocking)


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
