"""Stall, time until durable and restore on a state of 1.5 GB, beside the machine's limits and the peers."""

import random
import statistics
from functools import partial

import torch

from bench import fio
from bench.daemon import Run, daemon_pid, private_daemon, sampled_memory
from bench.gpt import Gpt
from bench.harness import Bench, Trial, copy_state, interleave, size_bytes, timed
from bench.peers import TunedStager, dcp_stall, peers
from bench.training import State

ROUNDS = 5
COPY_ROUNDS = 21


def run(bench: Bench) -> None:
    state = _gpt2_with_moments()
    noise = torch.randn(2 * max(tensor.numel() for tensor in state.values())) * 0.02
    _refill(state, noise)
    bench.report.note(
        f"GPT-2 124M shapes with AdamW moments: {size_bytes(state) / 1e9:.2f} GB in {len(state)} tensors "
        "of normal random numbers, all drawn anew before each durable save."
    )
    retention = {"keep_last": 1}
    with (
        private_daemon(),
        Run(bench.scratch / "default", retention=retention) as default,
        sampled_memory(daemon_pid()) as memory,
    ):
        _stall(bench, default, state)
        # Two slots, so that both rings fit the default memory budget.
        storage = {"compression": "off"}
        with Run(bench.scratch / "off", retention=retention, storage=storage, ring={"slots": 2}) as off:
            off.warm_up(state)
            runs = {"ckptd": default, "ckptd, compression off": off}
            _durable(bench, runs, state, noise)
            _restore(bench, runs, state)
        if torch.cuda.is_available():
            _stall(bench, default, {name: tensor.cuda() for name, tensor in state.items()})
    bench.report.at_most("the daemon's peak MiB beyond the rings", max(memory) / 2**20, 256)


def _gpt2_with_moments() -> State:
    with torch.device("meta"):
        weights = Gpt(vocabulary=50257, context=1024, width=768, layers=12).state_dict()
    kinds = ("model", "exp_avg", "exp_avg_sq")
    return {f"{kind}.{name}": torch.empty(weight.shape) for kind in kinds for name, weight in weights.items()}


def _refill(state: State, noise: torch.Tensor) -> None:
    """Replaces every element, so that neither references nor differences can spare a write."""
    for tensor in state.values():
        start = random.randrange(len(noise) - tensor.numel())
        tensor.view(-1).copy_(noise[start : start + tensor.numel()])


def _stall(bench: Bench, run: Run, state: State) -> None:
    cuda = next(iter(state.values())).is_cuda
    warm = {name: torch.zeros(tensor.shape, pin_memory=cuda) for name, tensor in state.items()}

    def copy() -> None:
        copy_state(state, warm, non_blocking=cuda)
        if cuda:
            torch.cuda.synchronize()

    run.warm_up(state)
    limit = "copy into pinned memory" if cuda else "warm copy_"
    # The pair behind the target is quick, so it gets more rounds than DCP, which writes the state each time.
    seconds = interleave(
        {limit: partial(timed, copy), "ckptd": partial(run.capture, state)}, rounds=COPY_ROUNDS
    )
    dcp = partial(dcp_stall, state, bench.scratch / "dcp")
    trials = {"DCP tuned": partial(dcp, TunedStager(cuda=cuda)), "DCP default": partial(dcp, None)}
    seconds |= interleave(trials, rounds=3)
    medians = bench.report.times(f"Stall, {'CUDA' if cuda else 'CPU'} state", seconds, size_bytes(state))
    bench.report.at_most(f"stall over {limit}", medians["ckptd"] / medians[limit], 1.15)


def _durable(bench: Bench, runs: dict[str, Run], state: State, noise: torch.Tensor) -> None:
    def persist(run: Run) -> float:
        _refill(state, noise)
        return run.persist(state)

    trials: dict[str, Trial] = {"fio": partial(fio.write, bench.scratch, size_bytes(state))}
    trials |= {name: partial(persist, run) for name, run in runs.items()}
    trials |= {name: partial(peer.persist, state) for name, peer in peers(bench.scratch).items()}
    seconds = interleave(trials, rounds=ROUNDS)
    medians = bench.report.times("Until durable (ckptd's includes the stall)", seconds, size_bytes(state))
    shares = {name: {"median": statistics.median(run.written_shares)} for name, run in runs.items()}
    bench.report.figures("Written over raw bytes", shares)
    for name in runs:
        bench.report.at_least(f"durable rate over fio's: {name}", medians["fio"] / medians[name], 0.8)


def _restore(bench: Bench, runs: dict[str, Run], into: State) -> None:
    """Reads back the files that `_durable` left."""
    others = peers(bench.scratch)
    warm: dict[str, Trial] = {"ckptd, from the mapped ring": partial(runs["ckptd"].restore_from_ring, into)}
    warm |= {name: partial(peer.load_warm, into) for name, peer in others.items()}
    bench.report.times("Restore in place, warm", interleave(warm, rounds=3), size_bytes(into))

    cold: dict[str, Trial] = {"fio": partial(fio.read, bench.scratch, size_bytes(into))}
    cold |= {name: partial(run.load_cold, into) for name, run in runs.items()}
    cold |= {name: partial(peer.load_cold, into) for name, peer in others.items()}
    bench.report.times("Restore in place, cold", interleave(cold, rounds=ROUNDS, warm_up=0), size_bytes(into))
