"""A small model for the tests of snapshots that are copied while training goes on."""

import copy

import torch

OVERLAP = {"ring": {"capture": "overlap"}}


class Training:
    """Its buffers change in the forward pass, and its average just before the optimizer's step."""

    def __init__(self, device="cpu", width=64):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width)).to(
            device
        )
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.batch = torch.randn(4, width, device=device)
        self.state = {"model": self.model, "average": self.average, "optimizer": self.optimizer}

    def step(self):
        loss = self.model(self.batch).pow(3).mean()
        loss.backward()
        self.average[0].weight.lerp_(self.model[0].weight.detach(), 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def values(self):
        return copy.deepcopy({name: part.state_dict() for name, part in self.state.items()})
