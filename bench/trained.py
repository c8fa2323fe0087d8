"""The cache of trained checkpoints. Delete its directory after changing a job in training.py."""

import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file

from bench import training
from bench.training import State

DENSE, BF16, LORA = "dense fp32 with AdamW", "bf16 at lr 1e-5", "LoRA on GPT-2"


def series(cache: Path) -> dict[str, list[State]]:
    return {DENSE: dense(cache), BF16: bf16(cache), LORA: lora(cache)}


def dense(cache: Path) -> list[State]:
    return _cached(cache / "dense", training.dense)


def bf16(cache: Path) -> list[State]:
    return _cached(cache / "bf16", lambda: training.bf16(dense(cache)[-1]))


def lora(cache: Path) -> list[State]:
    return _cached(cache / "lora", training.lora)


def _cached(directory: Path, job: Callable[[], Iterator[State]]) -> list[State]:
    if not directory.exists():
        # Renamed when whole, so that an interrupted job does not pass for a finished one.
        partial = directory.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        print(f"Training the {directory.name} states, once; this takes minutes.", file=sys.stderr)
        for index, state in enumerate(job()):
            save_file(state, partial / f"{index:03}.safetensors")
        partial.rename(directory)
    return [load_file(file) for file in sorted(directory.glob("*.safetensors"))]
