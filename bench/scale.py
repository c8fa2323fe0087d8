"""Time and memory against the size of the state, and eight ranks on one daemon."""

import json
import os
import statistics
from functools import partial
from pathlib import Path

import ckptd
from torch import distributed

from bench import fio
from bench.daemon import Run, ckpt, daemon_pid, private_daemon, sampled_memory
from bench.harness import TENSOR_ELEMENTS, Bench, interleave, new_processes, noise_state, refill, size_bytes

SIZES_GB = (0.5, 1, 2.5, 5)
RANKS = 8
RANKS_GB = 2
ROUNDS = 3
WRITE_ROUNDS = 11  # one write may take three times as long as the next
TABLES = {"ring": {"slots": 2}, "retention": {"keep_last": 1}}


def run(bench: Bench) -> None:
    rows = {}
    for size_gb in SIZES_GB:
        with private_daemon():
            rows[f"{size_gb} GB"] = _one_size(bench.scratch, size_gb)
    bench.report.figures("Against the size, in 5 MB tensors with two slots", rows)
    for column in ("stall ms/GB", "ring restore ms/GB", "rings over state", "durable over fio"):
        first, *_, last = (row[column] for row in rows.values())
        bench.report.at_most(f"{column}: at {SIZES_GB[-1]} GB over at {SIZES_GB[0]}", last / first, 1.25)
    largest = rows[f"{SIZES_GB[-1]} GB"]
    bench.report.at_least(
        f"durable rate at {SIZES_GB[-1]} GB over fio's", 1 / largest["durable over fio"], 0.9
    )
    bench.report.at_most("the daemon's peak MiB", max(row["daemon MiB"] for row in rows.values()), 256)
    bench.report.at_most("the trainer's added MiB", max(row["trainer MiB"] for row in rows.values()), 64)

    rows = {}
    for size in (1, RANKS):
        with private_daemon(), new_processes(size) as processes:
            job = partial(_rank, bench.scratch / f"ranks-{size}", size)
            results = list(processes.map(job, range(size)))
        rows[f"{size} ranks"] = {name: max(result[name] for result in results) for name in results[0]}
    bench.report.figures(f"{RANKS_GB} GB in all on one daemon: the slowest rank's medians", rows)


def _one_size(scratch: Path, size_gb: float) -> dict[str, float]:
    state = noise_state(size_gb * 1e9)
    with (
        sampled_memory(os.getpid()) as own,
        Run(scratch / f"{size_gb}", **TABLES) as ours,
        sampled_memory(daemon_pid()) as daemon,
    ):
        ours.warm_up(state)
        quick = {
            "stall": partial(ours.capture_changed, state),
            "ring restore": partial(ours.restore_from_ring, state),
        }
        seconds = interleave(quick, rounds=2 * ROUNDS + 1)
        ours.persist(state)
        seconds |= interleave({"cold restore": partial(ours.load_cold, state)}, rounds=ROUNDS, warm_up=0)
        added = max(own) - own[0]  # before `refill` allocates

        def persist() -> float:
            refill(state)
            return ours.persist(state)

        disk = {"durable": persist, "fio": partial(fio.write, scratch, size_bytes(state))}
        seconds |= interleave(disk, rounds=WRITE_ROUNDS, warm_up=0)
        (status,) = json.loads(ckpt("status", "--json"))["runs"]
    row = {f"{name} ms/GB": 1e3 * statistics.median(samples) / size_gb for name, samples in seconds.items()}
    return row | {
        "durable over fio": row["durable ms/GB"] / row["fio ms/GB"],
        "rings over state": status["ring_bytes"] / size_bytes(state),
        "daemon MiB": max(daemon) / 2**20,
        "trainer MiB": added / 2**20,
    }


def _rank(directory: Path, size: int, rank: int) -> dict[str, float]:
    distributed.init_process_group("gloo", f"file://{directory}.store", rank=rank, world_size=size)
    own = noise_state(RANKS_GB * 1e9 / size)
    whole, offset = [size * TENSOR_ELEMENTS], [rank * TENSOR_ELEMENTS]
    state = {name: ckptd.Shard(tensor, whole, offset) for name, tensor in own.items()}
    seconds: dict[str, list[float]] = {}
    with Run(directory, **TABLES) as ours, sampled_memory(daemon_pid()) as daemon:
        ours.warm_up(own, state)
        for _ in range(2 * ROUNDS - 1):
            for name, verb in (
                ("stall", ours.capture),
                ("durable", ours.persist),
                ("ring restore", ours.restore_from_ring),
            ):
                refill(own)
                distributed.barrier()
                seconds.setdefault(f"{name} ms", []).append(1e3 * verb(state))
    distributed.destroy_process_group()
    return {name: statistics.median(samples) for name, samples in seconds.items()} | {
        "daemon MiB": max(daemon) / 2**20
    }
