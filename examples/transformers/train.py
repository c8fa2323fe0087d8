"""Trains a small GPT-2 with the Trainer. Kill it at any time, and start it again.

usage: train.py OUTPUT_DIR [STEPS]
needs: pip install transformers accelerate
"""

import os
import sys
from pydoc_data.topics import topics

import torch
from ckptd.integrations.transformers import Trainer  # was: from transformers import Trainer
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

CONTEXT = 32


def train(output_dir: str, steps: int) -> None:
    set_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    rows = text[: len(text) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    sizes = {"n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes))
    arguments = TrainingArguments(
        output_dir,
        max_steps=steps,
        learning_rate=1e-3,
        save_steps=max(steps // 4, 1),
        save_total_limit=2,
        logging_steps=50,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output_dir))
    trainer.save_model(os.path.join(output_dir, "model"))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    train(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1000)
