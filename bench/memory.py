"""What the rings cost in RAM: with replicas, with unchanged chunks, and for states beyond the budget."""

import json
import statistics
from functools import partial
from pathlib import Path

import ckptd
import torch
from torch import distributed, nn

from bench import dense
from bench.daemon import Run, ckpt, private_daemon
from bench.harness import (
    Bench,
    gpt2_with_moments,
    interleave,
    new_processes,
    noise_state,
    refill,
    require_same_bits,
    sampled,
    shared_bytes,
    size_bytes,
)
from bench.peers import peers
from bench.training import whole_state

RANKS = 4
TABLE_SHAPE = (100_000, 1000)
CHANGED_ROWS = TABLE_SHAPE[0] // 50
SETTLING_SAVES = 10
BUDGET = 400_000_000
SMALL_NODE = f'[daemon]\nmemory_budget = "{BUDGET}B"'


def run(bench: Bench) -> None:
    bench.report.note("Memory is the growth of the whole machine's shared memory, as the kernel counts it.")
    _replicas(bench)
    _table(bench)
    dense.compare(bench)
    _beyond_the_budget(bench)
    _streamed(bench)


def _replicas(bench: Bench) -> None:
    before = shared_bytes()
    with private_daemon(), new_processes(RANKS) as processes:
        ranks = list(processes.map(partial(_ddp_rank, bench.scratch / "ddp", before), range(RANKS)))
    bench.report.figures(
        f"{RANKS} DDP ranks with AdamW, after {SETTLING_SAVES} steps",
        {f"rank {rank}": row for rank, row in enumerate(ranks)},
    )
    for column, limit in (("all rings over state", 3.5), ("copied over state", 0.3)):
        bench.report.at_most(f"{RANKS} DDP ranks: {column}", max(row[column] for row in ranks), limit)


def _ddp_rank(directory: Path, shared_before: int, rank: int) -> dict[str, float]:
    distributed.init_process_group("gloo", f"file://{directory}.store", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    state = {"model": model, "optimizer": optimizer}
    stalls = []
    with Run(directory) as ours:
        for _ in range(SETTLING_SAVES):
            optimizer.zero_grad()
            model(torch.randn(2, 1024)).square().sum().backward()
            optimizer.step()
            distributed.barrier()
            stalls.append(ours.capture(state))
        distributed.barrier()
        rings = shared_bytes() - shared_before
        (status,) = (row for row in json.loads(ckpt("status", "--json"))["runs"] if row["rank"] == rank)
        distributed.barrier()
        restore_s = ours.restore_from_ring(state)
    distributed.destroy_process_group()
    size = size_bytes(whole_state(model, optimizer))
    return {
        "state MB": size / 1e6,
        "all rings over state": rings / size,
        "copied over state": status["copied_bytes"] / size,
        "stall ms": 1e3 * statistics.median(stalls[SETTLING_SAVES // 2 :]),
        "ring restore ms": 1e3 * restore_s,
    }


def _table(bench: Bench) -> None:
    """Each has its own run. Rows change in a moving block, as in a replay buffer."""
    table = torch.randn(TABLE_SHAPE)

    def step(ours: Run, own: torch.Tensor, rows: int) -> float:
        own[ours.step * rows % len(own) :][:rows] += 1
        return ours.capture({"table": own})

    before = shared_bytes()
    with private_daemon(), Run(bench.scratch / "sparse") as sparse, Run(bench.scratch / "whole") as whole:
        trials = {
            "2% changes": partial(step, sparse, table, CHANGED_ROWS),
            "all of it changes": partial(step, whole, table.clone(), len(table)),
        }
        rings = []
        for _ in range(4 * SETTLING_SAVES):
            trials["2% changes"]()
            rings.append(shared_bytes() - before)
        seconds = interleave(trials, rounds=31, warm_up=5)
        require_same_bits(sparse.checkpointer.restore().state, {"table": table})
    part, all_of_it = bench.report.times("Stall for a table of 400 MB", seconds, table.nbytes).values()
    bench.report.at_most("its ring over the table", max(rings[SETTLING_SAVES:]) / table.nbytes, 1.3)
    bench.report.at_most("its stall over that of a table that changes wholly", part / all_of_it, 0.8)


def _beyond_the_budget(bench: Bench) -> None:
    rows = {}
    for share in (0.6, 1.2, 4):
        state = noise_state(share * BUDGET)
        directory = bench.scratch / f"budget-{share}"
        with private_daemon(SMALL_NODE), sampled(shared_bytes) as memory, Run(directory) as ours:
            seconds = []
            for _ in range(3):
                refill(state)
                seconds.append(ours.persist(state))
            require_same_bits(ours.checkpointer.restore().state, state)
            (status,) = json.loads(ckpt("status", "--json"))["runs"]
        require_same_bits(ckptd.load(directory).state, state)
        peak = (max(memory) - memory[0]) / BUDGET
        rows[f"{share} ({status['ring_mode']})"] = {
            "peak over budget": peak,
            "until durable ms": 1e3 * statistics.median(seconds),
        }
        bench.report.at_most(f"peak memory over the budget, at {share} times its size", peak, 1)
    bench.report.figures("States over a budget of 400 MB, each restored bit for bit", rows)


def _streamed(bench: Bench) -> None:
    state = gpt2_with_moments("cpu")
    with private_daemon(SMALL_NODE), Run(bench.scratch / "streamed", retention={"keep_last": 1}) as ours:

        def persist() -> float:
            refill(state)
            return ours.persist(state)

        safetensors = partial(peers(bench.scratch)["safetensors"].persist, state)
        seconds = interleave({"ckptd, streamed": persist, "safetensors": safetensors}, rounds=11)
    streamed, synced = bench.report.times("Until durable", seconds, size_bytes(state)).values()
    bench.report.at_most("a streamed save until durable, over synced safetensors", streamed / synced, 1)
