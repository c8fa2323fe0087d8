"""Ranks whose job has been restarted, or that wait for one another for longer than it would."""

import pytest
from programs import wait_until
from sharded_states import sharded

# A store that outlives the job's processes, as torchrun's does.
LIFE = """
dist.destroy_process_group()
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(counts[rank])
store = dist.PrefixStore("job", dist.FileStore(path))
dist.init_process_group("gloo", store=dist.PrefixStore(str(life), store), rank=rank, world_size=size)
dist.barrier()
dist.distributed_c10d._get_process_group_store = lambda group: store
if hangs and rank == 0:
    wait_for_kill()
report(opening=True)
with ckptd.Checkpointer(run) as checkpointer:
    resumed = checkpointer.restore(state_at(0))
    checkpointer.save(life, state_at(life))
report(resumed=resumed and resumed.step)
"""
SHORT_TIMEOUT = """
import time
from datetime import timedelta
group = dist.new_group(timeout=timedelta(seconds=4))
"""


def test_ranks_meet_whatever_earlier_lives_left_in_the_store(start_job, tmp_path):
    def live(life, counts, hangs=False):
        return start_job(
            2, sharded(LIFE), path=str(tmp_path / "store"), life=life, counts=counts, hangs=hangs
        )

    assert [report["resumed"] for report in live(1, [0, 0]).wait()] == [None, None]
    cut_short = live(2, [0, 0], hangs=True)
    wait_until(lambda: cut_short.reports()[1].get("opening"))
    cut_short.kill()
    assert [report["resumed"] for report in live(3, [0, 0]).wait()] == [1, 1]
    assert [report["resumed"] for report in live(4, [2, 0]).wait()] == [3, 3]


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_opens_the_run_is_named_after_the_job_s_timeout(start_job, absent):
    script = """
    if rank != absent:
        with pytest.raises(ckptd.Error, match=f"rank {absent} did not open the run .* timeout of 4 s"):
            ckptd.Checkpointer(run, group=group)
    dist.barrier()
    """
    start_job(2, SHORT_TIMEOUT + sharded(script), absent=absent).wait()


def test_a_call_that_another_rank_never_makes_ends_with_the_job_s_timeout(start_job):
    script = """
    checkpointer = ckptd.Checkpointer(run, group=group)
    if rank == 0:
        with pytest.raises(TimeoutError, match="the other ranks .* no progress for 4"):
            checkpointer.restore(state_at(0))
    dist.barrier()
    os._exit(0)
    """
    start_job(2, SHORT_TIMEOUT + sharded(script)).wait()


def test_ranks_wait_beyond_the_job_s_timeout_for_one_that_is_at_work(
    start_job, start_daemon, start_trainer, socket, run
):
    """Rank 0 waits for another daemon, which takes twice that timeout over the last job's snapshot."""
    other = start_daemon('storage.max_write_rate = "1MiB/s"', socket=socket.with_name("other.sock"))
    script = f"""
    os.environ["CKPTD_SOCKET"] = {str(other.socket)!r}
    checkpointer = ckptd.Checkpointer(run)
    pause()
    checkpointer.save(1, state_at(1, 10 * MIB))
    os._exit(0)
    """
    last_job = start_trainer(script)
    last_job.next_report()
    script = """
    from programs import wait_until
    report(ready=True)
    wait_until((run / "go").exists)
    assert ckptd.Checkpointer(run, group=group).restore().step == 1
    """
    job = start_job(2, SHORT_TIMEOUT + sharded(script))
    wait_until(lambda: all(report.get("ready") for report in job.reports()))
    last_job.go_on()
    last_job.process.wait(60)
    (run / "go").touch()
    job.wait()


def test_a_metric_may_be_a_dtensor(start_job):
    script = """
    from sharded_training import build
    from torch.distributed.tensor import DTensor, Partial, Shard
    state = build("fsdp")
    state["model"](torch.arange(8)).sum().backward()
    gradients = torch.cat([each.grad.full_tensor().flatten() for each in state["model"].parameters()])
    norm = torch.nn.utils.clip_grad_norm_(state["model"].parameters(), 1.0)
    own = torch.tensor([1.0 + rank])
    metrics = {
        "grad_norm": norm,
        "sum": DTensor.from_local(own[0], norm.device_mesh, [Partial()]),
        "each": DTensor.from_local(own, norm.device_mesh, [Shard(0)]),
    }
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.should_checkpoint(1, metrics)
        saved = checkpointer.save(1, state, metrics=metrics, persist=True).wait().metrics
    assert saved == {"grad_norm": pytest.approx(gradients.norm().item()), "sum": 3, "each": [1, 2]}
    """
    start_job(2, script).wait()
