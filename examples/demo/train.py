"""An ordinary training loop that saves every step with ckptd. It reports in lines of JSON.

usage: train.py RUN_DIRECTORY STEPS BAD_STEP [--skip]

The batch of BAD_STEP is noise. The loop finds that out by itself, unless --skip tells it beforehand.
"""

import hashlib
import json
import sys
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import ckptd
import torch
from model import CONTEXT, Transformer
from torch.nn import functional

BATCH = 4


def train(directory: Path, steps: int, bad_step: int, skipped: list[int]) -> None:
    # With one thread, sums are added in the same order in every run, and the daemon has a core.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    with ckptd.Checkpointer(directory) as ckpt:
        # Batches and dropout both draw random numbers, so an exact resume needs the generators too.
        state = {"model": model, "optimizer": optimizer, "rng": ckptd.Rng()}
        resumed = ckpt.restore(state)
        if resumed:
            report(event="resumed", step=resumed.step, source=resumed.source)
        step = resumed.step if resumed else 0
        while (step := step + 1) <= steps:
            if step in skipped:
                continue
            loss = train_step(model, optimizer, torch.randint_like(text, 256) if step == bad_step else text)
            start = time.perf_counter()
            save = ckpt.save(step, state, metrics={"loss": loss})
            stall_s = time.perf_counter() - start
            report(event="step", step=step, loss=loss, stall_s=stall_s, skipped=save.skipped)
            if save.alarms:
                skipped.append(step)
                restored = ckpt.rollback(state)
                report(event="rolled back", step=step, loss=loss, to=restored.step, source=restored.source)
                step = restored.step
        ckpt.finish(steps, state)

    plain = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch_save_s = [time_torch_save(plain, directory.with_suffix(f".{index}.pt")) for index in range(5)]
    report(event="finished", weights=digest(model), torch_save_s=torch_save_s)


def train_step(model: Transformer, optimizer: torch.optim.Optimizer, text: torch.Tensor) -> float:
    batch = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    return loss.item()


def time_torch_save(state: object, file: Path) -> float:
    start = time.perf_counter()
    torch.save(state, file)
    seconds = time.perf_counter() - start
    file.unlink()
    return seconds


def digest(model: Transformer) -> str:
    weights = b"".join(weight.numpy().tobytes() for weight in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    warnings.showwarning = lambda message, *_: report(event="warning", text=str(message))
    bad = int(sys.argv[3])
    train(Path(sys.argv[1]), int(sys.argv[2]), bad, [bad] if "--skip" in sys.argv else [])
