"""A small model under Accelerate, stock or ours. Its functions run in `adapter_jobs.Jobs`."""

import argparse
import datetime
import gc
import os
import runpy
import shutil
import sys
from pathlib import Path

import accelerate
import ckptd
import on_cpu
import pytest
import torch
import torch._dynamo  # an optimizer would import it in each child
import torchdata.stateful_dataloader  # noqa: F401
from accelerate.utils import DataLoaderConfiguration, DeepSpeedPlugin, ProjectConfiguration
from adapter_jobs import die, digest, on_rank, tell
from ckptd.integrations import accelerate as ours
from ckptd.integrations._kit import open_runs
from programs import ROOT
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

on_cpu.deepspeed_without_compiler()
on_cpu.accelerate_fsdp()
on_cpu.preload("datasets", "torch.distributed.checkpoint.state_dict", "torchao", "transformers")
gc.freeze()

STEPS = 8


class Progress:
    def __init__(self):
        self.step, self.notes = 0, None

    def state_dict(self):
        return {"step": self.step, "notes": self.notes}

    def load_state_dict(self, state):
        self.step, self.notes = state["step"], state["notes"]


def plugins_for(layout):
    if layout.startswith("fsdp"):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=int(layout[-1]),
            state_dict_type="SHARDED_STATE_DICT",
            use_orig_params=layout == "fsdp1" or None,
        )
        return {"fsdp_plugin": plugin, "cpu": True}
    if layout.startswith("zero"):
        zero = {"stage": int(layout[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {
            "zero_optimization": zero,
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 1,
        }
        return {"deepspeed_plugin": DeepSpeedPlugin(config, zero3_init_flag=False)}
    return {"cpu": True}


class Job:
    """Its loader shuffles nothing, and five steps make an epoch. Dropout draws from the global generator."""

    def __init__(self, folder, layout, stock=False, automatic=True, limit=None):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.update(ACCELERATE_USE_FSDP="false", ACCELERATE_USE_DEEPSPEED="false")
        accelerate.PartialState(cpu=True)  # or DeepSpeed's ranks would each take themselves for the only one
        accelerate.utils.set_seed(0)
        project = ProjectConfiguration(folder, automatic_checkpoint_naming=automatic, total_limit=limit)
        self.accelerator = (accelerate if stock else ours).Accelerator(
            project_config=project,
            dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True),
            **plugins_for(layout),
        )
        model = nn.Sequential(nn.Linear(3, 7), nn.Dropout(0.2), nn.Tanh(), nn.Linear(7, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, foreach=False)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        points = torch.randn(10 * self.accelerator.num_processes, 3)
        # With a generator of its own, since a loader draws a seed whenever it starts or is restored.
        loader = DataLoader(TensorDataset(points), batch_size=2, generator=torch.Generator())
        self.model, self.optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            model, optimizer, loader, scheduler
        )
        self.progress, self.layout = Progress(), layout
        self.accelerator.register_for_checkpointing(self.progress)
        torch.manual_seed(self.accelerator.process_index)

    def train(self, last, after=lambda: None):
        while self.progress.step < last:
            for (points,) in self.loader:
                self.accelerator.backward((self.model(points)[:, 0] - points.sum(1)).pow(2).mean())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                self.progress.step += 1
                after()
                if self.progress.step == last:
                    break
        return self

    def weights(self):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        if not self.layout.startswith("zero"):
            return digest(get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True)))
        with sys.modules["deepspeed"].zero.GatheredParameters(list(self.model.parameters())):
            return digest(self.model.module.state_dict())


@on_rank
def train_stock_then_die(folder, layout):
    tell(weights=Job(folder, layout, stock=True).train(STEPS).weights())
    job = Job(folder, layout, limit=2)
    job.train(3, job.accelerator.save_state)
    die()


@on_rank
def resume(folder, layout, last=STEPS):
    job = Job(folder, layout, limit=2)
    job.accelerator.load_state()
    tell(began_at=job.progress.step)
    tell(weights=job.train(last, job.accelerator.save_state).weights())


@on_rank
def move_over_and_back(folder, layout):
    # Older stock releases store a position that is too early.
    accelerate.data_loader.DataLoaderShard.adjust_state_dict_for_prefetch = lambda _: None
    unbroken = Job(folder, layout, stock=True).train(4).weights()
    Job(folder, layout, stock=True, automatic=False).train(1).accelerator.save_state(f"{folder}/same")
    for last in (2, 3):
        job = Job(folder, layout, automatic=False)
        job.accelerator.load_state(f"{folder}/same")
        job.train(last).accelerator.save_state(f"{folder}/same")
    assert os.listdir(f"{folder}/same") == ["ckptd.json"]
    accelerate.Accelerator.save_state(job.accelerator, f"{folder}/back")
    job = Job(folder, layout, stock=True, automatic=False)
    job.accelerator.load_state(f"{folder}/back")
    assert job.progress.step == 3 and job.train(4).weights() == unbroken


@on_rank
def use_hooks_and_objects(folder):
    """As scripts that save only their adapters do, the hooks take the model over."""

    def save_model(models, weights, output_dir):
        if torch.distributed.get_rank() == 0:
            torch.save(weights.pop(), f"{output_dir}/model.bin")

    def load_model(models, input_dir):
        models.pop().load_state_dict(torch.load(f"{input_dir}/model.bin"))

    def make_job(hooks):
        job = Job(folder, "ddp", automatic=False)
        job.accelerator.register_save_state_pre_hook(save_model if hooks else lambda *_: None)
        job.accelerator.register_load_state_pre_hook(load_model if hooks else lambda *_: None)
        return job

    unbroken = Job(folder, "ddp", stock=True).train(4).weights()
    for hooks in (False, True):
        job = make_job(hooks).train(2)
        job.progress.notes = argparse.Namespace(lr=1)
        job.accelerator.save_state(f"{folder}/step_2")
        other = make_job(hooks)
        with pytest.raises(ckptd.Error, match='"allow_pickle": True'):
            other.accelerator.load_state(f"{folder}/step_2")
        other.accelerator.ckptd_options = {"allow_pickle": True}
        other.accelerator.load_state(f"{folder}/step_2")
        assert (other.progress.notes, other.train(4).weights()) == (job.progress.notes, unbroken)
    other.accelerator.register_for_checkpointing(Progress())
    with pytest.raises(ckptd.Error, match="holds 1 registered objects, and this job has 2"):
        other.accelerator.load_state(f"{folder}/step_2")
    with pytest.raises(ckptd.Error, match="cannot pass on client_state"):
        other.accelerator.save_state(f"{folder}/other", client_state={})
    other.accelerator.project_configuration.save_on_each_node = True
    with pytest.raises(ckptd.Error, match="set storage.shared"):
        other.accelerator.prepare(nn.Linear(1, 1))


class Tracker(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "test", False, None

    def log(self, values, step=None):
        self.logged = values


@on_rank
def save_in_other_ways(folder):
    job, tracker = Job(folder, "ddp", automatic=False), Tracker()
    job.accelerator.trackers.append(tracker)
    for step in range(1, 5):
        job.train(step).accelerator.save_state(f"{folder}/each/{step}/state")
        job.accelerator.save_state(f"{folder}/moved/new")
        shutil.rmtree(f"{folder}/moved/last", ignore_errors=True)
        os.rename(f"{folder}/moved/new", f"{folder}/moved/last")
    assert len(open_runs.find_all()) == 2
    job.accelerator.log({"loss": 1}, step=4)
    assert (tracker.logged["ckptd/saves"], tracker.logged["loss"]) == (4, 1)
    accelerate.Accelerator.save_state(job.train(5).accelerator, f"{folder}/each/4/state")
    job.train(6).accelerator.load_state(f"{folder}/each/4/state")
    assert job.progress.step == 5


@on_rank
def save_on_main_process(folder):
    ours._roll_call.TIMEOUT = datetime.timedelta(seconds=0.1)
    accelerator = ours.Accelerator(cpu=True)
    if accelerator.is_main_process:
        with pytest.raises(ckptd.Error, match="only the main process has called"):
            accelerator.save_state(f"{folder}/1")


@on_rank
def load_only_the_engines_weights(folder):
    saved = Job(folder, "zero2").train(2)
    saved.accelerator.save_state()
    job = Job(folder, "zero2")
    with pytest.raises(ckptd.Error, match="cannot pass on custom_load_fn"):
        job.accelerator.load_state(custom_load_fn=print)
    job.accelerator.load_state(load_module_only=True)
    assert (job.weights(), job.model.global_steps) == (saved.weights(), 0)


@on_rank
def load_by_name(folder, name, trains=True):
    accelerator = Job(folder, "ddp", automatic=False).accelerator if trains else ours.Accelerator(cpu=True)
    if not trains:
        accelerator.prepare(nn.Sequential(nn.Linear(3, 7), nn.Dropout(), nn.Tanh(), nn.Linear(7, 1)))
        accelerator.register_for_checkpointing(Progress())
    try:
        accelerator.load_state(f"{folder}/checkpoints/{name}")
    except ckptd.Error as error:
        tell(error=str(error))


@on_rank
def run_example(folder, steps):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    sys.argv = ["train.py", folder, str(steps)]
    tell(step=runpy.run_path(str(Path(ROOT, "examples/accelerate/train.py")))["progress"].step)
