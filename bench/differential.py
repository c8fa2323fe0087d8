"""What differential checkpoints save in bytes, on states that were really trained."""

import itertools
import json
import statistics
from collections.abc import Iterable

import torch

from bench import trained, training
from bench.compressors import zipnn_share, zstd_share
from bench.daemon import Run, ckpt, private_daemon
from bench.harness import Bench, files, require_same_bits, size_bytes
from bench.trained import BF16, DENSE, LORA
from bench.training import State

SAVES, KEEP_LAST = 200, 5


def run(bench: Bench) -> None:
    series = trained.series(bench.cache)
    _sizes(bench, series)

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
                require_same_bits(into, states[-1])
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
