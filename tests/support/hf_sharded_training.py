"""The job of hf_training.py under FSDP and DeepSpeed. Its functions run in `adapter_jobs.Jobs`."""

import gc
import os
import sys

import ckptd
import hf_training
import on_cpu
import pytest
import torch.distributed.checkpoint.state_dict as states
import transformers.integrations
from adapter_jobs import digest, on_rank, tell
from transformers.trainer_utils import get_last_checkpoint

on_cpu.deepspeed_without_compiler()
on_cpu.accelerate_fsdp()
on_cpu.preload("datasets", "trl.trainer.sft_trainer")
gc.freeze()


def arguments_for(layout):
    if layout == "ddp":
        return {}
    if layout.startswith("fsdp"):
        config = {
            "version": int(layout[-1]),
            "fsdp_version": int(layout[-1]),
            "state_dict_type": "SHARDED_STATE_DICT",
        }
        config |= {"sync_module_states": False} if layout == "fsdp1" else {}
        os.environ.update(FSDP_VERSION=layout[-1], FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": config, "optim": "adamw_torch"}
    zero = {"stage": int(layout[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    return {"deepspeed": {"zero_optimization": zero, **sizes}, "optim": "adamw_torch"}


def weights_of(trainer):
    if not trainer.is_deepspeed_enabled:
        whole = states.StateDictOptions(full_state_dict=True)
        return digest(states.get_model_state_dict(trainer.model, options=whole))
    with sys.modules["deepspeed"].zero.GatheredParameters(list(trainer.model.parameters())):
        return digest(trainer.model.state_dict())


@on_rank
def train(folder, layout, end_after=None, stock_saves=False, **options):
    folder = os.environ.get("OUTPUT_DIR", folder)
    os.makedirs(folder, exist_ok=True)
    trainer = hf_training.make_trainer(folder, **{"max_steps": 8, **arguments_for(layout), **options})
    trainer.ckptd_options["stock_saves"] = stock_saves
    trainer.add_callback(fate := hf_training.Fate(end_after, "kill"))
    hf_training.snapshot_every_step(wait=end_after is not None)
    trainer.train(get_last_checkpoint(folder))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    tell(began_at=fate.began_at, outcome=[weights_of(trainer), losses])


class Tracker(transformers.integrations.TensorBoardCallback):
    def __init__(self):
        self.tb_writer, self.logged = None, {}

    def on_train_begin(self, *_args, **_kwargs):
        pass

    def on_log(self, *_args, logs, **_kwargs):
        self.logged |= logs


@on_rank
def train_through_spike(folder, layout, dropped=None, end_after=None, **options):
    """The last rank's loss spikes at step 14. The stock Trainer makes no update at the `dropped` steps."""
    arguments = {"max_steps": 19, "logging_steps": 1, "save_steps": 7, "gradient_accumulation_steps": 1}
    options = {**arguments, **arguments_for(layout), "policy": {"interval": "off"}, **options}
    os.makedirs(folder, exist_ok=True)
    trainer = hf_training.make_trainer(folder, stock=dropped is not None, **options)
    trainer.ckptd_options["rollback"] = True
    compute, is_last = trainer.compute_loss, trainer.args.process_index == trainer.args.world_size - 1

    def spiking_loss(*args, **kwargs):
        is_spike = dropped is None and is_last and trainer.state.global_step == 13
        return compute(*args, **kwargs) * (100 if is_spike else 1)

    class Dropper(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step + 1 in (dropped or ()):
                model.zero_grad()

    trainer.compute_loss = spiking_loss
    for callback in (Dropper(), tracker := Tracker(), hf_training.Fate(end_after, "kill")):
        trainer.add_callback(callback)
    hf_training.snapshot_every_step(wait=True)
    trainer.train(get_last_checkpoint(folder))
    keys = sorted({key for entry in trainer.state.log_history for key in entry})
    rate = trainer.optimizer.param_groups[0]["lr"]
    tell(weights=weights_of(trainer), tracked=tracker.logged, keys=keys, rate=rate)


@on_rank
def assert_rollback_is_refused(folder):
    trainer = hf_training.make_trainer(folder, save_only_model=True)
    trainer.ckptd_options["rollback"] = True
    with pytest.raises(ckptd.Error, match="rollback needs whole snapshots"):
        trainer.train()


@on_rank
def assert_loads(folder, weights):
    hf_training.assert_loads(folder, weights)
