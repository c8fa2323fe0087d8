"""Trains a small network under FSDP2, on GPUs if there are any, and saves at every step.

It resumes on any number of ranks. launch.sh starts it under elastic torchrun, and ../slurm/job.sbatch under
Slurm.

usage: train.py DIRECTORY [STEPS]
"""

import os
import sys
from datetime import timedelta

import ckptd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(directory: str, steps: int, device: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 1))
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with ckptd.Checkpointer(directory) as ckpt:
        state = {"model": model, "optimizer": optimizer}
        resumed = ckpt.restore(state)
        if resumed:
            say(f"resumed after step {resumed.step}, from {resumed.source}")
        for step in range(resumed.step + 1 if resumed else 1, steps + 1):
            # A step's batch depends on nothing but the step, so any number of ranks can share it out.
            batch = torch.randn(1024, 2, generator=torch.Generator().manual_seed(step))
            points = batch[dist.get_rank() :: dist.get_world_size()].to(device)
            loss = nn.functional.mse_loss(model(points), points.prod(1, keepdim=True).sin())
            torch.autograd.backward(loss)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            saved = ckpt.save(step, state, metrics={"loss": loss, "grad_norm": norm})
            say(f"step {step}: loss {loss.item():.4f}{', not captured' if saved.skipped else ''}")
        ckpt.finish(steps, state)


def say(line: str) -> None:
    print(f"rank {dist.get_rank()}: {line}\n", end="", flush=True)


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # A lost node sends no word, so this is how long the others take to notice.
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(minutes=2))
    train(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1000, "cuda" if on_gpu else "cpu")
    dist.destroy_process_group()
