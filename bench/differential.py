"""What differential checkpoints save in bytes and cost in time, on states that were really trained."""

import itertools
import json
import math
import os
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch

from bench import trained, training
from bench.compressors import zipnn_share, zstd_share
from bench.daemon import Run, Table, ckpt, private_daemon
from bench.harness import Bench, copy_state, files, interleave, size_bytes
from bench.training import State

TIMED_BYTES = 500_000_000
TIMED_CHECKPOINTS = 3
SLOW_DISK = "200MB/s"
SAVES, KEEP_LAST = 200, 5

DENSE, BF16, LORA = "dense fp32 with AdamW", "bf16 at lr 1e-5", "LoRA on GPT-2"


def run(bench: Bench) -> None:
    series = {
        DENSE: trained.dense(bench.cache),
        BF16: trained.bf16(bench.cache),
        LORA: trained.lora(bench.cache),
    }
    _sizes(bench, series)

    bench.report.note(
        f"For timing, a state under {TIMED_BYTES / 1e6:.0f} MB is repeated under several keys, as separate "
        "clones. ckptd shares chunks only with the previous checkpoint, never within one, so this spares it "
        "no work. A run's first checkpoint has nothing to refer to, so it is shown apart from the later ones."
    )
    noise = [{"noise": _random_bytes(TIMED_BYTES)} for _ in range(TIMED_CHECKPOINTS)]
    for name, states in (series | {"incompressible": noise}).items():
        _times(bench, name, states[:TIMED_CHECKPOINTS], storage={}, passes=3)
        _times(bench, f"{name}, {SLOW_DISK}", states[:2], storage={"max_write_rate": SLOW_DISK}, passes=1)

    endless: dict[str, Iterable[State]] = {
        f"{name}, cycled": itertools.cycle(s) for name, s in series.items()
    }
    _space(bench, endless | {"sparse embedding table": training.sparse_embedding()})


def _sizes(bench: Bench, series: dict[str, list[State]]) -> None:
    rows = {}
    with private_daemon():
        for index, (name, states) in enumerate(series.items()):
            with Run(bench.scratch / f"size-{index}", storage={"compression": "max"}) as saver:
                for state in states:
                    saver.persist(state)
                into = {key: torch.zeros_like(tensor) for key, tensor in states[-1].items()}
                saver.load_cold(into)
                _require_same_bits(into, states[-1])
            first, *later = saver.written_shares
            rows[name] = {
                "raw MB": size_bytes(states[0]) / 1e6,
                "zstd 1": zstd_share(states[1]),
                "ZipNN": zipnn_share(states[1]),
                "ckptd, base": first,
                "ckptd, first difference": later[0],
                "ckptd, mean after the base": statistics.mean(later),
                "checkpoints in the mean": len(later),
            }
    bench.report.figures(f'Written over raw bytes with "max", {training.STEPS_APART} steps apart', rows)

    lora = series[LORA][0]
    trainable = size_bytes({key: tensor for key, tensor in lora.items() if "lora_" in key}) / size_bytes(lora)
    bench.report.note(f"LoRA's adapters and their optimizer state are {trainable:.4f} of its bytes.")
    for name, column, limit in (
        (DENSE, "ckptd, mean after the base", 0.82),
        (BF16, "ckptd, first difference", 0.30),
        (LORA, "ckptd, mean after the base", trainable + 0.005),
    ):
        bench.report.at_most(f"written over raw: {name}", rows[name][column], limit)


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
            Run(directory / "off", storage=storage | {"compression": "off"}) as off,
            Run(directory / "auto", storage=storage | {"compression": "auto"}) as auto,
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
            _require_same_bits(live, repeated[-1])
        shutil.rmtree(directory)
        os.sync()

    title = f"{name}: {copies} x {size_bytes(states[0]) / 1e6:.0f} MB"
    medians = bench.report.times(title, seconds, size_bytes(live))
    shares = ", ".join(f"{share:.3f}" for share in auto.written_shares)
    bench.report.note(f'In the last pass "auto" wrote {shares} of the raw bytes.')
    for what, limit in (("first durable", 1.05), ("later durable", 1.05), ("cold restore", 1.25)):
        ratio = medians[f"{what}, auto"] / medians[f"{what}, off"]
        bench.report.at_most(f"{what}, auto over off: {name}", ratio, limit)


def _space(bench: Bench, endless: dict[str, Iterable[State]]) -> None:
    rows = {}
    for index, (name, states) in enumerate(endless.items()):
        directory = bench.scratch / f"space-{index}"
        with private_daemon(), Run(directory, retention={"keep_last": KEEP_LAST}) as saver:
            for state in itertools.islice(states, SAVES):
                saver.persist(state)
        taken = sum(512 * file.stat().st_blocks for file in files(directory))
        needed = json.loads(ckpt("verify", directory, "--json"))["needed_bytes"]
        rows[name] = {
            "MB on disk": taken / 1e6,
            "MB needed": needed / 1e6,
            "mean written over raw": statistics.mean(saver.written_shares),
        }
        bench.report.at_most(f"on disk over needed: {name}", taken / needed, 1.3)
    bench.report.figures(f"After {SAVES} saves under keep_last = {KEEP_LAST}", rows)


def _random_bytes(count: int) -> torch.Tensor:
    # Typed as floats, so that they tempt the coder as much as weights do.
    return torch.empty(count // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.float32)


def _require_same_bits(restored: State, saved: State) -> None:
    for key, tensor in saved.items():
        if not torch.equal(restored[key].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)):
            raise RuntimeError(f"{key} did not come back as it was saved")
