"""Lightning Fabric and FSDP2 with ckptd. Kill it at any time, and start it again on any number of ranks.

torchrun --nproc-per-node 2 train.py runs/fabric 200
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from ckptd.integrations.lightning.fabric import ModelParallelStrategy  # the only line that differs
from torch import nn
from torch.distributed.fsdp import fully_shard

path, steps = Path(sys.argv[1], "last.ckpt"), int(sys.argv[2])
ranks = int(os.environ["WORLD_SIZE"])
strategy = ModelParallelStrategy(lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), ranks, 1)
fabric = lightning.Fabric(strategy=strategy, devices=ranks)
fabric.launch()
torch.manual_seed(0)
model = fabric.setup_module(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)))
optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))

state = {"model": model, "optimizer": optimizer, "step": 0}
if path.exists():
    fabric.load(path, state)
while state["step"] < steps:
    generator = torch.Generator().manual_seed(1000 * state["step"] + fabric.global_rank)
    inputs = torch.randn(32, 16, generator=generator).to(fabric.device)
    loss = (model(inputs)[:, 0] - inputs.sum(1).sin()).pow(2).mean()
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    if state["step"] % 10 == 0:
        fabric.save(path, state)
        fabric.print(f"step {state['step']}: loss {loss.item():.4f}")
