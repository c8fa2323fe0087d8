"""Hugging Face's Accelerate: an `Accelerator` whose `save_state` and `load_state` go through ckptd."""

from ckptd.integrations._kit import versions

versions.require(__name__, torch="2.4", accelerate="1.10")

from ckptd.integrations.accelerate._accelerator import Accelerator

__all__ = ["Accelerator"]
