"""Ray Train and FSDP2 with ckptd. When a worker dies, Ray starts all again, and they resume from memory.

python train.py /shared/runs 200
"""

import os
import sys

import ray.train.torch
import torch
from ckptd.integrations.ray import Checkpointer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def make_state() -> dict:
    torch.manual_seed(0)
    device, ranks = ray.train.torch.get_device(), ray.train.get_context().get_world_size()
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (ranks,)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train_step(state: dict, step: int) -> float:
    generator = torch.Generator().manual_seed(1000 * step + ray.train.get_context().get_world_rank())
    inputs = torch.randn(32, 16, generator=generator).to(ray.train.torch.get_device())
    loss = (state["model"](inputs)[:, 0] - inputs.sum(1).sin()).pow(2).mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return loss.item()


def train(config: dict) -> None:
    state = make_state()
    with Checkpointer() as ckpt:
        resumed = ckpt.restore(state)
        for step in range(resumed.step + 1 if resumed else 1, config["steps"] + 1):
            loss = train_step(state, step)
            if step % 4 == 0:
                ckpt.report(step, state, {"loss": loss})  # a checkpoint of Ray's
            else:
                ckpt.save(step, state, metrics={"loss": loss})  # a snapshot


def fit(function: object, storage: str, name: str, config: dict) -> ray.train.Result:
    return ray.train.torch.TorchTrainer(
        function,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available()),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=os.path.abspath(storage),
            failure_config=ray.train.FailureConfig(max_failures=1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    print(fit(train, sys.argv[1], "example", {"steps": int(sys.argv[2])}))
