"""The built packages, and what the README's example needs before it."""

import os

import pytest
from programs import ROOT

SET_UP = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
def train_step():
    loss = model(torch.randn(8, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
"""


def package(pattern):
    built = list(ROOT.glob(f"build/dist/{pattern}"))
    if not built:
        pytest.skip("run `scripts/package-local build/dist` first")
    return max(built, key=os.path.getmtime)
