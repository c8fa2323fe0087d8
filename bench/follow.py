"""How soon a follower in another process has a state, and what that costs the trainer."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import ckptd
import torch

from bench.daemon import Run, daemon_pid, private_daemon
from bench.harness import (
    PROCESSES,
    Bench,
    copy_trial,
    interleave,
    noise_state,
    require_same_bits,
    size_bytes,
    stir,
)
from bench.peers import peers
from bench.training import State

STATE_BYTES = 500e6
ROUNDS = int(os.environ.get("CKPTD_BENCH_ROUNDS", 11))
# For the follower to begin waiting, and the first times to map the ring's pages.
SETTLE_S = 0.1
ANSWER_TIMEOUT_S = 120

COPY, ALONE, FOLLOWED = "one copy", "stall, alone", "stall, followed"
AFTER_SAVE, THROUGH_RING = "follower, after save returns", "follower, after save is called"
THROUGH_FILE = "safetensors: write, sync and read"


def run(bench: Bench) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        bench.report.note("Not run: the follower needs a core of its own.")
        return
    bench.report.note(
        "The trainer has one core, and the follower and the daemon share another. Every byte changes at each "
        "step. The follower fills existing tensors, and reads the file from the page cache."
    )
    state = noise_state(STATE_BYTES)
    with (
        private_daemon(),
        Run(bench.scratch / "run") as saver,
        _follower(bench.scratch, cores[1]) as follower,
    ):
        for task in Path(f"/proc/{daemon_pid()}/task").iterdir():
            os.sched_setaffinity(int(task.name), {cores[1]})
        with _on_core(cores[0]):
            saver.warm_up(state)
            seconds = _measure(saver, state, follower, bench.scratch)
        follower.send("check")
        _answer(follower)

    medians = bench.report.times("A state of 500 MB", seconds, size_bytes(state))
    delay, through_file = medians[AFTER_SAVE], medians[THROUGH_FILE]
    bench.report.at_most("the follower's delay after save returns, over one copy", delay / medians[COPY], 2)
    bench.report.at_least("writing, syncing and reading a file, over that delay", through_file / delay, 5)
    # The file's time includes the trainer's share, which a job that saves each step anyway has paid already.
    bench.report.at_least(
        "the same, with the trainer's stall counted too", through_file / medians[THROUGH_RING], 5
    )
    bench.report.at_most(
        "the stall with a follower over that without", medians[FOLLOWED] / medians[ALONE], 1.1
    )


def _measure(saver: Run, state: State, follower: Connection, scratch: Path) -> dict[str, list[float]]:
    """Both processes read one clock, which is the machine's."""
    file = peers(scratch)["safetensors"]
    delays: list[float] = []

    def alone() -> float:
        stir(state)
        time.sleep(SETTLE_S)
        return saver.capture(state)

    def followed() -> float:
        follower.send(saver.step + 1)
        _answer(follower)  # it has caught up
        stall = alone()
        returned_at = time.monotonic()
        delays.append(_answer(follower) - returned_at)
        return stall

    def through_file() -> float:
        written = file.persist(state)
        synced_at = time.monotonic()
        follower.send("file")
        return written + _answer(follower) - synced_at

    trials = {COPY: copy_trial(state), ALONE: alone, FOLLOWED: followed, THROUGH_FILE: through_file}
    seconds = interleave(trials, rounds=ROUNDS)
    seconds[AFTER_SAVE] = delays[-ROUNDS:]
    seconds[THROUGH_RING] = list(map(sum, zip(seconds[FOLLOWED], seconds[AFTER_SAVE], strict=True)))
    followed()  # so that the check is of what came through the ring
    file.persist(state)
    return seconds


@contextmanager
def _on_core(core: int) -> Iterator[None]:
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, {core})
    torch.set_num_threads(1)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(threads)


@contextmanager
def _follower(scratch: Path, core: int) -> Iterator[Connection]:
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=_follow, args=(scratch, core, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _answer(follower: Connection) -> float:
    if not follower.poll(ANSWER_TIMEOUT_S):
        raise TimeoutError(f"the follower has not answered for {ANSWER_TIMEOUT_S} s")
    return float(follower.recv())


def _follow(scratch: Path, core: int, trainer: Connection) -> None:
    """Waits for a step, reads the file, or compares its tensors with the file. It answers with the time."""
    file = peers(scratch)["safetensors"]
    into, from_file = noise_state(STATE_BYTES), noise_state(STATE_BYTES)
    states = ckptd.follow(scratch / "run", into, timeout=ANSWER_TIMEOUT_S)
    step = 0
    with _on_core(core):
        while request := trainer.recv():
            if isinstance(request, str):
                file.load(from_file, file.directory)
                if request == "check":
                    require_same_bits(into, from_file)
            else:
                while step < request - 1:
                    step = next(states).step
                trainer.send(time.monotonic())
                restored = next(states)
                step = restored.step
                if (step, restored.source) != (request, "memory"):
                    raise RuntimeError(f"asked for step {request}, got {step} from {restored.source}")
            trainer.send(time.monotonic())
