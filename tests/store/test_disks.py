"""Kernels that refuse the fast path, and disks that fail."""

import errno
import json
import os
import resource
import subprocess

import ckptd
import pytest
from namespaces import without_io_uring
from programs import BIN, ckpt, ckpt_json, run_status, wait_until, with_tmpfs
from sharded_states import all_waiting, sharded
from trainers import MIB, assert_holds, packs_of, persist_steps, state_at, steps_in

# Like a file system that accepts O_DIRECT, and then fails each transfer that is not aligned to ALIGNMENT.
REFUSE_DIRECT_TRANSFERS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

static ssize_t transfer(const char* name, int fd, const void* data, size_t size, off_t offset) {
  ssize_t (*next)(int, const void*, size_t, off_t) = dlsym(RTLD_NEXT, name);
  const int is_direct = fcntl(fd, F_GETFL) & O_DIRECT;
  if (!is_direct || (size | offset) % ALIGNMENT == 0) return next(fd, data, size, offset);
  errno = EINVAL;
  return -1;
}
ssize_t pwrite(int fd, const void* data, size_t size, off_t at) {
  return transfer("pwrite", fd, data, size, at);
}
ssize_t pread(int fd, void* data, size_t size, off_t at) { return transfer("pread", fd, data, size, at); }
ssize_t pwrite64(int, const void*, size_t, off64_t) __attribute__((alias("pwrite")));
ssize_t pread64(int, void*, size_t, off64_t) __attribute__((alias("pread")));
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


@pytest.mark.parametrize("alignment", [1 << 30, 1 << 16], ids=["all", "as Lustre may"])
def test_when_direct_transfers_fail_it_falls_back_to_buffered_ones_and_says_so(
    run, tmp_path, start_daemon, alignment
):
    shim = tmp_path / "refuse_direct_transfers.so"
    compiler = ["cc", "-shared", "-fPIC", f"-DALIGNMENT={alignment}", "-x", "c", "-", "-o", shim, "-ldl"]
    subprocess.run(compiler, input=REFUSE_DIRECT_TRANSFERS, text=True, check=True)
    environment = {**os.environ, "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {shim}"}
    start_daemon('[storage]\nio = "threads"\ncompression = "off"', env=environment)
    size = 5 * MIB + 12_000  # its last chunk is the one that is not aligned
    persist_steps(run, [1], size)
    assert "threads, buffered (the file system refuses direct I/O)" in ckpt("status").stdout
    assert_holds(ckptd.load(run), 1, size)
    subprocess.run(
        [BIN / "ckpt", "verify", run], env=environment, preexec_fn=without_io_uring(errno.EPERM), check=True
    )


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


def test_a_dead_job_s_failing_writes_are_no_progress_for_the_next_job_to_wait_on(
    run, start_job, start_daemon
):
    daemon = start_daemon()
    script = """
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, state_at(1, 4 * MIB)).wait()
    checkpointer.save(2, state_at(2, 4 * MIB))
    checkpointer.should_checkpoint(3)
    wait_for_kill()
    """
    job = start_job(2, sharded(script))
    all_waiting(job, [0, 1])
    limit_file_size(daemon, MIB // 4)
    job.kill()

    def lease_after(failures):
        def read():
            return json.loads((run / "attempts/0001/attempt.json").read_text())

        wait_until(lambda: daemon.log.read_text().count("cannot persist step 2") >= failures)
        renewed = read()["renewed"]
        wait_until(lambda: read()["renewed"] != renewed)
        return read()

    first = lease_after(2)
    second = lease_after(daemon.log.read_text().count("cannot persist step 2") + 2)
    assert (second["state"], second["progress"]) == ("draining", first["progress"])
    limit_file_size(daemon, resource.RLIM_INFINITY)
    wait_until(lambda: steps_in(run) == [1, 2])


def replacing(tmp_path, function):
    """A launcher under which this C function takes the place of the system's."""
    headers = ("errno.h", "stdio.h", "string.h", "sys/stat.h", "sys/syscall.h", "unistd.h")
    source = "".join(f"#include <{header}>\n" for header in headers) + function
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "shim.so"],
        input=source,
        text=True,
        check=True,
    )
    return ["env", f"LD_PRELOAD={tmp_path / 'shim.so'}"]


NO_RENAME_AROUND_OPEN_FILES = """
int renameat(int from_at, const char* from, int to_at, const char* to) {
  char folder[512], link[64];
  snprintf(folder, sizeof folder, "/%s/", from);
  for (int fd = 0; fd < 256; ++fd) {
    char target[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, folder)) return errno = EACCES, -1;
  }
  return syscall(SYS_renameat2, from_at, from, to_at, to, 0);
}"""
NO_DIRECTORY_RENAME = """
int renameat(int from_at, const char* from, int to_at, const char* to) {
  struct stat info;
  if (fstatat(from_at, from, &info, 0) == 0 && S_ISDIR(info.st_mode)) return errno = EOPNOTSUPP, -1;
  return syscall(SYS_renameat2, from_at, from, to_at, to, 0);
}"""
NO_LINKS = "int linkat(int a, const char* b, int c, const char* d, int e) { return errno = EPERM, -1; }"
NO_FLOCK = "int flock(int fd, int operation) { return errno = ENOSYS, -1; }"


@pytest.mark.parametrize(
    "function", [NO_RENAME_AROUND_OPEN_FILES, NO_LINKS, NO_FLOCK], ids=["as WSL", "no links", "no flock"]
)
def test_a_run_works_without_the_operations_that_it_can_do_without(run, tmp_path, start_trainer, function):
    launcher = replacing(tmp_path, function)
    script = "for step in (1, 2): persist_steps(run, [step])"
    assert start_trainer(script, launcher=launcher).process.wait(60) == 0
    assert steps_in(run) == [1, 2]
    findings = json.loads(subprocess.check_output([*launcher, BIN / "ckpt", "doctor", "--json", run]))
    assert [each["verdict"] for each in findings if each["check"] == "file system"] == ["ok"]


def test_a_file_system_that_renames_no_directory_is_refused_by_that_name(run, tmp_path, start_trainer):
    script = """
    try:
        ckptd.Checkpointer(run)
    except ckptd.Error as error:
        report(str(error))
    """
    message = start_trainer(script, launcher=replacing(tmp_path, NO_DIRECTORY_RENAME)).next_report()
    assert "cannot rename a directory" in message and "local directory" in message and "remote.url" in message
    assert not list(run.iterdir())


EVERY_OTHER_READ_IS_STALE = """
ssize_t pread(int fd, void* data, size_t size, off_t at) {
  static int reads;
  char link[64], target[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (at == 0 && readlink(link, target, sizeof target - 1) > 0 && strstr(target, ".json") && reads++ % 2 == 0)
    return errno = ESTALE, -1;
  return syscall(SYS_pread64, fd, data, size, at);
}"""


def test_a_file_that_is_replaced_while_it_is_read_is_read_again(run, tmp_path):
    """NFS and GlusterFS fail such a read, where a local file system gives the old bytes."""
    persist_steps(run, [1])
    subprocess.run([*replacing(tmp_path, EVERY_OTHER_READ_IS_STALE), BIN / "ckpt", "verify", run], check=True)
