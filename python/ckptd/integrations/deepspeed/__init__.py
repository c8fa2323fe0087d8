"""DeepSpeed: `attach(engine)` has its `save_checkpoint` and `load_checkpoint` go through ckptd."""

from ckptd.integrations._kit import versions

versions.require(__name__, torch="2.4", deepspeed="0.16")

from ckptd.integrations.deepspeed._engine import attach

__all__ = ["attach"]
