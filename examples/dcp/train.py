"""Trains a small network under FSDP2, and saves each step with `dcp.save`.

Kill it at any time, and run it again to go on, on any number of ranks.

usage: torchrun --nproc-per-node=2 train.py DIRECTORY [STEPS]
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ckptd.integrations.dcp import StorageReader, StorageWriter
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Training:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 1))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def step(self, number: int) -> float:
        torch.manual_seed(number * dist.get_world_size() + dist.get_rank())
        points = torch.randn(128, 2)
        loss = nn.functional.mse_loss(self.model(points), points.prod(1, keepdim=True).sin())
        torch.autograd.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def train(directory: str, steps: int) -> None:
    training = Training()
    state: dict[str, Any] = {"training": training, "step": 0}
    reader = StorageReader(directory)
    if reader.exists():
        dcp.load(state, storage_reader=reader)
    for step in range(state["step"] + 1, steps + 1):
        loss = training.step(step)
        state["step"] = step
        dcp.save(
            state, storage_writer=StorageWriter(directory, metrics={"loss": loss}, persist=step == steps)
        )
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    train(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1000)
    dist.destroy_process_group()
