"""How the runs that an adapter has opened are closed at exit."""

import pytest
from programs import wait_until
from trainers import steps_in

SAVE_THEN_FAIL_ON_ONE_RANK = """
import torch.distributed as dist
from ckptd.integrations._kit import open_runs

if not dist.is_initialized():
    dist.init_process_group("gloo", init_method=os.environ["JOB_STORE"], rank=rank, world_size=size)
opened = open_runs.OpenRun(run)
open_runs.add(opened)
opened.checkpointer.save(1, {"n": 1}).wait()
dist.barrier()
if rank == 0:
    opened.checkpointer.save(2, {"n": 2})  # an ordinary close would wait for rank 1 to save this too
    raise RuntimeError("a bug in the script")
wait_for_kill()
"""
SAVE_ON_A_BROKEN_DISK = """
import atexit
atexit.register(report, other_hook=True)
from ckptd.integrations._kit import open_runs

opened = open_runs.OpenRun(run)
open_runs.add(opened)
(run / "packs").rmdir()
(run / "packs").touch()
opened.checkpointer.save(1, {"w": np.ones(4096)})
"""

# A worker of multiprocessing ends in another way than a program does.
launchers = pytest.mark.parametrize("launcher", ["plain", "ranks"], ids=["program", "worker"])


@launchers
def test_after_an_unhandled_exception_a_rank_exits_without_waiting_for_the_others(run, start_job, launcher):
    job = start_job(2, SAVE_THEN_FAIL_ON_ONE_RANK, launcher=launcher)
    wait_until(lambda: job.reports()[1].get("waiting"))
    job.processes[0].join(30)
    assert [process.exitcode for process in job.processes] == [1, None], job.log.read_text()
    assert "a bug in the script" in job.log.read_text() and "ckptd: error" not in job.log.read_text()
    assert steps_in(run) == [1]


@launchers
def test_a_run_that_cannot_be_closed_makes_the_exit_status_1(start_job, launcher):
    job = start_job(1, SAVE_ON_A_BROKEN_DISK, launcher=launcher)
    (reported,) = job.wait(succeeds=False)
    assert job.processes[0].exitcode == 1 and "ckptd: error: cannot persist step 1" in job.log.read_text()
    assert launcher == "ranks" or reported == {"other_hook": True}
