"""Accelerate with ckptd, under DDP, FSDP or DeepSpeed. Kill it at any time, and start it again.

accelerate launch --num_processes 2 train.py runs/accelerate 200
"""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from ckptd.integrations.accelerate import Accelerator  # the only line that differs from a stock script
from torch import nn


@dataclass
class Progress:
    step: int = 0

    def state_dict(self) -> dict[str, int]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


directory, steps = sys.argv[1], int(sys.argv[2])
accelerator = Accelerator(
    project_config=ProjectConfiguration(directory, automatic_checkpoint_naming=True, total_limit=2),
    dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True),  # needs torchdata
)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
loader = torch.utils.data.DataLoader(torch.randn(4096, 16), batch_size=32)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), loader)
accelerator.register_for_checkpointing(progress := Progress())

if any(Path(directory).glob("checkpoints/*")):
    accelerator.load_state()
while progress.step < steps:
    for inputs in loader:
        loss = (model(inputs)[:, 0] - inputs.sum(1).sin()).pow(2).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        progress.step += 1
        if progress.step % 10 == 0:
            accelerator.save_state()
            accelerator.print(f"step {progress.step}: loss {loss.item():.4f}")
        if progress.step == steps:
            break
