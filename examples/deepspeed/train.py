"""DeepSpeed ZeRO-3 with ckptd. Kill it at any time, and start it again on any number of ranks.

torchrun --nproc-per-node 2 train.py runs/deepspeed 200
"""

import sys

import deepspeed
import torch
from ckptd.integrations.deepspeed import attach
from torch import nn

directory, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
config = {"train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": 3, "reduce_bucket_size": 4096}}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
attach(engine)  # the only line that differs from a stock script

engine.load_checkpoint(directory)
while engine.global_steps < steps:
    generator = torch.Generator().manual_seed(1000 * engine.global_steps + engine.global_rank)
    inputs = torch.randn(32, 16, generator=generator).to(engine.device)
    loss = (engine(inputs)[:, 0] - inputs.sum(1).sin()).pow(2).mean()
    engine.backward(loss)
    engine.step()
    if engine.global_steps % 10 == 0:
        engine.save_checkpoint(directory, tag="newest")
        if engine.global_rank == 0:
            print(f"step {engine.global_steps}: loss {loss.item():.4f}")
