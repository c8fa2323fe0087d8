"""Runs the benchmarks, prints Markdown tables and keeps every sample as JSON and as a chart."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import torch

from bench import (
    auto,
    differential,
    follow,
    growth,
    history,
    memory,
    nodes,
    policy,
    ranks,
    restarts,
    scale,
    sharded,
    slowdown,
    small,
    speed,
    trainer,
)
from bench.harness import Bench
from bench.report import Report

PARTS = {
    "speed": speed.run,
    "slowdown": slowdown.run,
    "scale": scale.run,
    "memory": memory.run,
    "trainer": trainer.run,
    "sharded": sharded.run,
    "follow": follow.run,
    "small": small.run,
    "history": history.run,
    "growth": growth.run,
    "differential": differential.run,
    "auto": auto.run,
    "capped": auto.run_capped,
    "policy": policy.run,
    "ranks": ranks.run,
    "nodes": nodes.run,
    "restarts": restarts.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--dir",
        type=Path,
        default=Path(__file__).parent.parent / "build" / "bench",
        help="a directory on the disk to measure, for scratch files, trained states and results",
    )
    arguments = parser.parse_args()
    names = arguments.names or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
    if {"speed", "scale"} & set(names) and not shutil.which("fio"):
        parser.error("speed and scale compare with fio, which is not on the PATH; install the package fio")

    directory = arguments.dir.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    machine = f"{len(os.sched_getaffinity(0))} cores, Linux {os.uname().release}, torch {torch.__version__}"
    for name in names:
        report = Report(name, machine)
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=directory) as scratch:
            PARTS[name](Bench(Path(scratch), directory / "trained", report))
        report.finish(directory / f"{name}.json")


if __name__ == "__main__":
    main()
