"""Hugging Face's Trainer, checkpointing through ckptd. docs/transformers.md says what changes."""

from ckptd.integrations._kit import versions

versions.require(__name__, torch="2.4", transformers="4.57", accelerate="1.10")

from ckptd.integrations.transformers._mixin import TrainerMixin
from ckptd.integrations.transformers._trainer import Trainer

__all__ = ["Trainer", "TrainerMixin"]
