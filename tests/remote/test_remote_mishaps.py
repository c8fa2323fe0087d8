"""Remotes that vanish or lag, and runs that are behind their remote. Most remotes here are directories."""

import http.server
import os
import shutil
import signal
import subprocess
import threading
import time

import ckptd
import pytest
from buckets import wait_for_upload
from damage import flip
from programs import BIN, ckpt, run_status, wait_until
from sharded_states import all_waiting, assert_whole, sharded
from trainers import assert_holds, packs_of, persist_steps, state_at

PACK = r"^send .*\.pack"


@pytest.fixture
def folder(bucket):
    """The same remote, reached as a directory."""
    bucket.files.parent.mkdir()
    bucket.url = str(bucket.files.parent)
    return bucket


def test_a_higher_attempt_that_missed_another_jobs_claim_never_takes_over(run, folder, tmp_path):
    options = folder.options(keep_last=1)
    persist_steps(run, [100], **options)
    ckptd.Checkpointer(run).close()
    stale = ckptd.Checkpointer(run, **options)
    stale.restore()
    (other,) = persist_steps(tmp_path / "other", [9000], **options)
    before = folder.contents()
    assert stale.save(101, state_at(101), persist=True).wait().attempt > other.attempt
    complaint = "attempt 3 in .* did not know that another job went on .* as attempt 2"
    with pytest.raises(ckptd.Error, match=complaint):
        stale.close()
    with pytest.raises(ckptd.Error, match=complaint):
        ckptd.Checkpointer(run, **options)
    for verb in ("push", "pull"):
        assert "did not know" in ckpt(verb, run, status=1).stderr
    assert folder.contents() == before

    ckpt("rm", run, 101)
    with ckptd.Checkpointer(run, **options) as checkpointer:
        assert checkpointer.restore().step == 9000
        checkpointer.save(9001, state_at(9001), persist=True)
    assert folder.steps() == [9001]


def test_a_missed_claim_without_checkpoints_stops_a_job_but_not_the_next(run, folder, tmp_path):
    persist_steps(run, [1], **folder.options())
    ckptd.Checkpointer(run).close()
    stale = ckptd.Checkpointer(run, fresh=True, **folder.options())
    (claim,) = folder.files.glob("claims/*")
    claim.with_name(f"0002.00000000000000aa{claim.suffix}").touch()
    stale.save(2, state_at(2), persist=True)
    with pytest.raises(ckptd.Error, match="another job has taken over .* as attempt 2"):
        stale.close()
    assert "`ckpt pull` catches up" in ckpt("push", run, status=1).stderr
    assert folder.steps() == [1]
    ckptd.Checkpointer(run, **folder.options()).close()
    assert folder.steps() == [1, 2]


def test_a_remote_that_vanishes_is_never_a_new_run(run, folder, tmp_path):
    options = folder.options()
    persist_steps(tmp_path / "old", [9000], **options)
    with ckptd.Checkpointer(run, **options) as checkpointer:
        wait_for_upload(run)
        for path, complaint in ((folder.files.parent, "rclone does not find"), (folder.files, "not listed")):
            path.rename(tmp_path / "away")
            with pytest.raises(ckptd.Error, match=f"cannot reach the remote .* {complaint}"):
                checkpointer.restore()
            assert checkpointer.latest().step == 9000
            (tmp_path / "away").rename(path)
        shutil.rmtree(folder.files / "checkpoints")
        with pytest.raises(ckptd.Error, match="had step 9000 .* and now has no checkpoint"):
            checkpointer.restore()

    shutil.rmtree(folder.files)
    assert "deleted on purpose" in ckpt("push", tmp_path / "old", status=1).stderr
    shutil.rmtree(tmp_path / "old/remote")
    ckpt("push", tmp_path / "old", folder.url, "--run-id", "job")
    assert folder.steps() == [9000]


def test_a_first_opening_needs_the_bucket_or_the_directory(run, bucket, tmp_path):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        behind_proxy = f"test,endpoint='http://127.0.0.1:{proxy.server_port}':bucket/runs"
        try:
            for url in (str(tmp_path / "unmounted/runs"), "test:typo/runs", behind_proxy):
                with pytest.raises(ckptd.Error, match="cannot reach the remote"):
                    ckptd.Checkpointer(run, **bucket.options(url=url))
        finally:
            proxy.shutdown()
    assert not (run / "run.json").exists()


def test_a_stopping_daemon_uploads_what_another_node_commits_late(
    run, folder, start_daemon, start_job, socket
):
    sockets = [socket, socket.with_name("second.sock")]
    first, second = [start_daemon(socket=path) for path in sockets]
    script = """
    checkpointer = ckptd.Checkpointer(run, **options)
    checkpointer.save(1, state_at(1), persist=True).wait()
    checkpointer.save(2, state_at(2))
    dist.barrier()
    wait_for_kill()
    """
    all_waiting(start_job(2, sharded(script), sockets=sockets, options=folder.options()), [0, 1])
    second.freeze()
    first.process.terminate()
    wait_until(lambda: list(run.glob("checkpoints/*2/rank-0.manifest")))
    time.sleep(6)  # a daemon without a remote stays for five seconds
    second.thaw()
    assert first.process.wait(60) == 0
    assert_whole(folder.files, 2, 2)


def test_a_forced_stop_says_what_it_leaves(run, folder, start_daemon):
    daemon = start_daemon()
    folder.hold(PACK)
    with pytest.raises(ValueError), ckptd.Checkpointer(run, **folder.options()) as checkpointer:
        checkpointer.save(1, state_at(1))
        raise ValueError
    ckpt("stop", "--force")
    assert daemon.log.read_text().count("gave up its upload") == 1


def test_an_exception_leaves_the_upload_to_the_daemon(run, folder):
    folder.hold(PACK)
    with pytest.raises(ValueError), ckptd.Checkpointer(run, **folder.options()) as checkpointer:
        checkpointer.save(1, state_at(1))
        raise ValueError
    status = run_status(run)
    assert (status["durable_step"], status["remote"]["failures"], folder.steps()) == (1, 0, [])
    folder.hold()
    wait_for_upload(run)
    assert folder.steps() == [1]


def test_lasting_checkpoints_take_turns_with_the_newest_and_retention_tries_again(run, folder, tmp_path):
    persist_steps(run, [1], **folder.options())
    persist_steps(run, [2, 3, 4, 5, 6, 7])
    ckpt("pin", run, 3)
    config = tmp_path / "remote.toml"
    config.write_text("remote = { keep_last = 3, keep_every = 4 }")
    folder.refuse("^delete")
    folder.take_calls()
    ckpt("push", run, "--config", config, status=1)
    calls = [call for call in folder.take_calls() if call[0] == "delete" or call[-1].endswith(".pack")]
    steps = [int(call[1].split(".")[0].split("-")[1]) if call[0] == "send" else "delete" for call in calls]
    assert [step for step in steps if step != "delete"] == [7, 3, 6, 4, 5]
    assert steps[-5:] == ["delete", 4, "delete", 5, "delete"]


def test_a_pin_from_elsewhere_outranks_a_removal_that_was_not_yet_pushed(run, folder, tmp_path):
    other = tmp_path / "other"
    persist_steps(run, [1, 2], **folder.options())
    ckpt("rm", run, 1)
    ckpt("pull", other, folder.url, "--run-id", "job")
    ckpt("pin", other, 1)
    ckpt("push", other)
    persist_steps(run, [3], **folder.options())
    assert folder.steps() == [1, 2, 3]


def test_a_lock_is_waited_for_while_its_holder_works_but_not_once_that_hangs(run, folder, tmp_path):
    persist_steps(run, [1])
    config = tmp_path / "remote.toml"
    config.write_text('remote.timeout = "1s"')
    words = [BIN / "ckpt", "push", run, folder.url, "--run-id", "job"]
    folder.hold(PACK)
    with subprocess.Popen(words) as holder:
        try:
            folder.wait_for_call(PACK)
            with subprocess.Popen([*words, "--config", config], stderr=subprocess.PIPE, text=True) as waiter:
                with pytest.raises(subprocess.TimeoutExpired):
                    waiter.wait(3)
                os.kill(holder.pid, signal.SIGSTOP)
                assert "another process has held" in waiter.communicate(timeout=60)[1]
        finally:
            os.kill(holder.pid, signal.SIGCONT)
            folder.hold()
    assert folder.steps() == [1]


def test_a_restore_does_not_wait_for_a_mend_in_the_background(run, folder, tmp_path):
    (info,) = persist_steps(run, [1], **folder.options())
    persist_steps(tmp_path / "other", [2], **folder.options())
    (pack,) = packs_of(info)
    sound = pack.read_bytes()
    flip(pack)
    ckpt("verify", run, status=1)
    folder.take_calls()
    folder.hold(f"^copy .*{pack.name}")
    with ckptd.Checkpointer(run, **folder.options()) as checkpointer:
        folder.wait_for_call(f"^copy .*{pack.name}")
        assert_holds(checkpointer.restore(), 2)
        assert run_status(run)["remote"]["failures"] == 0
        folder.hold()
        wait_until(lambda: pack.read_bytes() == sound)
