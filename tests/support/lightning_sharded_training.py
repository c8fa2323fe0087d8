"""Lightning's Trainer with snapshots, and Fabric, stock or ours. Its functions run in `adapter_jobs.Jobs`."""

import gc
import runpy
import sys
from pathlib import Path

import ckptd
import lightning
import lightning_training
import on_cpu
import pytest
import torch
import torch._dynamo  # an optimizer would import it in each child
import torch.distributed.checkpoint.state_dict as states
from adapter_jobs import die, digest, on_rank, tell
from ckptd.integrations import lightning as ours
from ckptd.integrations.lightning import fabric as our_fabric
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from programs import ROOT
from torch import nn
from torch.distributed import get_rank, get_world_size

on_cpu.fsdp1()
gc.freeze()


def strategy_for(layout, package):
    if layout.startswith("fsdp1"):  # Lightning refuses just the stock class without a GPU
        return type("FSDPStrategy", (package.FSDPStrategy,), {})(
            state_dict_type="full" if "full" in layout else "sharded", process_group_backend="gloo"
        )
    return package.ModelParallelStrategy(get_world_size(), 1) if layout == "fsdp2" else layout


def weights_of(model):
    whole = states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))
    return digest({name.removeprefix("module."): tensor for name, tensor in whole.items()})


def batch_at(step):
    points = torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * step + get_rank()))
    return points, points.sum(1, keepdim=True).sin()


class Module(lightning_training.Module):
    """Its data follows from the step, as that of a loader with a state does."""

    def training_step(self, _batch):
        points, wanted = batch_at(self.global_step)
        return nn.functional.mse_loss(self.layers(points), wanted)


def snapshot_every_step():
    ask = ckptd.Checkpointer.should_checkpoint

    def always(self, *args):
        self.flush()
        return ask(self, *args) or True

    ckptd.Checkpointer.should_checkpoint = always


@on_rank
def fit(folder, layout, stock=False, end_after=None, steps=9, back=None, **keeper):
    """It saves every four steps, and takes a snapshot at each other."""
    began = []

    def on_batch(trainer, *_):
        began.append(trainer.global_step)
        if trainer.global_step == end_after:
            die()

    snapshot_every_step()
    keeper = {"every_n_train_steps": 4, "save_last": True, "enable_version_counter": False, **keeper}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=get_world_size(),
        strategy=strategy_for(layout, lightning.pytorch.strategies if stock else ours),
        max_steps=steps,
        default_root_dir=Path(folder).parent,
        callbacks=[
            (ModelCheckpoint if stock else ours.ModelCheckpoint)(folder, **keeper),
            LambdaCallback(on_train_batch_start=on_batch),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(99)), ckpt_path="last")
    tell(began_at=began[0] if began else None, weights=weights_of(trainer.strategy.model))
    if back:
        trainer.save_checkpoint(back)


class Spiking(Module):
    """Its loss spikes at step 14. With `dropped`, those steps make no update instead."""

    dropped = None

    def training_step(self, batch):
        is_spike = self.dropped is None and self.global_step == 13
        return super().training_step(batch) * (1000 if is_spike else 1)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step + 1 in (self.dropped or ()):
            optimizer.zero_grad()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, foreach=False)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@on_rank
def fit_through_spike(folder, layout, dropped=None, end_after=None):
    snapshot_every_step()
    module, is_stock = Spiking(), dropped is not None
    module.dropped = dropped
    keeper = {"every_n_train_steps": 7, "save_last": True}
    logger = lightning.pytorch.loggers.CSVLogger(folder, version=0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=get_world_size(),
        strategy=strategy_for(layout, lightning.pytorch.strategies if is_stock else ours),
        max_steps=18,
        callbacks=[
            ModelCheckpoint(folder) if is_stock else ours.ModelCheckpoint(folder, rollback=True, **keeper),
            LambdaCallback(
                on_train_batch_start=lambda trainer, *_: trainer.global_step == end_after and die()
            ),
        ],
        logger=logger,
        log_every_n_steps=6,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(range(99)), ckpt_path="last")
    tell(weights=weights_of(trainer.strategy.model))


@on_rank
def assert_refusals(folder):
    def refused(message, keeper=None, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=[ours.ModelCheckpoint(folder, **keeper or {})],
            logger=False,
            **options,
        )
        with pytest.raises(ckptd.Error, match=message):
            trainer.fit(Module(), torch.utils.data.DataLoader(range(9)))
        assert trainer.global_step == 0

    refused(
        "stock ModelParallelStrategy writes its own",
        strategy=strategy_for("fsdp2", lightning.pytorch.strategies),
    )
    refused(
        "cannot save through a AsyncCheckpointIO", plugins=[lightning.pytorch.plugins.AsyncCheckpointIO()]
    )
    refused("rollback needs", {"rollback": True, "save_weights_only": True})
    with pytest.raises(ckptd.Error, match="needs a run_id"):
        ours.ModelCheckpoint(folder, remote={"url": folder})


def make_fabric(layout, stock):
    package = lightning.fabric.strategies if stock else our_fabric
    if layout == "fsdp2":
        strategy = package.ModelParallelStrategy(
            lambda model, mesh: lightning_training.fully_shard(model, mesh=mesh["data_parallel"]),
            get_world_size(),
            1,
        )
    else:
        strategy = strategy_for(layout, package)
    plugins = [ours.CheckpointIO()] if layout == "ddp" and not stock else []
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=get_world_size(), plugins=plugins)
    fabric.launch()
    return fabric


@on_rank
def fabric_train(folder, layout, stock=False, end_after=None, steps=6, back=None):
    """It keeps the last two files, and deletes the others itself."""
    fabric = make_fabric(layout, stock)
    model = fabric.setup_module(Module().layers)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.05, foreach=False))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 2, 0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if found := sorted(Path(folder).glob("*.ckpt")):
        assert fabric.load(found[-1], state)["note"] == "not in the state"
    if isinstance(state["scheduler"], dict):  # as Fabric's own sharded loads leave it
        scheduler.load_state_dict(state["scheduler"])
        state["scheduler"] = scheduler
    tell(began_at=state["step"])
    while state["step"] < steps:
        if state["step"] == end_after:
            die()
        points, wanted = batch_at(state["step"])
        fabric.backward(nn.functional.mse_loss(model(points), wanted))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        state["step"] += 1
        fabric.save(Path(folder, f"{state['step']}.ckpt"), {**state, "note": "not in the state"})
        if fabric.is_global_zero and (old := Path(folder, f"{state['step'] - 2}.ckpt")).is_file():
            old.unlink()
    tell(weights=weights_of(model._forward_module))
    if back:
        unwrapped = {
            **state,
            "model": model._forward_module,
            "optimizer": optimizer.optimizer,
            "note": "not in the state",
        }
        fabric.strategy.save_checkpoint(Path(back, "back.ckpt"), unwrapped)


@on_rank
def run_example(folder, steps):
    sys.argv = ["train.py", folder, str(steps)]
    tell(step=runpy.run_path(str(Path(ROOT, "examples/fabric/train.py")))["state"]["step"])
