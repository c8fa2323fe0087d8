"""How long a save holds up two ranks under DeepSpeed and Accelerate, stock and through ckptd."""

import itertools
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from bench.daemon import private_daemon
from bench.harness import ROOT, Bench, interleave, new_processes, timed

sys.path.append(str(ROOT / "tests/support"))
WIDTH, LAYERS = 1536, 52  # 123M parameters, as GPT-2 has
CASES = ("DeepSpeed ZeRO-2", "DeepSpeed ZeRO-3", "Accelerate DDP", "Accelerate FSDP2")

Save = Callable[[Path], object]
Job = tuple[Callable[[], None], Save, Save]  # a training step, the stock save, and ckptd's


def run(bench: Bench) -> None:
    bench.report.note(
        f"{LAYERS} layers of {WIDTH} by {WIDTH} with AdamW, in float32. A step precedes each save."
    )
    for case in CASES:
        scratch = bench.scratch / case
        scratch.mkdir()
        with private_daemon(), new_processes(2) as processes:
            samples, _ = processes.map(partial(_rank, case, scratch, os.environ["CKPTD_SOCKET"]), range(2))
        stall = bench.report.times(f"The stall of a save under {case}", samples)
        bench.report.at_most(
            f"{case}: ckptd's stall over the stock one", stall["ckptd"] / stall["stock"], 0.1
        )
        shutil.rmtree(scratch)


def _model() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
    )
    return model, torch.optim.AdamW(model.parameters())


def _loss(model: Any) -> torch.Tensor:
    return (model(torch.randn(2, WIDTH)) - torch.randn(2, WIDTH)).pow(2).mean()


def _deepspeed(stage: int) -> Job:
    import deepspeed
    import on_cpu
    from ckptd.integrations.deepspeed import attach

    on_cpu.deepspeed_without_compiler()
    model, optimizer = _model()
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10_000_000)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, **buckets}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    stock = engine.save_checkpoint
    attach(engine)

    def step() -> None:
        engine.backward(_loss(engine))
        engine.step()

    return step, lambda to: stock(to.parent, to.name), lambda to: engine.save_checkpoint(to.parent, to.name)


def _accelerate(is_sharded: bool) -> Job:
    import accelerate
    import on_cpu
    from ckptd.integrations.accelerate import Accelerator

    on_cpu.accelerate_fsdp()
    sharding = {"fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    plugin = accelerate.FullyShardedDataParallelPlugin(**sharding) if is_sharded else None
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
    model, optimizer = accelerator.prepare(*_model())

    def step() -> None:
        accelerator.backward(_loss(model))
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda to: accelerate.Accelerator.save_state(accelerator, str(to)), accelerator.save_state


def _rank(case: str, scratch: Path, socket: str, rank: int) -> dict[str, list[float]]:
    from ckptd.integrations._kit import open_runs

    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ.update(place, CKPTD_SOCKET=socket, GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    torch.set_num_threads(1)
    step, stock, ours = _deepspeed(int(case[-1])) if "ZeRO" in case else _accelerate("FSDP" in case)
    numbers = itertools.count()

    def stall(name: str, save: Save) -> float:
        """Until both ranks go on. What is left to the daemon or the kernel is waited for afterwards."""
        step()
        folder = scratch / name / f"save-{next(numbers)}"
        distributed.barrier()
        seconds = timed(lambda: (save(folder), distributed.barrier()))
        for opened in open_runs.find_all():
            opened.checkpointer.flush()
        if rank == 0:
            os.sync()
            shutil.rmtree(folder)
        return seconds

    trials = {"stock": partial(stall, "stock", stock), "ckptd": partial(stall, "ckptd", ours)}
    samples = interleave(trials, rounds=5, warm_up=2)
    open_runs.close(scratch / "ckptd" / "_ckptd")
    return samples
