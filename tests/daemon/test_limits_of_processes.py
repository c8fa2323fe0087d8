"""Shortages that pass, and the limits that a daemon inherits."""

import contextlib
import os
import resource
from pathlib import Path

import ckptd
import pytest
from faults import few_descriptors, limited, little_memory
from programs import ckpt, ckpt_json, wait_until
from trainers import MIB, assert_holds, persist_steps, state_at

EVERY_CALL = """
import contextlib
from faults import few_descriptors, little_memory
checkpointer = ckptd.Checkpointer(run)
checkpointer.save(0, state_at(0), persist=True).wait()
failures = []
for step, shortage in enumerate({shortages}, 1):
    state = state_at(step, step * MIB)  # each needs a larger ring
    calls = [
        lambda: checkpointer.reserve(state),
        lambda: checkpointer.save(2 * step - 1, state, persist=True).wait(),
        checkpointer.flush,
        checkpointer.history,
        checkpointer.restore,
    ]
    with shortage():
        for call in calls:
            try:
                call()
            except (ckptd.Error, MemoryError) as error:
                failures.append(str(error))
    checkpointer.save(2 * step, state, persist=True).wait()
    assert_same(checkpointer.restore().state, state)
checkpointer.close()
report(failures)
"""


@pytest.mark.parametrize(
    ("shortages", "cause"),
    [
        ("[lambda n=n: few_descriptors(os.getpid(), n) for n in range(5)]", "ulimit -n"),
        ("[lambda: little_memory(os.getpid())] * 3", "ulimit -v"),
    ],
    ids=["descriptors", "memory"],
)
def test_a_handle_works_at_once_after_a_shortage_in_the_trainer(run, start_trainer, shortages, cause):
    failures = start_trainer(EVERY_CALL.format(shortages=shortages)).next_report()
    assert any(cause in failure for failure in failures), failures
    ckpt("verify", run)


@pytest.mark.parametrize("spare", [0, 1, 2, 4, None], ids=["0", "1", "2", "4", "memory"])
def test_a_handle_works_after_a_shortage_in_the_daemon(run, start_daemon, spare):
    pid = start_daemon().process.pid
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True).wait()
        checkpointer.flush()
        shortage = little_memory(pid) if spare is None else few_descriptors(pid, spare)
        outcome = contextlib.suppress(ckptd.Error) if spare else pytest.raises(ckptd.Error, match="ulimit")
        with shortage, outcome:
            checkpointer.save(2, state_at(2, 16 * MIB), persist=True).wait()
        checkpointer.flush()
        checkpointer.save(3, state_at(3, 16 * MIB), persist=True).wait()
    assert_holds(ckptd.load(run), 3, 16 * MIB)
    assert ckpt_json("status")["pid"] == pid


def test_a_connection_that_the_daemon_has_no_descriptor_for_is_served_later(run, start_daemon, start_trainer):
    with few_descriptors(start_daemon().process.pid):
        trainer = start_trainer("report(); persist_steps(run, [1])")
        trainer.next_report()
        wait_until(run.exists)
    assert trainer.process.wait(60) == 0


@pytest.mark.soak
def test_a_daemon_that_stays_out_of_descriptors_says_so_and_can_be_stopped(run, start_daemon):
    daemon = start_daemon()
    ckpt("status")
    with pytest.raises(ProcessLookupError), few_descriptors(daemon.process.pid):
        with pytest.raises(ckptd.Error, match="ulimit -n"):
            ckptd.Checkpointer(run)
        ckpt("stop")
        assert daemon.process.wait(60) == 0


def test_ranks_stay_in_step_when_their_first_save_meets_a_shortage(run, start_daemon, start_trainer, port):
    script = """
    import pytest, socket_ranks
    socket_ranks.join({rank}, 2, ("127.0.0.1", {port}))
    with ckptd.Checkpointer(run) as checkpointer:
        pause()
        with pytest.raises(ckptd.Error):
            checkpointer.save(1, state_at(1), persist=True)
        pause()
        checkpointer.save(2, state_at(2), persist=True).wait()
    """
    daemon = start_daemon()
    ranks = [start_trainer(script.format(rank=rank, port=port)) for rank in (0, 1)]
    assert [rank.next_report() for rank in ranks] == [None, None]
    with limited(daemon.process.pid, resource.RLIMIT_NOFILE, 3):
        for rank in ranks:
            rank.go_on()
        assert [rank.next_report() for rank in ranks] == [None, None]
    for rank in ranks:
        rank.go_on()
    assert [rank.process.wait(60) for rank in ranks] == [0, 0]
    assert_holds(ckptd.load(run), 2)


def start_daemon_from_a_job(start_trainer, tmp_path, setup):
    launcher = ["bash", "-c", f'{setup}; exec "$@"', "bash"]
    assert (
        start_trainer("ckptd.Checkpointer(run).close()", tmp_path / "first", launcher).process.wait(60) == 0
    )
    return ckpt_json("status")["pid"]


def test_the_first_job_s_settings_do_not_bind_later_ones(run, tmp_path, start_trainer, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    cpus = os.sched_getaffinity(0)
    setup = "ulimit -S -f 1000 -t 100 -v 8000000 -d 8000000 -s 512 -n 64; chrt -b -p 0 $$; "
    setup += f"taskset -cp {min(cpus)} $$ >&2"
    pid = start_daemon_from_a_job(start_trainer, tmp_path, setup)
    for name in ("FSIZE", "CPU", "AS", "DATA", "NOFILE"):
        soft, hard = resource.prlimit(pid, getattr(resource, f"RLIMIT_{name}"))
        assert soft == hard, name
    assert os.sched_getaffinity(pid) >= cpus
    assert os.sched_getscheduler(pid) == os.SCHED_OTHER
    assert Path(f"/proc/{pid}/cwd").resolve() == Path("/")
    persist_steps(run, [1], 4 * MIB)


def test_an_error_from_the_first_job_s_hard_limit_names_it_and_a_cure_that_works(
    run, tmp_path, start_trainer
):
    start_daemon_from_a_job(start_trainer, tmp_path, "ulimit -f 1024")
    with ckptd.Checkpointer(run) as checkpointer:
        with pytest.raises(ckptd.Error, match=r"\(ulimit -f\) is 1.0 MiB.*job that started it.*`ckpt stop`"):
            checkpointer.save(1, state_at(1, 4 * MIB))
        ckpt("stop")
        checkpointer.save(1, state_at(1, 4 * MIB))
    assert_holds(ckptd.load(run), 1, 4 * MIB)
