"""Kernels that refuse the fast path, and disks that fail."""

import errno
import os
import resource
import subprocess

import ckptd
import pytest
from namespaces import without_io_uring
from programs import ckpt, ckpt_json, run_status, wait_until, with_tmpfs
from trainers import MIB, assert_holds, packs_of, persist_steps, state_at, steps_in

# Like a file system that accepts O_DIRECT and then fails each write.
REFUSE_DIRECT_WRITES = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

ssize_t pwrite(int fd, const void* data, size_t size, off_t offset) {
  ssize_t (*next)(int, const void*, size_t, off_t) = dlsym(RTLD_NEXT, "pwrite");
  if ((fcntl(fd, F_GETFL) & O_DIRECT) == 0) return next(fd, data, size, offset);
  errno = EINVAL;
  return -1;
}
ssize_t pwrite64(int, const void*, size_t, off64_t) __attribute__((alias("pwrite")));
"""


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS], ids=errno.errorcode.get)
def test_without_io_uring_it_falls_back_to_threads_and_says_so(run, start_daemon, number):
    start_daemon(preexec_fn=without_io_uring(number))
    persist_steps(run, [1], 5 * MIB)
    assert f"threads (io_uring is unavailable: {os.strerror(number)})" in ckpt("status").stdout
    assert_holds(ckptd.load(run), 1, 5 * MIB)


def test_demanding_io_uring_where_there_is_none_fails_at_the_opening(run, start_daemon):
    start_daemon(preexec_fn=without_io_uring(errno.EPERM))
    with pytest.raises(ckptd.Error, match="io_uring.*storage.io"):
        ckptd.Checkpointer(run, config={"storage": {"io": "io_uring"}})


def test_when_direct_writes_fail_it_falls_back_to_buffered_ones_and_says_so(run, tmp_path, start_daemon):
    shim = tmp_path / "refuse_direct_writes.so"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", shim, "-ldl"]
    subprocess.run(compiler, input=REFUSE_DIRECT_WRITES, text=True, check=True)
    preload = f"{os.environ.get('LD_PRELOAD', '')} {shim}"
    start_daemon('[storage]\nio = "threads"', env={**os.environ, "LD_PRELOAD": preload})
    persist_steps(run, [1], 5 * MIB)
    assert "threads, buffered (the file system refuses direct I/O)" in ckpt("status").stdout
    assert_holds(ckptd.load(run), 1, 5 * MIB)


@pytest.mark.parametrize("io", ["auto", "threads"])
@pytest.mark.parametrize("direct", [True, False])
def test_every_way_of_writing_splits_packs_at_the_largest_file_size(run, io, direct):
    size = 9 * MIB + 12
    config = {"storage": {"io": io, "direct": direct, "max_file_size": "2MiB", "compression": "off"}}
    (info,) = persist_steps(run, [1], size, config=config)
    assert len(packs_of(info)) >= 5
    assert max(pack.stat().st_size for pack in packs_of(info)) <= 2 * MIB
    assert_holds(ckptd.load(run), 1, size)


def test_a_full_disk_fails_close_spares_older_checkpoints_and_is_written_once_there_is_room(
    tmp_path, start_daemon, start_trainer
):
    start_daemon()
    small = tmp_path / "small"
    small.mkdir()
    trainer = start_trainer(
        """
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1, 2 * MIB)).wait()
        (run.parent / "ballast").write_bytes(bytes(5 * MIB))
        checkpointer.save(2, state_at(2, 2 * MIB))
        try:
            checkpointer.close()
        except ckptd.Error as error:
            pause(str(error))
        """,
        run=small / "run",
        launcher=with_tmpfs(small, "8m"),
    )
    message = trainer.next_report()
    assert "step 2" in message
    assert os.strerror(errno.ENOSPC) in message
    assert os.strerror(errno.ENOSPC) in run_status(small / "run")["error"]

    inside = f"/proc/{trainer.process.pid}/root{small}"
    assert_holds(ckptd.load(f"{inside}/run"), 1, 2 * MIB)
    os.remove(f"{inside}/ballast")
    wait_until(lambda: steps_in(f"{inside}/run") == [1, 2])
    assert_holds(ckptd.load(f"{inside}/run"), 2, 2 * MIB)
    ckpt("verify", f"{inside}/run")


def limit_file_size(daemon, size):
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def checkpointer_that_cannot_write(run, daemon):
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, state_at(1, MIB)).wait()
    wait_until(lambda: run_status(run)["slots"] == 3)  # the limit holds for slots too
    limit_file_size(daemon, MIB // 4)
    return checkpointer


def test_a_write_that_fails_in_the_background_is_raised_from_a_later_save(run, start_daemon):
    daemon = start_daemon()
    with checkpointer_that_cannot_write(run, daemon) as checkpointer:
        checkpointer.save(2, state_at(2, MIB), persist=True)
        with pytest.raises(ckptd.Error, match="cannot persist step 2"):
            wait_until(lambda: not checkpointer.save(3, state_at(3, MIB)))
        limit_file_size(daemon, resource.RLIM_INFINITY)
    assert steps_in(run) == [1, 2, 3]
    assert_holds(ckptd.load(run, step=2), 2, MIB)


def test_a_daemon_with_the_only_copy_of_a_snapshot_stops_only_by_force(run, start_daemon):
    daemon = start_daemon()
    with pytest.raises(ckptd.Error, match="cannot persist step 2"):  # noqa: SIM117
        with checkpointer_that_cannot_write(run, daemon) as checkpointer:
            checkpointer.save(2, state_at(2, MIB))
    assert "--force" in ckpt("stop", status=1).stderr
    assert "cannot persist step 2" in ckpt("persist", run, status=1).stderr
    assert ckpt_json("stop", "--force") == {"stopped": True}
    assert daemon.process.wait(60) == 1
    assert_holds(ckptd.load(run), 1, MIB)
