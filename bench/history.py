"""Whether commits and history operations stay quick in a run of 10,000 checkpoints."""

import time
from functools import partial
from pathlib import Path

import ckptd
import torch

from bench.daemon import Run, ckpt, config, private_daemon
from bench.harness import Bench, Trial, interleave, timed
from bench.training import State

SHORT, LONG = 100, 10_000
# The aim is no growth at all; this leaves room for the noise of a few fsyncs.
GROWTH = 1.25


def run(bench: Bench) -> None:
    with private_daemon():
        with (
            Run(bench.scratch / "short", retention={"keep_last": SHORT}) as short,
            Run(bench.scratch / "long", retention={"keep_last": LONG}) as long,
        ):
            runs = {SHORT: short, LONG: long}
            for count, saver in runs.items():
                for _ in range(count):
                    _commit(saver)
            _commits(bench, runs)
            seconds = interleave(_calls(runs), rounds=5)
        seconds |= interleave(_from_outside(runs), rounds=5)
    bench.report.times("History operations", seconds)


def _tiny_state() -> State:
    return {"weight": torch.randn(256)}


def _commit(saver: Run) -> float:
    return saver.persist(_tiny_state())


def _commits(bench: Bench, runs: dict[int, Run]) -> None:
    """Both runs are full, so each commit also makes retention remove a checkpoint."""
    trials: dict[str, Trial] = {}
    for count, saver in runs.items():
        trials[f"commit at {count:,}"] = partial(_commit, saver)
        trials[f"commit and retention at {count:,}"] = partial(timed, partial(_commit, saver))
    medians = bench.report.times("A commit", interleave(trials, rounds=101))
    for what in ("commit", "commit and retention"):
        growth = medians[f"{what} at {LONG:,}"] / medians[f"{what} at {SHORT:,}"]
        bench.report.at_most(f"{what} at {LONG:,} over {SHORT:,}", growth, GROWTH)


def _calls(runs: dict[int, Run]) -> dict[str, Trial]:
    trials: dict[str, Trial] = {}
    for count, saver in runs.items():
        if (found := len(saver.checkpointer.history())) != count:
            raise RuntimeError(f"{saver.directory} holds {found} checkpoints, not {count}")
        trials[f"history() at {count:,}"] = partial(timed, saver.checkpointer.history)
        trials[f"latest() at {count:,}"] = partial(timed, saver.checkpointer.latest)
    return trials


def _from_outside(runs: dict[int, Run]) -> dict[str, Trial]:
    trials: dict[str, Trial] = {}
    for count, saver in runs.items():
        trials[f"open and restore at {count:,}"] = partial(_open_and_restore, saver.directory, count)
        for verb, option in (("ls", "--json"), ("prune", "--dry-run")):
            command = partial(ckpt, verb, saver.directory, option)
            trials[f"ckpt {verb} {option} at {count:,}"] = partial(timed, command)
    return trials


def _open_and_restore(directory: Path, keep_last: int) -> float:
    start = time.perf_counter()
    with ckptd.Checkpointer(directory, config=config(retention={"keep_last": keep_last})) as checkpointer:
        checkpointer.restore(_tiny_state())
        return time.perf_counter() - start
