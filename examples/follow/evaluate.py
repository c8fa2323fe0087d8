"""Scores the newest weights of train.py for as long as that runs. Either may be started first.

usage: evaluate.py RUN_DIRECTORY
"""

import sys

import ckptd
import torch

model = torch.nn.Linear(16, 1).eval()
points = torch.randn(4096, 16)

for restored in ckptd.follow(sys.argv[1], {"model": model}, keys=["model"], timeout=600):
    with torch.no_grad():
        error = (model(points)[:, 0] - points.sum(1)).square().mean()
    print(f"step {restored.step} from {restored.source}: error {error:.5f}", flush=True)
