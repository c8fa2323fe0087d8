"""What ckptd adds to the restart of an elastic job on two nodes. It needs root."""

import os
import statistics
import sys
from pathlib import Path

from bench.harness import ROOT, Bench

sys.path.append(str(ROOT / "tests/support"))
ROUNDS = int(os.environ.get("CKPTD_BENCH_ROUNDS", 3))
JOB_TIMEOUT_S = 10


def restart_seconds(folder: Path, fault: str, with_ckptd: bool) -> float:
    """From the fault to the next step."""
    import elastic
    import file_systems
    import nodes

    cluster = nodes.Cluster(folder)
    try:
        file_systems.serve(cluster, "moosefs")
        job = elastic.train_through(cluster, fault, timeout_s=JOB_TIMEOUT_S, with_ckptd=with_ckptd)
    finally:
        cluster.close()
    resumed = max((event["time"] for event in job.events("resumed", job.fault_time)), default=0)
    return job.events("step", resumed)[0]["time"] - job.fault_time


def run(bench: Bench) -> None:
    import elastic
    import file_systems
    import nodes

    if why := nodes.why_impossible(*file_systems.KINDS["moosefs"][0]):
        bench.report.note(f"Not run: {why}.")
        return
    bench.report.note(
        f"FSDP2 on MooseFS, with a job timeout of {JOB_TIMEOUT_S} s. Medians of {ROUNDS}. "
        "A late replacement comes 10 s after the survivor has failed."
    )
    rows = {}
    for number, fault in enumerate(elastic.FAULTS):
        samples = [
            [
                restart_seconds(bench.scratch / f"{number}-{turn}-{used}", fault, used)
                for used in (False, True)
            ]
            for turn in range(ROUNDS)
        ]
        rows[fault] = {
            "without ckptd": statistics.median(plain for plain, _ in samples),
            "with ckptd": statistics.median(ours for _, ours in samples),
        }
    bench.report.figures("From the fault to the next step, s", rows)
    for fault, row in rows.items():
        bench.report.at_most(f"{fault}: seconds added", row["with ckptd"] - row["without ckptd"], 10)
