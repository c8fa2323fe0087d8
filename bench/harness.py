"""What every benchmark shares: its directories, and fair timing."""

import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.gpt import gpt2
from bench.report import Report
from bench.training import State

ROOT = Path(__file__).parent.parent
PROCESSES = multiprocessing.get_context("spawn")
NOISE_ELEMENTS = 2**22
TENSOR_ELEMENTS = 1_250_000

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
    return ProcessPoolExecutor(count, mp_context=PROCESSES)


def interleave(trials: Mapping[str, Trial], *, rounds: int, warm_up: int = 1) -> dict[str, list[float]]:
    """Runs the trials in turn, so that a noisy spell hits all alike. Each round starts with another."""
    names = list(trials)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(warm_up + rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(trials[name]())
    return {name: samples[warm_up:] for name, samples in seconds.items()}


def shared_bytes() -> int:
    """The machine's shared memory."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Shmem:"))


@contextmanager
def sampled(measure: Callable[[], int]) -> Iterator[list[int]]:
    """Collects a figure every 10 ms."""
    samples = [measure()]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(measure())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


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


def stir(state: State) -> None:
    """Changes every element, as an optimizer's step does, so that a capture has to copy them all."""
    torch._foreach_neg_(list(state.values()))


def noise_state(total_bytes: float) -> State:
    """Tensors of 5 MB."""
    state = {str(i): torch.empty(TENSOR_ELEMENTS) for i in range(round(total_bytes / 4 / TENSOR_ELEMENTS))}
    refill(state)
    return state


def gpt2_with_moments(device: str) -> State:
    with torch.device("meta"):
        weights = gpt2().state_dict()
    state = {
        f"{kind}.{name}": torch.empty(weight.shape, device=device)
        for kind in ("model", "exp_avg", "exp_avg_sq")
        for name, weight in weights.items()
    }
    refill(state)
    return state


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
