"""A small LightningModule whose stock resume, at the end of an epoch, is exact."""

import hashlib

import lightning
import torch
from ckptd.integrations.lightning import CheckpointIO
from lightning.fabric.utilities import cloud_io
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.distributed._composable.fsdp import fully_shard  # where PyTorch 2.4 has these too
from torch.distributed._tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

# Lightning would spend seconds in each process on importing whichever cloud libraries are installed.
cloud_io.module_available = lambda _: False

BATCHES = 2
SCORES = [5.0, 3.0, 1.0, 4.0, 2.0, 6.0, 7.0, 0.5]  # by epoch


class Module(lightning.LightningModule):
    def __init__(self, width=7, note=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 1))
        self.is_sharded = False

    def configure_model(self):
        if self.device_mesh is not None and not self.is_sharded:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])
            self.is_sharded = True

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch])
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def test_step(self, batch):
        self.tested = digest(self.state_dict())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, foreach=False)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])]


def batches(ranks=1):
    points = torch.randn(4 * BATCHES * ranks, 3, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(points, points.sum(1, keepdim=True).sin()), batch_size=4)


def trainer_for(folder, epochs, plugin=CheckpointIO, hooks=None, keeper=None, **options):
    """`plugin` makes the plug-in, and None leaves Lightning as it is."""
    keeper = {"monitor": "score", "save_top_k": 2, "save_last": True} | (keeper or {})
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder.parent,
        callbacks=[ModelCheckpoint(folder, **keeper), LambdaCallback(**(hooks or {}))],
        plugins=[plugin()] if plugin else [],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(folder, epochs, ckpt_path=None, module=None, **options):
    trainer = trainer_for(folder, epochs, **options)
    trainer.fit(module or Module(), batches(options.get("devices", 1)), ckpt_path=ckpt_path)
    return trainer


def digest(tensors):
    """With DTensors, all ranks call it together."""
    whole = [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors.values()]
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in whole)).hexdigest()


def outcome(trainer):
    (optimizer,) = trainer.optimizers
    moments = [digest(optimizer.state[parameter]) for parameter in trainer.lightning_module.parameters()]
    return [digest(trainer.lightning_module.state_dict()), *moments, optimizer.param_groups[0]["lr"]]


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.ckpt"))
