"""What compression = "auto" costs in time beside "off", on trained states and on incompressible bytes."""

import math
import os
import shutil
from collections import defaultdict
from functools import partial

import torch

from bench import trained
from bench.daemon import Run, Table, private_daemon
from bench.harness import Bench, copy_state, interleave, require_same_bits, size_bytes
from bench.training import State

TIMED_BYTES = 500_000_000
PASSES = 9
SLOW_DISK = "200MB/s"
RING = {"slots": 2}  # every pass has to fault in new ones


def run(bench: Bench) -> None:
    for name, states in _series(bench).items():
        _times(bench, name, states, storage={}, passes=PASSES)


def run_capped(bench: Bench) -> None:
    for name, states in _series(bench).items():
        _times(bench, f"{name}, {SLOW_DISK}", states[:2], storage={"max_write_rate": SLOW_DISK}, passes=2)


def _series(bench: Bench) -> dict[str, list[State]]:
    bench.report.note(
        f"For timing, a state under {TIMED_BYTES / 1e6:.0f} MB is repeated under several keys, as separate "
        "clones. ckptd shares chunks only with the previous checkpoint, never within one, so this spares it "
        "no work. A run's first checkpoint has nothing to refer to, so it is shown apart from the later ones."
    )
    noise = [{"noise": _random_bytes(TIMED_BYTES)} for _ in range(3)]
    return {name: states[:3] for name, states in trained.series(bench.cache).items()} | {
        "incompressible": noise
    }


def _times(bench: Bench, name: str, states: list[State], *, storage: Table, passes: int) -> None:
    """Compares "auto" with "off". Every pass starts new runs, since a run that has seen a state skips it."""
    copies = math.ceil(TIMED_BYTES / size_bytes(states[0]))
    repeated = [{f"{i}.{key}": t for i in range(copies) for key, t in state.items()} for state in states]
    live = {key: tensor.clone() for key, tensor in repeated[0].items()}
    seconds: dict[str, list[float]] = defaultdict(list)
    for index in range(passes):
        directory = bench.scratch / "timed"
        directory.mkdir()
        with (
            private_daemon(),
            Run(directory / "off", storage=storage | {"compression": "off"}, ring=RING) as off,
            Run(directory / "auto", storage=storage | {"compression": "auto"}, ring=RING) as auto,
        ):
            runs = {"off": off, "auto": auto}
            for saver in runs.values():
                saver.warm_up(live)
            for position, state in enumerate(repeated):
                copy_state(state, live)
                what = "later durable" if position else "first durable"
                for mode in ("auto", "off") if (index + position) % 2 else ("off", "auto"):
                    seconds[f"{what}, {mode}"].append(runs[mode].persist(live))
            loads = {f"cold restore, {mode}": partial(saver.load_cold, live) for mode, saver in runs.items()}
            for what, samples in interleave(loads, rounds=2, warm_up=0).items():
                seconds[what] += samples
            require_same_bits(live, repeated[-1])
        shutil.rmtree(directory)
        os.sync()

    title = f"{name}: {copies} x {size_bytes(states[0]) / 1e6:.0f} MB"
    medians = bench.report.times(title, seconds, size_bytes(live))
    shares = ", ".join(f"{share:.3f}" for share in auto.written_shares)
    bench.report.note(f'In the last pass "auto" wrote {shares} of the raw bytes.')
    for what, limit in (("first durable", 1.05), ("later durable", 1.05), ("cold restore", 1.25)):
        ratio = medians[f"{what}, auto"] / medians[f"{what}, off"]
        bench.report.at_most(f"{what}, auto over off: {name}", ratio, limit)


def _random_bytes(count: int) -> torch.Tensor:
    # Typed as floats, so that they tempt the coder as much as weights do.
    return torch.empty(count // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.float32)
