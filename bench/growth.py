"""How time and memory grow at ten times the tensors, keys, checkpoints and ranks."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ckptd

from bench import growth_jobs as jobs
from bench.daemon import daemon_pid, private_daemon
from bench.growth_jobs import Cost, measured
from bench.harness import Bench, new_processes

GROWTH = 12
ROUNDS = 3
RANKS = 8
MILLION = 1_000_000
DAEMON_BYTES_PER_TENSOR = 2000
# Peaks are known to a few pages, and malloc keeps some in hand. A ratio of smaller figures would be noise.
LEAST_MEMORY_BYTES = 1 << 20

Costs = dict[str, Cost]


def run(bench: Bench) -> None:
    bench.report.note("Times are the processor's. Memory is the peak beyond what the process held before.")
    _compare(bench, "tensors", 10_000, _tensors)
    _compare(bench, "keys", 5_000, _keys)
    _compare(bench, "checkpoints", 100, _checkpoints)
    _compare(bench, "ranks", 32, _ranks)

    costs = _tensors(bench.scratch / "million", MILLION)
    rows = {name: {"s": cost.seconds, "MiB": cost.memory_bytes / 2**20} for name, cost in costs.items()}
    bench.report.figures(f"{MILLION:,} tensors over {RANKS} ranks", rows)
    per_tensor = costs["the daemon's commits"].memory_bytes / MILLION
    bench.report.at_most(f"daemon bytes for each of {MILLION:,} tensors", per_tensor, DAEMON_BYTES_PER_TENSOR)


def _compare(bench: Bench, what: str, few: int, trial: Callable[[Path, int], Costs]) -> None:
    many = 10 * few
    samples: dict[int, list[Costs]] = {few: [], many: []}
    for _ in range(ROUNDS):
        for count, taken in samples.items():
            with tempfile.TemporaryDirectory(dir=bench.scratch) as scratch:
                taken.append(trial(Path(scratch) / "run", count))
    rows = {}
    for name in samples[few][0]:
        ms = {n: 1e3 * statistics.median(costs[name].seconds for costs in samples[n]) for n in samples}
        peak = {n: statistics.median(costs[name].memory_bytes for costs in samples[n]) for n in samples}
        rows[name] = {f"ms at {n:,}": ms[n] for n in samples}
        rows[name] |= {f"MiB at {n:,}": peak[n] / 2**20 for n in samples}
        label = f"{name}, {many:,} {what} over {few:,}"
        bench.report.at_most(f"{label}: time", ms[many] / ms[few], GROWTH)
        bench.report.at_most(f"{label}: memory", peak[many] / max(peak[few], LEAST_MEMORY_BYTES), GROWTH)
    bench.report.figures(f"Ten times the {what}", rows)


def _apart(job: Callable[..., Any], *arguments: object) -> Any:
    # The threads of numpy's BLAS spin for a while after its import, which would count as the job's time.
    with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"), new_processes() as process:
        return process.submit(job, *arguments).result()


@contextmanager
def _new_daemon(beside: Path) -> Iterator[int]:
    with private_daemon():
        ckptd.Checkpointer(beside.with_name("starts the daemon")).close()
        yield daemon_pid()


def _command(*arguments: str | Path) -> Cost:
    # Through GNU time, since a child of this process would inherit its peak.
    command = ["time", "--format=%M", Path(sys.executable).parent / "ckpt", *arguments]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Cost(seconds, 1024 * int(done.stderr.split()[-1]))


def _tensors(directory: Path, count: int) -> Costs:
    with _new_daemon(directory) as daemon, measured(daemon) as commits:
        saves = _apart(jobs.save_experts, directory, count, RANKS)
    return {
        "the ranks' saves": saves,
        "the daemon's commits": commits,
        "history()": _apart(jobs.list_history, directory),
        "load": _apart(jobs.load_experts, directory, count, RANKS, False),
    }


def _keys(directory: Path, count: int) -> Costs:
    with private_daemon():
        _apart(jobs.save_experts, directory, 2 * count, 1)
    return {"load(keys=...)": _apart(jobs.load_experts, directory, 2 * count, 1, True)}


def _checkpoints(directory: Path, count: int) -> Costs:
    with _new_daemon(directory) as daemon:
        costs: Costs = {"the daemon's commit and retention": _apart(jobs.grow, directory, count, daemon)}
    costs["history()"] = _apart(jobs.list_history, directory)
    costs["ckpt ls --json"] = _command("ls", directory, "--json")
    costs["ckpt prune --dry-run"] = _command("prune", directory, "--dry-run")
    with _new_daemon(directory) as daemon, measured(daemon) as cost:
        _apart(jobs.resume, directory)
    return costs | {"the daemon's opening and first commit": cost}


def _ranks(directory: Path, count: int) -> Costs:
    with _new_daemon(directory) as daemon, measured(daemon) as cost:
        _apart(jobs.save_shards, directory, count)
    return {"the daemon's opening, commits and closing": cost}
