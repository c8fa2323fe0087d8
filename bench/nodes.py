"""What copies on other nodes cost. Two ranks have a daemon each, and the link between them is loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

import ckptd
import torch
from torch import distributed

from bench.daemon import Run, ckpt, private_daemon
from bench.harness import (
    Bench,
    interleave,
    new_processes,
    noise_state,
    require_same_bits,
    size_bytes,
    stir,
    timed,
)
from bench.training import State

STATE_BYTES = 400e6
STEP_S = 0.5  # for which the processor is idle, as beside a GPU
LORA_RANK, LORA_WIDTH, LORA_LAYERS = 16, 2048, 16
ONE_COPY = {"copies": 1}

_T = TypeVar("_T")
Samples = dict[str, list[float]]


def run(bench: Bench) -> None:
    report = bench.report
    stall = report.times(
        f"Stall for 400 MB on each node, every {STEP_S} s",
        _on_two_nodes(_stalls, bench.scratch),
        int(STATE_BYTES),
    )
    report.at_most("stall with one copy over that without", stall["one copy"] / stall["no copy"], 1.1)
    links = {
        "loopback": _on_two_nodes(_rates, bench.scratch),
        "10 Gbit/s": _rates_on_slower_link(bench.scratch / "slower"),
    }
    for link, samples in links.items():
        seconds = report.times(f"400 MB from one node to the other, {link}", samples, int(STATE_BYTES))
        for name in ("copy", "restore"):
            report.at_least(
                f"{name}, {link}: rate over plain TCP's", seconds["plain TCP"] / seconds[name], 0.7
            )
    lora = _on_two_nodes(_lora, bench.scratch)
    report.figures("A LoRA step, over the state's size", {"": lora})
    report.at_most("a LoRA step sends beyond its trainable share", lora["sent"] - lora["trainable"], 0.01)


def _rates_on_slower_link(scratch: Path) -> Samples:
    """In a network namespace of its own, whose loopback the kernel slows down."""
    scratch.mkdir()
    shape = "ip link set lo up && tc qdisc add dev lo root tbf rate 10gbit burst 2mb latency 50ms"
    command = ["unshare", "--net", "--map-root-user", "sh", "-c", f'{shape} && exec "$@"', "sh"]
    samples: Samples = json.loads(
        subprocess.check_output([*command, sys.executable, "-m", "bench.nodes", scratch])
    )
    return samples


def _on_two_nodes(measure: Callable[[Path, list[str]], _T], scratch: Path) -> _T:
    """Returns rank 0's result."""
    with ExitStack() as stack:
        sockets = []
        for _ in range(2):
            stack.enter_context(private_daemon())
            sockets.append(os.environ["CKPTD_SOCKET"])
        with new_processes(2) as processes:
            results = list(processes.map(partial(_rank, measure, scratch, sockets), range(2)))
    return results[0]


def _rank(measure: Callable[[Path, list[str]], _T], scratch: Path, sockets: list[str], rank: int) -> _T:
    os.environ.update(CKPTD_SOCKET=sockets[rank], GLOO_SOCKET_IFNAME="lo")
    distributed.init_process_group("gloo", f"file://{scratch}/{measure.__name__}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    result = measure(scratch, sockets)
    distributed.barrier()
    return result


def _stalls(scratch: Path, _sockets: list[str]) -> Samples:
    state = noise_state(STATE_BYTES)

    def step(ours: Run) -> float:
        stir(state)
        distributed.barrier()
        seconds = ours.capture(ckptd.PerRank(state))
        time.sleep(STEP_S)
        return seconds

    with Run(scratch / "alone") as alone, Run(scratch / "copied", peers=ONE_COPY) as copied:
        return interleave(
            {"no copy": partial(step, alone), "one copy": partial(step, copied)}, rounds=31, warm_up=5
        )


def _connect(rank: int) -> socket.socket:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = [server.getsockname()]
        distributed.broadcast_object_list(address)
        return socket.create_connection(address[0]) if rank else server.accept()[0]


def _rates(scratch: Path, sockets: list[str]) -> Samples:
    """Only rank 0 has a large state, so that all bytes go one way."""
    rank = distributed.get_rank()
    state = noise_state(STATE_BYTES) if rank == 0 else {"small": torch.randn(9)}
    into = {name: tensor.clone() for name, tensor in state.items()}
    with Run(scratch / "moved") as before:
        before.save(ckptd.PerRank(into))
    saved = {name: tensor.clone() for name, tensor in into.items()}
    buffer = memoryview(torch.ones(int(STATE_BYTES), dtype=torch.uint8).numpy())

    def on_both(action: Callable[[], object]) -> float:
        distributed.barrier()
        return timed(lambda: (action(), distributed.barrier()))

    def send_plainly() -> object:
        return link.recv_into(buffer, 0, socket.MSG_WAITALL) if rank else link.sendall(buffer)

    def copy() -> float:
        """From the end of the capture until all ranks know that the copy has arrived."""
        stir(state)
        copied.capture(ckptd.PerRank(state))
        return timed(copied.checkpointer.flush)

    def restore() -> float:
        stir(into)
        distributed.barrier()
        start = time.perf_counter()
        restored = moved.checkpointer.restore(ckptd.PerRank(into))
        if restored is None or restored.source != "peer":
            raise RuntimeError("the restore did not come from the other node")
        return time.perf_counter() - start

    os.environ["CKPTD_SOCKET"] = sockets[1 - rank]
    with (
        _connect(rank) as link,
        Run(scratch / "moved") as moved,
        Run(scratch / "sent", peers=ONE_COPY) as copied,
    ):
        trials = {"plain TCP": partial(on_both, send_plainly), "copy": copy, "restore": restore}
        seconds = interleave(trials, rounds=15, warm_up=5)
    require_same_bits(into, saved)
    return seconds


def _lora(scratch: Path, _sockets: list[str]) -> dict[str, float]:
    frozen = {f"{i}.weight": torch.randn(LORA_WIDTH, LORA_WIDTH) for i in range(LORA_LAYERS)}
    trainable: State = {
        f"{i}.{side}.{kind}": torch.randn(LORA_RANK, LORA_WIDTH)
        for i in range(LORA_LAYERS)
        for side in "AB"
        for kind in ("weight", "exp_avg", "exp_avg_sq")
    }
    sent = []
    with Run(scratch / "lora", peers=ONE_COPY) as ours:
        for _ in range(8):
            for tensor in trainable.values():
                tensor.add_(torch.randn_like(tensor))
            ours.capture(ckptd.PerRank(frozen | trainable))
            ours.checkpointer.flush()
            runs = json.loads(ckpt("status", "--json"))["runs"]
            sent += [each["peer_sent_bytes"] for each in runs if each["path"] == str(ours.directory)]
    whole = size_bytes(frozen | trainable)
    return {
        "trainable": size_bytes(trainable) / whole,
        "sent": (sent[-1] - sent[2]) / (len(sent) - 3) / whole,
    }


if __name__ == "__main__":
    print(json.dumps(_on_two_nodes(_rates, Path(sys.argv[1]))))
