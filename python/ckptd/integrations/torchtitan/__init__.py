"""torchtitan: a checkpoint manager for the job's config, `checkpointer=CheckpointManager.Config(...)`."""

from ckptd.integrations._kit import versions

versions.require(__name__, torchtitan="0.4")

from ckptd.integrations.torchtitan._manager import CheckpointManager

__all__ = ["CheckpointManager"]
