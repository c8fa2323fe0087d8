"""Getting out of a disk that has not a byte, or not an inode, left."""

import resource
import shutil
import subprocess
from pathlib import Path

import ckptd
import pytest
from faults import fill, limited, unfill
from programs import ckpt, ckpt_json, wait_until, with_tmpfs
from trainers import MIB, assert_holds, persist_steps, state_at, steps_in

KEEP_ONE = {"retention": {"keep_last": 1}}
both_ways = pytest.mark.parametrize("what", ["bytes", "inodes"])


@pytest.fixture
def disk(tmp_path):
    """A small file system, which lasts as long as the process that has it mounted."""
    small = tmp_path / "small"
    small.mkdir()
    command = [*with_tmpfs(small, "8m,nr_inodes=200"), "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield Path(f"/proc/{holder.pid}/root{small}")


@pytest.fixture
def run(disk):
    return disk / "run"


def state_of(run):
    return ckpt_json("runs", run)[0]["state"]


@both_ways
def test_a_run_that_is_closed_on_a_full_disk_is_free_at_once(run, disk, what):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_at(step), persist=True).wait()
        checkpointer.flush()
        fill(disk, what)
    ckpt("stop")  # so that nothing is left to mend the lease
    ckpt("rm", run, 1)
    assert steps_in(run) == [2]


@pytest.mark.parametrize("limit", [resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE], ids=["open", "write"])
def test_a_release_that_failed_is_recorded_once_the_fault_has_passed(run, start_daemon, limit):
    daemon = start_daemon()
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, state_at(1), persist=True).wait()
    checkpointer.flush()
    with limited(daemon.process.pid, limit, 3):
        checkpointer.close()
        assert '"live"' in (run / "attempts/0001/attempt.json").read_text()
    wait_until(lambda: state_of(run) == "stopped")


@both_ways
@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("way", ["open", "prune", "rm"])
def test_keeping_fewer_frees_a_full_disk(run, disk, what, way, has_locks):
    persist_steps(run, range(1, 6))
    ckpt("pin", run, 1)
    if not has_locks:
        shutil.rmtree(run / "locks")
    fill(disk, what)
    if way == "open":
        ckptd.Checkpointer(run, config=KEEP_ONE).close()
    else:
        ckpt("prune", run, "--keep-last", 1) if way == "prune" else ckpt("rm", run, 2, 3, 4)
    assert steps_in(run) == [1, 5]
    persist_steps(run, [6])
    ckpt("verify", run)


def test_opening_removes_nothing_unless_the_disk_is_full_and_the_job_itself_asks(run, disk):
    persist_steps(run, range(1, 9), config={"retention": {"keep_last": 7, "keep_every": 1}})
    ckptd.Checkpointer(run, config={"retention": {"keep_last": 1, "keep_every": 4}}).close()
    fill(disk, "bytes")
    for config in (None, KEEP_ONE):  # the second leaves keep_every as the run has recorded it
        with pytest.raises(ckptd.Error, match="No space"):
            ckptd.Checkpointer(run, config=config)
    assert steps_in(run) == list(range(1, 9))


def test_a_second_job_frees_nothing_beside_a_live_one(run, disk, socket, start_daemon, start_trainer):
    script = f"""
    try:
        ckptd.Checkpointer(run, config={KEEP_ONE})
    except ckptd.Error as error:
        report(str(error))
    """
    persist_steps(run, [1, 2, 3])
    with ckptd.Checkpointer(run):
        fill(disk, "bytes")
        other = start_daemon(socket=socket.with_name("other.sock")).socket
        second = start_trainer(script, launcher=["env", f"CKPTD_SOCKET={other}"])
        assert "held by a live job" in second.next_report()
        ckpt("rm", run, 1, status=1)
    assert steps_in(run) == [1, 2, 3]


@both_ways
def test_the_daemon_s_tighter_retention_makes_room_for_the_first_save(run, disk, start_daemon, what):
    start_daemon("[retention]\nkeep_last = 1")
    persist_steps(run, [1, 2, 3, 4], MIB, config={"retention": {"keep_last": 4}})
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore().step == 4
        fill(disk, what)
        checkpointer.save(5, state_at(5, MIB), persist=True).wait()
    assert steps_in(run) == [5]


def test_unpinning_makes_room_for_a_write_that_finds_the_disk_full(run, disk):
    with ckptd.Checkpointer(run, config=KEEP_ONE) as checkpointer:
        checkpointer.save(1, state_at(1, MIB), persist=True).wait()
        ckpt("pin", run, 1)
        checkpointer.save(2, state_at(2, MIB), persist=True).wait()
        checkpointer.flush()
        ckpt("unpin", run, 1)
        fill(disk, "bytes")
        checkpointer.save(3, state_at(3), persist=True).wait()
    assert_holds(ckptd.load(run), 3)


RANK = """
import contextlib, socket_ranks
rank = {rank}
socket_ranks.join(rank, 2, ("127.0.0.1", {port}))
def save(step):
    checkpointer.save(step, {{"w": ckptd.PerRank(noise(10 * step + rank, MIB // 2))}}, persist=True).wait()
checkpointer = ckptd.Checkpointer(run)
for step in (1, 2, 3, 4):
    save(step)
checkpointer.flush()
pause()
with contextlib.suppress(ckptd.Error):
    save(5)
with contextlib.suppress(ckptd.Error):
    checkpointer.close()
pause()
checkpointer = ckptd.Checkpointer(run, config={config})
checkpointer.restore()
save(6)
checkpointer.close()
"""


@both_ways
@pytest.mark.parametrize("way", ["open", "prune"])
def test_ranks_whose_last_step_waits_for_room_can_be_given_it(run, disk, start_trainer, port, way, what):
    ranks = [start_trainer(RANK.format(rank=rank, port=port, config=KEEP_ONE)) for rank in (0, 1)]

    def go_on():
        for rank in ranks:
            rank.go_on()

    assert [rank.next_report() for rank in ranks] == [None, None]
    fill(disk, what)
    go_on()
    assert [rank.next_report() for rank in ranks] == [None, None]
    assert steps_in(run) == [1, 2, 3, 4]
    if way == "prune":
        ckpt("prune", run, "--keep-last", 1)
        wait_until(lambda: 5 in steps_in(run))
    go_on()
    assert [rank.process.wait(60) for rank in ranks] == [0, 0]
    assert steps_in(run) == [6]
    unfill(disk)
    ckpt("verify", run)
