"""Hugging Face's Trainer, checkpointing through ckptd. docs/integrations.md says what changes."""

from ckptd.integrations.transformers._mixin import TrainerMixin
from ckptd.integrations.transformers._trainer import Trainer

__all__ = ["Trainer", "TrainerMixin"]
