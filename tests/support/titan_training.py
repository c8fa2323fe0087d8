"""A tiny Llama under torchtitan, stock or with our manager. Its functions run in `adapter_jobs.Jobs`."""

# ruff: noqa: E402
import dataclasses
import gc
import runpy
import types

import ckptd
import on_cpu
import pytest
import torch
from adapter_jobs import die, digest, on_rank, tell
from programs import ROOT

on_cpu.torchtitan()

import torchtitan.trainer
from ckptd.integrations.torchtitan import CheckpointManager
from torchtitan.components import checkpointer, optim
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import Function, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config

torchtitan.trainer.time = types.SimpleNamespace(**{**vars(torchtitan.trainer.time), "sleep": lambda _: None})
gc.freeze()

LENGTH, VOCABULARY = 8, 2048


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None


class Loader(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        end_after: int | None = None

    def __init__(self, config, dp_rank, **_):
        self._rank, self._count, self._end_after = dp_rank, 0, config.end_after

    def __iter__(self):
        tell(began_at=self._count)
        while self._count != self._end_after:
            self._count += 1
            seed = torch.Generator().manual_seed(10 * self._count + self._rank)
            tokens, count = torch.randint(VOCABULARY, (LENGTH + 1,), generator=seed), torch.tensor(LENGTH)
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:],
                positions=torch.arange(LENGTH),
                padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
                loss_token_counts=count,
                routing_token_counts=count[None],
            )
        die()

    def state_dict(self):
        return {"count": self._count}

    def load_state_dict(self, state):
        self._count = state["count"]


def config_for(folder, manager, end_after=None):
    parallelism = ParallelismConfig()
    model = build_model_config("debugmodel", seq_len=LENGTH, parallelism=parallelism)
    model.layers, model.local_compile_regions = model.layers[:1], []
    config = torchtitan.trainer.Trainer.Config(
        dump_folder=folder,
        model=model,
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(
                optimizers=[optim.AdamW.Config(pattern=".*", lr=1e-3)]
            ),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=6),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH, max_context_length=LENGTH, steps=8
        ),
        dataloader=Loader.Config(end_after=end_after),
        tokenizer=NoTokenizer.Config(),
        parallelism=parallelism,
        checkpointer=manager,
        activation_remat=None,
    )
    config.debug.seed = 0
    return config


@on_rank
def train(folder, stock=False, end_after=None, **options):
    ask = ckptd.Checkpointer.should_checkpoint
    ckptd.Checkpointer.should_checkpoint = lambda self, step: self.flush() or ask(self, step) or True
    manager = (checkpointer.CheckpointManager if stock else CheckpointManager).Config(interval=2, **options)
    trainer = config_for(folder, manager, end_after).build()
    trainer.train()
    tell(step=trainer.engine.num_completed_steps, weights=digest(trainer.engine.model_parts[0].state_dict()))
    trainer.close()


@on_rank
def assert_refusals_and_example(folder):
    with pytest.raises(ckptd.Error, match="retention.keep_every"):
        config_for(folder, CheckpointManager.Config(purge_exempt=Function.Config(fn=bool))).build()
    recipe = runpy.run_path(str(ROOT / "examples/torchtitan/recipe.py"))["llama3_8b_with_ckptd"]()
    assert isinstance(config_for(folder, recipe.checkpointer).build().engine.checkpointer, CheckpointManager)
