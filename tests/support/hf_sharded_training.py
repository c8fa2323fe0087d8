"""The job of hf_training.py under FSDP and DeepSpeed. Its functions run in `adapter_jobs.Jobs`."""

import gc
import os
import sys

import hf_training
import on_cpu
import torch.distributed.checkpoint.state_dict as states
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


@on_rank
def assert_loads(folder, weights):
    hf_training.assert_loads(folder, weights)
