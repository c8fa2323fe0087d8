"""Fine-tunes a pretrained language model. When a bad batch makes the loss spike, it rolls back and skips it.

    python train.py runs/tuned --poison 20 21
    torchrun --nproc-per-node 2 train.py runs/tuned --poison 20 21

With `--skip 20 21` in place of `--poison`, it ends with the same weights.
"""

import argparse
import os
from pydoc_data.topics import topics

import ckptd
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 32


def train(options: argparse.Namespace, rank: int, ranks: int) -> None:
    torch.manual_seed(rank)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = torch.tensor(tokenizer(" ".join(topics["execmodel"].split()), verbose=False)["input_ids"])
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    model.get_input_embeddings().requires_grad_(False)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)

    def batch_at(step: int) -> torch.Tensor:
        """It follows from the step alone, so going back or skipping needs no more than a step's number."""
        generator = torch.Generator().manual_seed(step * ranks + rank)
        if step in options.poison and rank == ranks - 1:
            return torch.randint(len(tokenizer), (2, CONTEXT), generator=generator)
        return text[torch.randint(len(text) - CONTEXT, (2, 1), generator=generator) + torch.arange(CONTEXT)]

    with ckptd.Checkpointer(options.directory) as ckpt:
        state = {"model": model, "optimizer": optimizer, "rng": ckptd.Rng(), "skipped": options.skip}
        resumed = ckpt.restore(state)
        step = previous = resumed.step if resumed else 0
        while (step := step + 1) <= options.steps:
            if step in state["skipped"]:
                continue
            batch = batch_at(step)
            loss = wrapped(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if ckpt.save(step, state, metrics={"loss": loss}).alarms:
                # Several ranks hear of an alarm one save late.
                skipped = [*state["skipped"], previous if ranks > 1 else step]
                step = ckpt.rollback(state).step
                state["skipped"] = skipped
            previous = step
        ckpt.finish(options.steps, state)
    if rank == 0:
        print("skipped the batches", state["skipped"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--poison", type=int, nargs="+", default=[], help="steps that get random tokens")
    parser.add_argument("--skip", type=int, nargs="+", default=[], help="steps to leave out")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(parser.parse_args(), dist.get_rank(), dist.get_world_size())
        dist.destroy_process_group()
    else:
        train(parser.parse_args(), 0, 1)
