"""Stall, time until durable and restore on a state of 1.5 GB, beside the machine's limits and the peers."""

import os
import statistics
import time
from functools import partial
from pathlib import Path

from bench import fio
from bench.daemon import Run, daemon_pid, private_daemon, sampled_memory
from bench.harness import (
    Bench,
    Trial,
    copy_trial,
    devices,
    gpt2_with_moments,
    interleave,
    new_processes,
    refill,
    size_bytes,
)
from bench.orbax_peer import Orbax
from bench.peers import Peer, TunedStager, dcp_in_background, peers
from bench.training import State

ROUNDS = 5
QUICK_ROUNDS = 21
DISK_ROUNDS = 11
PAUSE_S = 4  # between a restore or a reservation and the first save
KEEP_ONE = {"keep_last": 1}


def run(bench: Bench) -> None:
    for device in devices():
        state = gpt2_with_moments(device)
        bench.report.note(
            f"GPT-2 124M shapes with AdamW moments, on {device}: {size_bytes(state) / 1e9:.2f} GB in "
            f"{len(state)} tensors of normal random numbers, all drawn anew before each durable save."
        )
        directory = bench.scratch / device
        orbax = Orbax(bench.scratch / "orbax", device)
        others = peers(bench.scratch) | {orbax.name: orbax.peer}
        with private_daemon():
            with Run(directory, retention=KEEP_ONE) as ours, sampled_memory(daemon_pid()) as memory:
                _stall(bench, ours, state, device, orbax)
                _durable(bench, ours, state, device, others)
                _cold_restore(bench, ours, state, device, others)
            bench.report.at_most(
                f"{device}: the daemon's peak MiB beyond the rings", max(memory) / 2**20, 256
            )
            _restarts(bench, directory, state, device, others)
        with private_daemon():
            _new_runs(bench, device)


def _stall(bench: Bench, ours: Run, state: State, device: str, orbax: Orbax) -> None:
    ours.warm_up(state)
    # The pair behind a target gets more rounds than the peers, which take longer.
    seconds = interleave(
        {"copy_": copy_trial(state), "ckptd": partial(ours.capture_changed, state)}, rounds=QUICK_ROUNDS
    )
    dcp = partial(dcp_in_background, state, bench.scratch / "staged")
    stager = TunedStager(cuda=device == "cuda")
    trials = {
        "DCP tuned": lambda: dcp(stager)[0],
        "DCP": lambda: dcp(None)[0],
        orbax.name: lambda: orbax.stall(state),
    }
    seconds |= interleave(trials, rounds=3)
    medians = bench.report.times(f"Stall, {device}", seconds, size_bytes(state))
    limit = 1.15 if device == "cuda" else 1.0
    bench.report.at_most(f"{device}: stall over a warm copy_", medians["ckptd"] / medians["copy_"], limit)


def _durable(bench: Bench, ours: Run, state: State, device: str, others: dict[str, Peer]) -> None:
    def persist() -> float:
        refill(state)
        return ours.persist(state)

    pair = {"fio": partial(fio.write, bench.scratch, size_bytes(state)), "ckptd": persist}
    seconds = interleave(pair, rounds=DISK_ROUNDS)
    stager = TunedStager(cuda=device == "cuda")
    trials: dict[str, Trial] = {name: partial(peer.persist, state) for name, peer in others.items()}
    trials["DCP tuned"] = lambda: dcp_in_background(state, bench.scratch / "staged", stager)[1]
    seconds |= interleave(trials, rounds=3)
    medians = bench.report.times(f"Until durable, stall included, {device}", seconds, size_bytes(state))
    bench.report.note(f"ckptd wrote {statistics.median(ours.written_shares):.3f} of the raw bytes.")
    bench.report.at_least(f"{device}: durable rate over fio's", medians["fio"] / medians["ckptd"], 0.9)
    best = min(medians[name] for name in trials)
    bench.report.at_least(f"{device}: durable rate over the best peer's", best / medians["ckptd"], 1)


def _cold_restore(bench: Bench, ours: Run, into: State, device: str, others: dict[str, Peer]) -> None:
    """Reads back the files that `_durable` left."""
    cold = {"fio": partial(fio.read, bench.scratch, size_bytes(into)), "ckptd": partial(ours.load_cold, into)}
    seconds = interleave(cold, rounds=DISK_ROUNDS)
    seconds |= interleave(
        {name: partial(peer.load_cold, into) for name, peer in others.items()}, rounds=3, warm_up=0
    )
    medians = bench.report.times(f"Restore, cold, {device}", seconds, size_bytes(into))
    bench.report.at_least(f"{device}: cold restore rate over fio's", medians["fio"] / medians["ckptd"], 0.85)


def _life(directory: Path, device: str, resumes: bool) -> dict[str, float]:
    """The start of a trainer, in a process of its own."""
    state = gpt2_with_moments(device)
    copy = copy_trial(state)
    found = {"copy_": statistics.median(copy() for _ in range(3))}
    with sampled_memory(os.getpid()) as memory, Run(directory, retention=KEEP_ONE) as ours:
        if resumes:
            found["restore"] = ours.restore_from_ring(state)
        else:
            ours.checkpointer.reserve(state)
        time.sleep(PAUSE_S)
        found["first"] = ours.capture_changed(state)
        found["later"] = statistics.median(ours.capture_changed(state) for _ in range(7))
    return found | {"memory": max(memory) - memory[0]}


def _lives(bench: Bench, directories: list[Path], device: str, call: str) -> dict[str, list[float]]:
    lives = []
    for directory in directories:
        with new_processes() as process:
            lives.append(process.submit(_life, directory, device, call == "restore").result())
    found = {name: [life[name] for life in lives] for name in lives[0]}
    saves = {f"ckptd, {name}": found[name] for name in ("first", "later")}
    first, later = bench.report.times(f"Saves {PAUSE_S} s after {call}, {device}", saves).values()
    bench.report.at_most(f"{device}: first save after {call} over later ones", first / later, 2)
    bench.report.at_most(f"{device}: the trainer's added MiB, after {call}", max(found["memory"]) / 2**20, 64)
    return found


def _restarts(bench: Bench, directory: Path, into: State, device: str, others: dict[str, Peer]) -> None:
    found = _lives(bench, [directory] * ROUNDS, device, "restore")
    seconds = {"copy_": found["copy_"], "ckptd, in a new process": found["restore"]}
    seconds |= interleave(
        {name: partial(peer.load_warm, into) for name, peer in others.items()}, rounds=3, warm_up=0
    )
    medians = bench.report.times(f"Restore, warm, {device}", seconds, size_bytes(into))
    ours = medians["ckptd, in a new process"]
    if device == "cuda":
        bench.report.at_least("cuda: ring restore rate over safetensors'", medians["safetensors"] / ours, 3)
    else:
        bench.report.at_most("cpu: ring restore over a warm copy_", ours / medians["copy_"], 1.5)


def _new_runs(bench: Bench, device: str) -> None:
    _lives(bench, [bench.scratch / f"new-{device}-{index}" for index in range(3)], device, "reserve")
