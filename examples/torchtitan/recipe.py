"""torchtitan with ckptd: a job's config chooses the checkpoint manager.

torchrun --nproc-per-node 8 -m torchtitan.train --module recipe --config llama3_8b_with_ckptd
"""

from ckptd.integrations.torchtitan import CheckpointManager
from torchtitan.trainer import Trainer
from torchtitan_recipes.models.llama3 import llama3_8b


def llama3_8b_with_ckptd() -> Trainer.Config:
    config = llama3_8b()
    config.checkpointer = CheckpointManager.Config(interval=500, keep_latest_k=3)
    return config
