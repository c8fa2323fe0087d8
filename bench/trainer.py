"""A GPT-2 fine-tune under Hugging Face's Trainer: how long a save holds training up, stock and ours."""

import os
import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import ckptd
import torch

from bench import corpus
from bench.daemon import private_daemon
from bench.harness import Bench, require_same_bits, timed
from bench.training import State

MODEL = "openai-community/gpt2"
CONTEXT = 64
STEPS, SAVE_STEPS = 16, 4
TURNS = ("stock", "ckptd", "ckptd", "stock")


def run(bench: Bench) -> None:
    # Slow to import, and no other part needs all of it.
    import transformers
    from ckptd.integrations.transformers import Trainer

    bench.report.note(
        f"{MODEL} with AdamW, under transformers {transformers.__version__}: {STEPS} steps of {CONTEXT} "
        f"tokens, and a save every {SAVE_STEPS}. A stall lasts from a step's end until the Trainer goes on."
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(corpus.prose(), verbose=False)["input_ids"])
    rows = tokens[: STEPS * CONTEXT].view(STEPS, CONTEXT)
    stalls: dict[str, list[float]] = defaultdict(list)
    totals: dict[str, list[float]] = defaultdict(list)
    weights: dict[str, State] = {}
    for name in TURNS:
        directory = bench.scratch / name
        with private_daemon():
            cls = Trainer if name == "ckptd" else transformers.Trainer
            gaps, seconds, weights[name] = _fine_tune(cls, directory, rows)
        stalls[f"{name}, at a save"] += gaps[SAVE_STEPS - 1 :: SAVE_STEPS]
        stalls[f"{name}, at other steps"] += [gap for step, gap in enumerate(gaps, 1) if step % SAVE_STEPS]
        totals[f"{name}, all stalls"].append(sum(gaps))
        totals[f"{name}, all of train()"].append(seconds)
        if name == "ckptd":
            require_same_bits(
                ckptd.load(directory / "_ckptd", keys=["model"]).state["model"], weights["stock"]
            )
        shutil.rmtree(directory)
        os.sync()  # the stock Trainer leaves its files to the kernel
    medians = bench.report.times("The stall of one step", dict(sorted(stalls.items())))
    bench.report.times("A whole fine-tune", dict(sorted(totals.items())))
    ratio = medians["ckptd, at a save"] / medians["stock, at a save"]
    bench.report.at_most("ckptd's stall at a save over the stock Trainer's", ratio, 1)


def _fine_tune(cls: Any, directory: Path, rows: torch.Tensor) -> tuple[list[float], float, State]:
    """Returns the seconds after each step, those of `train`, and the final weights."""
    import transformers

    ends: list[float] = []
    begins: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

        def on_step_begin(self, *_: object, **__: object) -> None:
            begins.append(time.perf_counter())

        on_epoch_end = on_step_begin

    arguments = transformers.TrainingArguments(
        str(directory),
        max_steps=STEPS,
        per_device_train_batch_size=1,
        save_steps=SAVE_STEPS,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = cls(model, arguments, train_dataset=dataset, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    seconds = timed(trainer.train)
    return [begin - end for end, begin in zip(ends, begins[1:], strict=True)], seconds, model.state_dict()
