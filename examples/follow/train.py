"""Fits a line to noisy points, and saves every step. It knows nothing of its evaluator.

usage: train.py RUN_DIRECTORY STEPS
"""

import sys

import ckptd
import torch

torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
state = {"model": model, "optimizer": optimizer, "rng": ckptd.Rng()}
steps = int(sys.argv[2])

with ckptd.Checkpointer(sys.argv[1]) as ckpt:
    resumed = ckpt.restore(state)
    for step in range(resumed.step + 1 if resumed else 1, steps + 1):
        points = torch.randn(32, 16)
        loss = (model(points)[:, 0] - points.sum(1) - 0.1 * torch.randn(32)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ckpt.save(step, state)
    ckpt.finish()
