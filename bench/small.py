"""What a save costs per tensor, beyond moving the bytes."""

from contextlib import ExitStack
from functools import partial

import torch

from bench.daemon import Run, private_daemon
from bench.harness import Bench, Trial, interleave, timed

FEW, MANY = 10_000, 100_000
ELEMENTS = 256
ALLOWANCE_MS = 30
GROWTH = 12


def run(bench: Bench) -> None:
    bench.report.note(
        f"Dicts of separate fp32 tensors of {ELEMENTS} elements, beside one copy of as many bytes."
    )
    with private_daemon(), ExitStack() as runs:
        trials: dict[str, Trial] = {}
        for count in (FEW, MANY):
            state = {f"layer{index}.weight": torch.randn(ELEMENTS) for index in range(count)}
            bulk = torch.cat(list(state.values()))
            saver = runs.enter_context(Run(bench.scratch / str(count)))
            saver.warm_up(state)
            trials[f"copy, {count:,}"] = partial(timed, partial(torch.zeros_like(bulk).copy_, bulk))
            trials[f"save, {count:,}"] = partial(saver.capture, state)
        medians = bench.report.times("Saving small tensors", interleave(trials, rounds=31))

    few_ms, many_ms = (1e3 * (medians[f"save, {n:,}"] - medians[f"copy, {n:,}"]) for n in (FEW, MANY))
    bench.report.at_most(f"ms beyond the copy, {FEW:,} tensors", few_ms, ALLOWANCE_MS)
    bench.report.at_most(f"ms beyond the copy, {MANY:,} tensors", many_ms, GROWTH * ALLOWANCE_MS)
    bench.report.at_most(f"that cost at {MANY:,} over {FEW:,}", many_ms / few_ms, GROWTH)
