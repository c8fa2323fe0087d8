"""A tiny GPT-2 under Hugging Face's Trainer, stock or ours. Its functions run in `forks.Forks`."""

import abc
import contextlib
import gc
import hashlib
import json
import os
import resource
import runpy
import signal
import sys
import time
import warnings
from pathlib import Path

import ckptd
import peft
import pytest
import safetensors.torch
import torch
import torch._dynamo  # an optimizer would import it in each child
import torch.distributed as dist
import transformers
from ckptd.integrations import transformers as ours
from programs import ROOT
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

# Transformers loads its own checkpoints only with PyTorch 2.6 or later, for fear of others' files.
transformers.trainer.check_torch_load_is_safe = lambda: None
gc.freeze()

UNDONE_AT_EXIT = contextlib.ExitStack()
VOCABULARY = 32
STEADY = {"interval": "off", "health": False}


def make_model(adapters=None, width=16):
    transformers.set_seed(0)
    sizes = {"n_positions": 8, "n_embd": width, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes))
    if adapters == "prefix":
        config = peft.PrefixTuningConfig(num_virtual_tokens=2, prefix_projection=True, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)
    if adapters:
        targets = ["c_attn", "lm_head"] if adapters == "lora with embeddings" else ["c_attn"]
        config = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=0.1, modules_to_save=["ln_f"])
        return peft.get_peft_model(model, config)
    return model


def rows(count, seed):
    tokens = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def digest(tensors):
    parts = (name.encode() + tensors[name].detach().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def die():
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


class Fate(TrainerCallback):
    """Ends the job in the step after `step`."""

    def __init__(self, step, how):
        self.step, self.how, self.began_at = step, how, None

    def on_train_begin(self, args, state, control, **kwargs):
        self.began_at = state.global_step

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step != self.step:
            return
        if self.how == "interrupt":
            raise KeyboardInterrupt
        if self.how == "kill":
            die()
        elif self.how == "preempt":
            signal.getsignal(
                signal.SIGTERM
            ).__self__.is_checkpoint_requested = True  # without its 3 s of grace
        elif self.how == "ruin":
            kwargs["model"].lm_head.weight.grad.fill_(torch.nan)
        else:  # the daemon's process id
            wait_for_ring()
            resource.prlimit(self.how, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))


def wait_for_ring():
    """Before limiting the daemon's file size, which would also keep it from making slots."""
    while ckptd._exchange.commands._ckpt("status", [], [])["runs"][0]["slots"] < 3:
        time.sleep(0.01)


class Counter(TrainerCallback, ExportableState):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.steps += 1

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}


class Annealing(transformers.Trainer):
    """A subclass that keeps a file of its own in each checkpoint, as TRL's GRPOTrainer does."""

    weight = 1.0

    def compute_loss(self, *args, **kwargs):
        self.weight *= 0.9
        return self.weight * super().compute_loss(*args, **kwargs)

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "weight").write_text(
            repr(self.weight)
        )

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.weight = float(Path(checkpoint, "weight").read_text()) if checkpoint else self.weight


def make_trainer(
    output_dir, stock=False, kind=None, adapters=None, scores=None, scaler=False, policy=None, **arguments
):
    """Five steps make an epoch, and the last of them has one batch where the others have two."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    arguments = {
        "max_steps": 12,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "save_steps": 4,
        "logging_steps": 4,
        "restore_callback_states_from_checkpoint": True,
        "use_cpu": True,
        "disable_tqdm": True,
        **({"ddp_backend": "gloo"} if size > 1 else {}),
        **arguments,
    }
    parts = {"train_dataset": rows(18 * size, 1), "eval_dataset": rows(2, 2), "callbacks": [Counter()]}
    base, make_arguments = Annealing if kind == "annealing" else transformers.Trainer, TrainingArguments
    if kind == "sft":
        base, make_arguments, parts = supervised_fine_tuning(parts)
        arguments["bf16"] = False
    if scores:
        arguments.update(metric_for_best_model="score", load_best_model_at_end=True)
        parts["compute_metrics"] = lambda _: {"score": float(scores.get(str(trainer.state.global_step), 0))}
    width = arguments.pop("width", 16)
    cls = base if stock else type("Mixed", (ours.TrainerMixin, base), {}) if kind else ours.Trainer
    trainer = cls(
        model=make_model(adapters, width), args=make_arguments(str(output_dir), **arguments), **parts
    )
    trainer.ckptd_options = {"config": {"policy": policy or STEADY}}
    if stock:  # so that its own resumes are exact in older releases too
        UNDONE_AT_EXIT.enter_context(ours._compat.skipping_within_epoch())
    if scaler:  # the Trainer makes one only for a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_interval=4)
    return trainer


def supervised_fine_tuning(parts):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(word): word for word in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0"
    )
    tokens = datasets.Dataset.from_list(
        [{"input_ids": row["input_ids"].tolist()} for row in parts["train_dataset"]]
    )
    own = {"train_dataset": tokens, "eval_dataset": None, "processing_class": tokenizer}
    return trl.SFTTrainer, trl.SFTConfig, {**parts, **own}


def snapshot_every_step(wait):
    """The policy goes by the clock. With `wait`, a slot is always free too."""
    ask = ckptd.Checkpointer.should_checkpoint

    def always(self, *args):
        if wait:
            self.flush()
        ask(self, *args)
        return True

    ckptd.Checkpointer.should_checkpoint = always


def train(
    output_dir,
    report,
    resume="last",
    end_after=None,
    how="kill",
    twice=False,
    remote=None,
    config=None,
    **options,
):
    rank = int(os.environ.get("RANK", 0))
    if "RANK" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method=f"file://{report}.store", rank=rank, world_size=size)
    output_dir = os.environ.get("OUTPUT_DIR", output_dir)
    os.makedirs(output_dir, exist_ok=True)
    trainer, fate, sources = make_trainer(output_dir, **options), Fate(end_after, how), []
    trainer.add_callback(fate)
    if remote:
        trainer.ckptd_options = {"run_id": "job", "config": {"policy": STEADY, "remote": {"url": remote}}}
    trainer.ckptd_options["config"].update(config or {})
    restore = ckptd.Checkpointer.restore

    def watched_restore(*args, **kwargs):
        if restored := restore(*args, **kwargs):
            sources.append(restored.source)
        return restored

    ckptd.Checkpointer.restore = watched_restore
    if "policy" not in options:
        snapshot_every_step(wait=how in ("kill", "interrupt") and end_after is not None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output = trainer.train(get_last_checkpoint(output_dir) if resume == "last" else resume)
        if twice:
            trainer.train()
    trainer.save_model(f"{output_dir}/final")
    timeless = [
        {name: value for name, value in entry.items() if "runtime" not in name and "second" not in name}
        for entry in trainer.state.log_history
        if "train_loss" not in entry
    ]
    (counter,) = [each for each in trainer.callback_handler.callbacks if isinstance(each, Counter)]
    moments = trainer.optimizer.state_dict()["state"]
    best = trainer.state.best_model_checkpoint
    outcome = {
        "weights": digest(trainer.model.state_dict()),
        "moments": digest({f"{i}{name}": value for i in moments for name, value in moments[i].items()}),
        "log": timeless,
        "flos": trainer.state.total_flos,
        "counted": counter.steps,
        "scaler": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
        "best": best and Path(best).name,
    }
    about = {"began_at": fate.began_at, "sources": sources, "loss": output.training_loss}
    about["warnings"] = "\n".join(str(warning.message) for warning in caught)
    Path(f"{report}.{rank}").write_text(json.dumps({"outcome": outcome, **about}))
    if dist.is_initialized():
        dist.barrier()


def assert_loads(folder, weights):
    assert digest(GPT2LMHeadModel.from_pretrained(folder).state_dict()) == weights


def assert_holds_what_stock_saved(run, stock_folder, step, adapters):
    saved = safetensors.torch.load_file(f"{stock_folder}/adapter_model.safetensors")
    captured = ckptd.load(run, step=step, keys=["model"]).state["model"]

    def contents(tensors):
        return sorted(tensor.numpy().tobytes() for tensor in tensors.values())

    assert contents(captured) == contents(saved)
    model = make_model(adapters)
    ckptd.load(run, {"model": model}, step=step, keys=["model"], strict=False)
    assert digest(peft.get_peft_model_state_dict(model)) == digest(saved)


def assert_same_adapter(folder, stock_folder):
    def saved(place):
        return digest(safetensors.torch.load_file(f"{place}/adapter_model.safetensors"))

    def logits(place):
        return peft.PeftModel.from_pretrained(make_model(), place)(torch.arange(6)[None]).logits

    assert saved(folder) == saved(stock_folder)
    assert torch.equal(logits(folder), logits(stock_folder))


def run_example(output_dir, stock=False, end_after=None):
    if stock:
        ours.Trainer = transformers.Trainer
    transformers.trainer.DEFAULT_CALLBACKS.append(Fate(end_after, "kill"))
    example = ROOT / "examples" / "transformers" / "train.py"
    sys.argv = [str(example), output_dir, "8"]
    runpy.run_path(str(example), run_name="__main__")


def assert_uploads_get_weights(output_dir):
    """With fakes in place of the trackers and the Hub."""
    found = []

    class Tracker(TrainerCallback):
        def __init__(self):
            self._log_model = transformers.integrations.integration_utils.WandbLogModel("checkpoint")

        def on_save(self, args, state, control, **kwargs):
            found.append(os.listdir(f"{args.output_dir}/checkpoint-{state.global_step}"))

    tracked = make_trainer(f"{output_dir}/tracked", max_steps=1)
    tracked.add_callback(Tracker())
    tracked.train()
    pushing = make_trainer(f"{output_dir}/pushing", max_steps=1)
    pushing.args.push_to_hub, pushing.push_in_progress = True, None
    pushing._push_from_checkpoint = lambda folder: found.append(os.listdir(folder))
    pushing.train()
    assert ["model.safetensors" in names and "optimizer.pt" not in names for names in found] == [True, True]
    assert json.loads(Path(output_dir, "pushing/checkpoint-1/ckptd.json").read_text())["extras"] == []


def assert_saves_stay_where_training_began(output_dir):
    class Wanderer(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            os.chdir(elsewhere)

    elsewhere = output_dir + "-elsewhere"
    os.mkdir(elsewhere)
    os.chdir(Path(output_dir).parent)
    trainer = make_trainer(Path(output_dir).name, scores={"4": 1}, eval_strategy="steps")
    trainer.add_callback(Wanderer())
    trainer.train()
    assert trainer.state.best_model_checkpoint == f"{output_dir}/checkpoint-4"
    assert_loads(trainer.state.best_model_checkpoint, digest(trainer.model.state_dict()))
    assert not list(Path(elsewhere).rglob("checkpoint-*"))


def assert_refusals(output_dir):
    def refused(message, resume=None, error=ckptd.Error, arguments=None, **attributes):
        trainer = make_trainer(output_dir)
        vars(trainer).update(attributes)
        vars(trainer.args).update(arguments or {})
        with pytest.raises(error, match=message):
            trainer.train(resume)

    refused("does not cover FSDP on XLA", is_fsdp_xla_enabled=True)
    refused("does not cover tensor parallelism", is_distributed_loading_by_transformers=True)
    refused("does not cover hyperparameter_search", hp_search_backend="optuna")
    refused("does not cover a hub_strategy", arguments={"push_to_hub": True, "hub_strategy": "checkpoint"})
    refused("some of config, run_id", ckptd_options={"fresh": True})
    refused("a dict of tables", ckptd_options={"config": "ckptd.toml"})
    refused("cannot set retention.keep_last", ckptd_options={"config": {"retention": {"keep_last": 3}}})
    refused("No valid checkpoint found", resume=True, error=ValueError)
    assert os.listdir(output_dir) == []
    refused("ring.slot", ckptd_options={"config": {"ring": {"slot": 3}}})
    refused("Can't find a valid checkpoint", resume=f"{output_dir}/checkpoint-3", error=ValueError)
    os.mkdir(f"{output_dir}/checkpoint-3")
    refused("checkpoint-3 is not whole, and there is no checkpoint before it", resume=True)
    with pytest.raises(TypeError, match="must derive from a transformers.Trainer"):
        type("Alone", (ours.TrainerMixin,), {})


def assert_mixin_fits_any_order():
    for base in (transformers.Trainer, transformers.Seq2SeqTrainer, ours.Trainer):
        for bases in ((ours.TrainerMixin, base), (base, ours.TrainerMixin)):
            trainers = [
                cls for cls in type("Mixed", bases, {}).__mro__ if issubclass(cls, transformers.Trainer)
            ]
            assert trainers[-2:] == [ours.Trainer, transformers.Trainer] and base in trainers

    class Abstract(transformers.Trainer, abc.ABC):
        pass

    class Mixed(ours.TrainerMixin, Abstract):
        pass

    class Derived(Mixed):
        pass

    assert Mixed.__bases__ == (ours.TrainerMixin, Abstract)
    assert issubclass(Derived, ours.Trainer) and Derived._save_checkpoint is ours.Trainer._save_checkpoint
