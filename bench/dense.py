"""A state that changes wholly, beside the first release and DLRover: time, and the memory that it costs."""

import json
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench import dlrover_peer, release
from bench.contender import Trials, elsewhere
from bench.daemon import Run, ckpt, private_daemon
from bench.harness import Bench, gpt2_with_moments, interleave, refill, shared_bytes, size_bytes

FIRST_RELEASE = "0e7e4b1"
SLOTS = 3
ROUNDS = {"stall": 31, "restore": 31, "durable": 5}


def compare(bench: Bench) -> None:
    earlier = release.python_with(FIRST_RELEASE, bench.cache)
    with ExitStack() as stack:
        contenders = {
            "ckptd": stack.enter_context(elsewhere(partial(trials, bench.scratch / "now"))),
            FIRST_RELEASE: stack.enter_context(elsewhere(partial(trials, bench.scratch / "then"), earlier)),
            "DLRover": stack.enter_context(elsewhere(partial(dlrover_peer.trials, bench.scratch / "flash"))),
        }
        rows = {name: {"memory over state": verbs["memory"]()} for name, verbs in contenders.items()}
        for verb, rounds in ROUNDS.items():
            seconds = interleave({name: verbs[verb] for name, verbs in contenders.items()}, rounds=rounds)
            bench.report.times(f"A dense state of 1.49 GB: {verb}", seconds)
            for name, samples in seconds.items():
                rows[name][f"{verb} ms"] = 1e3 * statistics.median(samples)
    bench.report.figures("A dense state of 1.49 GB", rows)
    for verb in ("stall", "restore"):
        ratio = rows["ckptd"][f"{verb} ms"] / rows[FIRST_RELEASE][f"{verb} ms"]
        bench.report.at_most(f"{verb} of a dense state, over {FIRST_RELEASE}'s", ratio, 1.05)


@contextmanager
def trials(directory: Path) -> Iterator[Trials]:
    state = gpt2_with_moments("cpu")
    before = shared_bytes()
    with private_daemon(), Run(directory, retention={"keep_last": 1}) as ours:

        def durable() -> float:
            refill(state)
            return ours.persist(state)

        ours.warm_up(state)
        while json.loads(ckpt("status", "--json"))["runs"][0]["slots"] < SLOTS:
            time.sleep(0.1)
        memory = (shared_bytes() - before) / size_bytes(state)
        yield {
            "stall": partial(ours.capture_changed, state),
            "restore": partial(ours.restore_from_ring, state),
            "durable": durable,
            "memory": lambda: memory,
        }
