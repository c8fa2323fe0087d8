"""Trains a small network under Lightning. Kill it at any time, and run it again to go on.

usage: train.py DIRECTORY [EPOCHS]
"""

import sys

import lightning
import torch
from ckptd.integrations.lightning import ModelCheckpoint  # the only line that differs from a stock script
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def samples(count: int) -> DataLoader[tuple[Tensor, ...]]:
    points = torch.randn(count, 2)
    return DataLoader(TensorDataset(points, points.prod(1, keepdim=True).sin()), batch_size=128)


def train(directory: str, epochs: int) -> None:
    torch.manual_seed(0)
    keeper = ModelCheckpoint(directory, monitor="val_loss", save_top_k=2, save_last=True)
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, callbacks=[keeper])
    trainer.fit(Regressor(256), samples(2048), samples(256), ckpt_path="last")
    best = Regressor.load_from_checkpoint(keeper.best_model_path)
    print(f"{keeper.best_model_path} is the best, with a width of {best.hparams['width']}")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 100)
