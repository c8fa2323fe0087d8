"""A small model under DeepSpeed, stock or attached. Its functions run in `adapter_jobs.Jobs`."""

import contextlib
import gc
import logging
import os
import runpy
import shutil
import sys
from pathlib import Path

import ckptd
import deepspeed
import on_cpu
import pytest
import torch
import torch._dynamo  # an optimizer would import it in each child
from adapter_jobs import die, digest, on_rank, tell
from ckptd._handlers import zero
from ckptd.integrations.deepspeed import attach
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from programs import ROOT
from torch import nn

on_cpu.deepspeed_without_compiler()
deepspeed.utils.logger.setLevel(logging.ERROR)
gc.freeze()

STEPS = 8


class Model(nn.Module):
    """Its sizes are odd, so that the partitions end within rows, and are padded."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.first, self.tied = nn.Linear(7, 7), nn.Linear(7, 7)
        self.tied.weight = self.first.weight
        self.kernel = nn.Parameter(torch.randn(3, 5, 3, 7) / 9)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        x = self.tied(self.first(self.frozen(x)).tanh())
        return (self.scale * (self.kernel.flatten(0, 2) @ x.T).mean(0)).float()


class Blockwise(torch.optim.SGD):
    """Its state is not shaped like its parameters, as that of an 8-bit optimizer is not."""

    def step(self):
        for parameter in (each for group in self.param_groups for each in group["params"]):
            scales = self.state[parameter].setdefault("scales", torch.ones(2))
            scales += parameter.grad.abs().max()
            parameter.data -= 0.1 * parameter.grad / scales[0]


def make_engine(stage, precision=None, offload=False, optimizer="AdamW", **more):
    model = Model()
    groups = [{"params": [model.kernel, model.scale], "weight_decay": 0.5}]
    groups += [{"params": [*model.first.parameters(), model.tied.bias]}]
    stages = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    stages |= {"stage3_param_persistence_threshold": 10, "sub_group_size": 20} if stage == 3 else {}
    stages |= {"offload_optimizer": {"device": "cpu"}} if offload else {}
    stages |= {"offload_param": {"device": "cpu"}} if offload and stage == 3 else {}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0 if stage else 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": stages | more.pop("zero", {}),
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 6}},
        # The first steps overflow, and the scale grows again after two that do not.
        "fp16": {
            "enabled": precision == "fp16",
            "initial_scale_power": 16,
            "loss_scale_window": 2,
            "hysteresis": 1,
        },
        "bf16": {"enabled": precision == "bf16"},
        **more,
    }
    inner = {"AdamW": torch.optim.AdamW, "Blockwise": Blockwise}[optimizer](groups, 0.01)
    return deepspeed.initialize(model=model, optimizer=inner, config=config)[0]


def train(engine, last, after=lambda: None):
    while engine.global_steps < last:
        seed = torch.Generator().manual_seed(10 * engine.global_steps + engine.global_rank)
        x = torch.randn(4, 7, generator=seed)
        engine.backward((engine(x.to(engine.module.scale.dtype)) - x.sum(1) / 3).pow(2).mean())
        engine.step()
        after()


def weights_of(engine):
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return digest(engine.module.state_dict())


def outcome(engine, moments=("exp_avg", "exp_avg_sq")):
    """All that training depends on, whole, through DeepSpeed's own accessors."""
    state = {}
    if engine.zero_optimization_stage() in (1, 2):  # DeepSpeed itself links only the first group's moments
        zero.after_new_moments(engine.optimizer)
    for name, parameter in engine.module.named_parameters() if engine.zero_optimization() else ():
        if parameter.requires_grad:
            state[name] = safe_get_full_fp32_param(parameter)
            state |= {f"{name}/{key}": safe_get_full_optimizer_state(parameter, key) for key in moments}
    scaler = vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}
    counts = [engine.global_steps, engine.skipped_steps, engine.get_lr()]
    return [
        weights_of(engine),
        digest(state),
        *counts,
        scaler.get("cur_scale"),
        scaler.get("last_overflow_iter"),
    ]


@on_rank
def train_stock_then_die(folder, **setup):
    train(stock := make_engine(**setup), STEPS)
    tell(outcome=outcome(stock))
    engine = attach(make_engine(**setup))
    assert engine.load_checkpoint(folder) == (None, None)
    train(engine, 5, lambda: engine.save_checkpoint(folder, client_state={"seen": {engine.global_steps}}))
    die()


@on_rank
def resume(folder, **setup):
    engine = attach(make_engine(**setup))
    path, client_state = engine.load_checkpoint(folder)
    assert (path, client_state) == (
        f"{folder}/global_step{engine.global_steps}",
        {"seen": {engine.global_steps}},
    )
    tell(began_at=engine.global_steps)
    train(engine, STEPS, lambda: engine.save_checkpoint(folder, client_state={"seen": {engine.global_steps}}))
    tell(outcome=outcome(engine))
    train(engine, STEPS + 1)


@on_rank
def engine_in_a_state(folder, stage):
    train(stock := make_engine(stage, "bf16"), STEPS)
    engine = make_engine(stage, "bf16")
    state = {"model": engine, "optimizer": engine.optimizer}
    with ckptd.Checkpointer(folder) as checkpointer:
        assert checkpointer.restore(state) is None
        train(engine, 6, lambda: checkpointer.save(engine.global_steps, state, persist=True))
        checkpointer.restore(state, step=3)  # into an engine that has trained
        train(engine, STEPS)
        assert outcome(engine) == outcome(stock)
        with pytest.raises(ckptd.Error, match="Put the engine in the state"):
            checkpointer.save(9, {"optimizer": engine.optimizer})
        checkpointer.save(STEPS, state, persist=True)
    tell(weights=weights_of(engine))
    other = make_engine(stage, "bf16")
    ckptd.load(folder, {"model": other}, keys=["model/module"])
    assert safe_get_full_fp32_param(other.module.kernel).equal(
        safe_get_full_fp32_param(engine.module.kernel).bfloat16().float()
    )


@on_rank
def load_weights_of_first_release(folder):
    """It took an engine for a module, and so stored its state dict."""
    train(old := make_engine(2), 2)
    with ckptd.Checkpointer(folder) as checkpointer:
        checkpointer.save(2, {"model": dict(old.state_dict())}, persist=True).wait()
        engine = make_engine(2)
        with pytest.raises(ckptd.StateMismatch, match="model/deepspeed.* is in the state but not"):
            checkpointer.restore({"model": engine})
        checkpointer.restore({"model": engine}, strict=False)
    assert outcome(engine, ())[:2] == outcome(old, ())[:2]


@on_rank
def move_over_and_back(folder, stage):
    train(unbroken := make_engine(stage), STEPS)
    train(stock := make_engine(stage), 2)
    stock.save_checkpoint(folder, "same")
    engine = attach(make_engine(stage))
    engine.load_checkpoint(folder)
    train(engine, 4, lambda: engine.save_checkpoint(folder, "same"))
    assert os.listdir(f"{folder}/same") == ["ckptd.json"]
    engine = attach(make_engine(stage))
    engine.load_checkpoint(folder)
    deepspeed.DeepSpeedEngine.save_checkpoint(engine, folder)
    for last in (make_engine(stage), attach(make_engine(stage))):
        assert last.load_checkpoint(folder)[1]["global_samples"] == 4 * 8
        train(last, STEPS)
        assert outcome(last) == outcome(unbroken), (outcome(last), outcome(unbroken))


@on_rank
def use_tags_and_flags(folder):
    monitor = {"enabled": True, "output_path": f"{folder}-monitor", "job_name": "job"}
    engine, seen = attach(make_engine(3, "bf16", csv_monitor=monitor)), {}
    for step, tag in enumerate(["removed", "best", "renamed", "best", "last"], 1):
        train(engine, step)
        engine.save_checkpoint(folder, tag, exclude_frozen_parameters=tag == "last")
        seen[tag] = outcome(engine)
        if tag == "removed":
            shutil.rmtree(f"{folder}/{tag}", ignore_errors=True)
        if tag == "renamed":
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{folder}/{tag}", f"{folder}/kept")
    train(engine, 6)
    if engine.global_rank == 0:
        assert Path(f"{folder}-monitor/job/ckptd_saves.csv").read_text().split()[-1].endswith(",5.0")
    engine.save_checkpoint(folder, "aside", save_latest=False)

    def loaded(*args, **flags):
        other = attach(make_engine(3, "bf16"))
        other.load_checkpoint(folder, *args, **flags)
        return other

    assert [outcome(loaded(tag)) for tag in (None, "best", "kept")] == [
        seen[t] for t in ("last", "best", "renamed")
    ]
    warm = loaded("best", load_module_only=True)
    assert (weights_of(warm), warm.global_steps) == (seen["best"][0], 0)
    anew = loaded("best", load_optimizer_states=False, load_lr_scheduler_states=False)
    assert (anew.global_steps, anew.lr_scheduler.last_batch_iteration) == (4, -1)
    assert outcome(anew, ())[:2] == outcome(loaded("best"), ())[:2] and not any(anew.optimizer.state.values())
    with pytest.raises(ckptd.Error, match="no save with the tag 'removed'"):
        loaded("removed")


@on_rank
def save_or_load(folder, last=None, config=None, **setup):
    folder = os.environ.get("OUTPUT_DIR", folder)
    engine = attach(
        make_engine(**{"stage": 2, **setup}), **({"config": config, "run_id": "job"} if config else {})
    )
    engine.load_checkpoint(folder)
    tell(began_at=engine.global_steps)
    train(engine, last or 0, lambda: engine.save_checkpoint(folder))
    tell(weights=weights_of(engine))


@on_rank
def refuse_blockwise_state(folder):
    with pytest.raises(ckptd.Error, match="Blockwise did not come back.* only the number of ranks"):
        attach(make_engine(2, optimizer="Blockwise")).load_checkpoint(folder)


@on_rank
def assert_refusals(folder):
    with pytest.raises(ckptd.Error, match="not a Model"):
        attach(Model())
    with pytest.raises(ckptd.Error, match="cannot set retention.keep_last"):
        attach(make_engine(1), config={"retention": {"keep_last": 2}})
    hollow = make_engine(3).module
    layers = deepspeed.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], num_stages=2, loss_fn=nn.MSELoss())
    optimizer = torch.optim.AdamW(layers.parameters())
    pipeline = deepspeed.initialize(model=layers, optimizer=optimizer, config={"train_batch_size": 2})[0]
    with pytest.raises(ckptd.Error, match="does not cover DeepSpeed with pipeline parallelism"):
        attach(pipeline)
    with ckptd.Checkpointer(folder) as checkpointer:
        with pytest.raises(ckptd.Error, match="pipeline parallelism"):
            checkpointer.restore({"model": pipeline})
        with pytest.raises(ckptd.Error, match="ZeRO-3"):
            checkpointer.save(1, {"model": hollow})


@on_rank
def run_example(folder, steps):
    sys.argv = ["train.py", folder, str(steps)]
    tell(step=runpy.run_path(str(Path(ROOT, "examples/deepspeed/train.py")))["engine"].global_steps)
