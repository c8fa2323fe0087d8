"""What a save costs per tensor, beyond moving the bytes."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from bench.contender import Trials, elsewhere
from bench.daemon import Run, private_daemon
from bench.harness import Bench, Trial, interleave, timed

FEW, MANY = 10_000, 100_000
ELEMENTS = 256
ALLOWANCE_MS = 30
GROWTH = 12
CLUTTER = 400_000


def run(bench: Bench) -> None:
    bench.report.note(
        f"Dicts of separate fp32 tensors of {ELEMENTS} elements, beside one copy of as many bytes. Each has "
        f"a new process. To fragment its heap, one makes {CLUTTER:,} small tensors and frees a random half."
    )
    cases = {f"{FEW:,}": (FEW, 0), f"{MANY:,}": (MANY, 0), f"{FEW:,}, fragmented": (FEW, CLUTTER)}
    with private_daemon(), ExitStack() as processes:
        trials: dict[str, Trial] = {}
        for index, (case, sizes) in enumerate(cases.items()):
            verbs = processes.enter_context(elsewhere(partial(_trials, bench.scratch / str(index), *sizes)))
            trials |= {f"{verb}, {case}": trial for verb, trial in verbs.items()}
        medians = bench.report.times("Saving small tensors", interleave(trials, rounds=61))

    few_ms, many_ms = (1e3 * (medians[f"save, {n:,}"] - medians[f"copy, {n:,}"]) for n in (FEW, MANY))
    bench.report.at_most(f"ms beyond the copy, {FEW:,} tensors", few_ms, ALLOWANCE_MS)
    bench.report.at_most(f"ms beyond the copy, {MANY:,} tensors", many_ms, GROWTH * ALLOWANCE_MS)
    bench.report.at_most(f"that cost at {MANY:,} over {FEW:,}", many_ms / few_ms, GROWTH)
    slowdown = medians[f"save, {FEW:,}, fragmented"] / medians[f"save, {FEW:,}"]
    bench.report.at_most("a save in a fragmented heap over one in a fresh heap", slowdown, 1.3)


@contextmanager
def _trials(directory: Path, count: int, clutter: int) -> Iterator[Trials]:
    state = {f"layer{index}.weight": torch.randn(ELEMENTS) for index in range(count)}
    bulk = torch.cat(list(state.values()))
    chance = random.Random(0)
    kept = [torch.empty(chance.randrange(1, ELEMENTS)) for _ in range(clutter)]
    chance.shuffle(kept)
    del kept[clutter // 2 :]
    with Run(directory) as saver:
        saver.warm_up(state)
        yield {
            "copy": partial(timed, partial(torch.zeros_like(bulk).copy_, bulk)),
            "save": partial(saver.capture, state),
        }
