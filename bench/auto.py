"""What compression = "auto" costs in time beside "off", on trained states and on incompressible bytes."""

import math
import shutil
from collections import defaultdict

import torch

from bench import trained
from bench.daemon import Run, Table, ckpt, private_daemon
from bench.harness import Bench, copy_state, require_same_bits, size_bytes
from bench.training import State

TIMED_BYTES = 500_000_000
PASSES = 6
SLOW_DISK = "200MB/s"


def run(bench: Bench) -> None:
    for name, states in _series(bench).items():
        _times(bench, name, states, storage={}, passes=PASSES)


def run_capped(bench: Bench) -> None:
    for name, states in _series(bench).items():
        _times(bench, f"{name}, {SLOW_DISK}", states[:2], storage={"max_write_rate": SLOW_DISK}, passes=2)


def _series(bench: Bench) -> dict[str, list[State]]:
    bench.report.note(
        f"For timing, a state under {TIMED_BYTES / 1e6:.0f} MB is repeated under several keys, as separate "
        "clones. ckptd shares chunks only with the previous checkpoint, never within one, so this spares it "
        "no work. A run's first checkpoint has nothing to refer to, so it is shown apart from the later ones."
    )
    noise = [{"noise": _random_bytes(TIMED_BYTES)} for _ in range(3)]
    return {name: states[:3] for name, states in trained.series(bench.cache).items()} | {
        "incompressible": noise
    }


def _times(bench: Bench, name: str, states: list[State], *, storage: Table, passes: int) -> None:
    """The modes take turns in one run.

    With a run each, the first one opened was slower by a third or more, even when both wrote the same bytes.
    """
    copies = math.ceil(TIMED_BYTES / size_bytes(states[0]))
    repeated = [{f"{i}.{key}": t for i in range(copies) for key, t in state.items()} for state in states]
    live = {key: tensor.clone() for key, tensor in repeated[0].items()}
    seconds: dict[str, list[float]] = defaultdict(list)
    shares = {}
    directory = bench.scratch / "timed"
    with private_daemon():
        for mode in ("off", "auto", "auto", "off") * (passes // 2):
            with Run(directory, storage=storage | {"compression": mode}, ring={"slots": 2}) as saver:
                saver.warm_up(live)
                for position, state in enumerate(repeated):
                    copy_state(state, live)
                    seconds[f"{'later' if position else 'first'} durable, {mode}"].append(saver.persist(live))
                seconds[f"cold restore, {mode}"] += [saver.load_cold(live) for _ in range(2)]
            require_same_bits(live, repeated[-1])
            shares[mode] = ", ".join(f"{share:.3f}" for share in saver.written_shares)
            # The next turn must have nothing to refer to.
            ckpt("rm", directory, *(info.path.name for info in saver.checkpointer.history()))
    shutil.rmtree(directory)

    title = f"{name}: {copies} x {size_bytes(states[0]) / 1e6:.0f} MB"
    medians = bench.report.times(title, seconds, size_bytes(live))
    bench.report.note(f'In the last pass "auto" wrote {shares["auto"]} of the raw bytes.')
    for what, limit in (("first durable", 1.05), ("later durable", 1.05), ("cold restore", 1.25)):
        ratio = medians[f"{what}, auto"] / medians[f"{what}, off"]
        bench.report.at_most(f"{what}, auto over off: {name}", ratio, limit)


def _random_bytes(count: int) -> torch.Tensor:
    # Typed as floats, so that they tempt the coder as much as weights do.
    return torch.empty(count // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.float32)
