"""Ray Train: a `Checkpointer` whose saves are Ray's checkpoints, with nothing for Ray to upload."""

from ckptd.integrations._kit import versions

versions.require(__name__, torch="2.4", ray="2.51")

from ckptd.integrations.ray._checkpointer import Checkpointer

__all__ = ["Checkpointer"]
