"""What a whole training loop loses: to a snapshot at every step, and to a checkpoint while it is written."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from bench.daemon import Run, private_daemon
from bench.gpt import gpt2
from bench.harness import Bench, Trial, devices, finish_gpu_work, interleave, size_bytes, timed
from bench.peers import Peer, TunedStager, empty, peers, start_dcp
from bench.training import State, whole_state

ROUNDS = 5
# Starts a checkpoint, and gives a way to ask whether it is durable.
Start = Callable[[], Callable[[], bool]]


class Loop:
    """GPT-2 under AdamW: 124M parameters on 128 tokens, or on a GPU 355M on 8,192."""

    def __init__(self, device: str) -> None:
        self._cuda = device == "cuda"
        self.steps = 30 if self._cuda else 3
        with torch.device(device):
            self.model = gpt2(width=1024, layers=24) if self._cuda else gpt2()
            self._tokens = torch.randint(50257, (8, 1025) if self._cuda else (1, 129))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.step()

    def tensors(self) -> State:
        return whole_state(self.model, self.optimizer)

    def step(self) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=self._cuda):
            logits = self.model(self._tokens[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1), self._tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)

    def step_s(self, before_each: Callable[[], object] = lambda: None) -> float:
        return timed(lambda: [(before_each(), self.step()) for _ in range(self.steps)]) / self.steps

    def lost_s(self, start: Start) -> float:
        """Trains until the checkpoint is durable, beside as many steps without one."""
        os.sync()
        plain_s, steps = self.step_s(), 0

        def train() -> None:
            nonlocal steps
            is_durable = start()
            while steps < 2 or not is_durable():
                self.step()
                finish_gpu_work()
                steps += 1

        return timed(train) - steps * plain_s


def run(bench: Bench) -> None:
    for device in devices():
        loop = Loop(device)
        bench.report.note(f"GPT-2 under AdamW, on {device}: {size_bytes(loop.tensors()) / 1e9:.2f} GB.")
        with private_daemon():
            dcp_s = _checkpoints(bench, loop, device)
        with private_daemon():
            _snapshots(bench, loop, device, dcp_s)


def _checkpoints(bench: Bench, loop: Loop, device: str) -> float:
    def blocking(peer: Peer) -> float:
        empty(peer.directory)
        return loop.lost_s(lambda: (peer.save_and_sync(loop.tensors()), lambda: True)[1])

    def staged(stager: TunedStager | None) -> float:
        empty(bench.scratch / "staged")
        return loop.lost_s(lambda: start_dcp(loop.tensors(), bench.scratch / "staged", stager).done)

    with Run(bench.scratch / device, retention={"keep_last": 1}) as ours:

        def start() -> Callable[[], bool]:
            ours.save(loop.state, persist=True)
            return partial(ours.is_durable, ours.step)

        def persist() -> float:
            seconds = loop.lost_s(start)
            ours.checkpointer.flush()
            return seconds

        ours.warm_up(loop.tensors(), loop.state)
        others = peers(bench.scratch)
        trials: dict[str, Trial] = {
            "ckptd": persist,
            "DCP tuned": partial(staged, TunedStager(cuda=device == "cuda")),
            "DCP": partial(staged, None),
            **{name: partial(blocking, others[name]) for name in ("safetensors", "torch.save")},
        }
        seconds = interleave(trials, rounds=3)
    return bench.report.times(f"Training time lost to one durable checkpoint, {device}", seconds)["DCP tuned"]


def _snapshots(bench: Bench, loop: Loop, device: str, dcp_s: float) -> None:
    modes = ["blocking", "overlap", *(["device"] if device == "cuda" else [])]
    runs = {
        mode: Run(bench.scratch / f"{device}-{mode}", ring={"capture": mode, "slots": 2}) for mode in modes
    }
    trials: dict[str, Trial] = {"no snapshots": loop.step_s}
    trials |= {
        f"ckptd, {mode}": partial(loop.step_s, partial(ours.save, loop.state)) for mode, ours in runs.items()
    }
    seconds = interleave(trials, rounds=ROUNDS)
    for ours in runs.values():
        ours.checkpointer.close()
    medians = bench.report.times(f"One step, with a snapshot at each, {device}", seconds)
    if device == "cuda":
        lost_s = medians["ckptd, overlap"] - medians["no snapshots"]
        share = lost_s / medians["no snapshots"]
        bench.report.at_most("cuda: share of a step lost to an overlapped snapshot", share, 0.06)
        bench.report.at_most("cuda: that loss over tuned DCP's", lost_s / dcp_s, 0.1)
