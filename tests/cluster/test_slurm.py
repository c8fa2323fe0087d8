"""However Slurm ends a job, its last step is kept."""

import json
import re
import sys

import pytest
from programs import ROOT, wait_until
from slurm import PROGRAMS, Slurm

EXAMPLE = f"{ROOT}/examples/slurm/job.sbatch {ROOT}/examples/elastic/train.py shared/run 1000000"
# Its last write takes seconds, so a job that is not held open loses it.
LONE_TRAINER = """
import itertools, time, ckptd
from trainers import MIB, SLOW_DISK, state_at
checkpointer = ckptd.Checkpointer("shared/run", config=SLOW_DISK)
for step in itertools.count(1):
    checkpointer.save(step, state_at(step, 6 * MIB))
    print(f"rank 0: step {step}: loss 0", flush=True)
    time.sleep(0.1)
"""


@pytest.fixture
def slurm(make_cluster):
    return Slurm(make_cluster(programs=PROGRAMS))


def captured_by_all(slurm):
    """The last step that every rank has captured and printed."""
    steps = {}
    for rank, step in re.findall(
        r"^rank (\d): step (\d+): loss [\d.]+$", slurm.head.read("job.log"), re.MULTILINE
    ):
        steps.setdefault(rank, set()).add(int(step))
    return max(set.intersection(*steps.values()), default=0) if steps else 0


def start_training(slurm, arguments):
    job = slurm.submit(arguments)
    wait_until(lambda: slurm.state(job) and captured_by_all(slurm) >= 10, 240)
    return job


def durable_step(slurm):
    slurm.head.run("ckpt verify shared/run")
    return max((row["step"] for row in json.loads(slurm.head.run("ckpt ls shared/run --json"))), default=0)


def assert_resumes_where_it_stopped(slurm, job):
    assert slurm.wait_for_end(job, 200) == "PENDING"
    last = durable_step(slurm)
    assert last >= captured_by_all(slurm)
    slurm.head.run(f"scontrol update job={job} StartTime=now")
    wait_until(lambda: slurm.state(job) and captured_by_all(slurm) > last, 240)
    assert slurm.head.read("job.log").count(f"resumed after step {last}, from disk") == 2


def test_the_example_keeps_its_last_step_through_a_requeue_and_a_cancel(slurm):
    job = start_training(slurm, EXAMPLE)
    slurm.head.run(f"scontrol requeue {job}")
    assert_resumes_where_it_stopped(slurm, job)
    slurm.head.run(f"scancel {job}")
    assert slurm.wait_for_end(job) == "CANCELLED"
    assert durable_step(slurm) >= captured_by_all(slurm)


@pytest.mark.soak
def test_the_example_keeps_its_last_step_at_the_time_limit(slurm):
    job = start_training(slurm, f"--time=1 --signal=B:CONT@0 {EXAMPLE}")
    assert slurm.wait_for_end(job, 200) == "TIMEOUT"
    assert durable_step(slurm) >= captured_by_all(slurm)


@pytest.mark.soak
def test_the_example_stops_at_the_advance_signal_and_queues_itself_again(slurm):
    job = start_training(slurm, f"--time=7 {EXAMPLE}")
    assert_resumes_where_it_stopped(slurm, job)


@pytest.mark.parametrize(
    "line",
    ["{}", pytest.param("exec {}", marks=pytest.mark.soak), pytest.param("srun {}", marks=pytest.mark.soak)],
)
def test_ckpt_run_keeps_the_last_step_however_a_batch_script_starts_it(slurm, line):
    (slurm.cluster.folder / "train.py").write_text(LONE_TRAINER)
    command = line.format(f"ckpt run -- {sys.executable} train.py")
    (slurm.cluster.folder / "job.sh").write_text(f"#!/bin/bash\n{command}\necho over\n")
    job = start_training(slurm, "job.sh")
    slurm.head.run(f"scancel {job}")
    assert slurm.wait_for_end(job) == "CANCELLED"
    assert durable_step(slurm) >= captured_by_all(slurm)
    assert "ckpt:" not in slurm.head.read("job.log")


def test_ckpt_run_ends_a_batch_script_as_usual_and_warns_where_it_cannot_help(slurm):
    script = f"""#!/bin/bash
    ckpt run -- {sys.executable} -c 'import ckptd; ckptd.Checkpointer("shared/run").save(1, {{}})'
    ckpt run -- echo second line
    srun -n1 --overlap bash -c 'CKPTD_SOCKET=/run/other/socket ckpt run -- echo within a step; true'
    """
    (slurm.cluster.folder / "job.sh").write_text(script)
    job = slurm.submit("job.sh")
    wait_until(lambda: slurm.state(job) == "COMPLETED", 120)
    # srun forwards a step's two streams in no fixed order.
    warning, second, third = sorted(slurm.head.read("job.log").splitlines())
    assert (second, third, durable_step(slurm)) == ("second line", "within a step", 1)
    assert "the last snapshot will be lost" in warning and "exec ckpt run" in warning
