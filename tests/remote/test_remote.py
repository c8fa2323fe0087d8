"""Runs that are mirrored to a real S3 server: uploads, outages, and restores on a new node."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ckptd
import numpy as np
import pytest
from buckets import SMALL_PACKS, listed, lose_node, remote_status, wait_for_upload
from manager import Manager
from monitoring import scrape
from namespaces import isolated
from programs import BIN, BUILD, ROOT, ckpt, ckpt_json, run_status, wait_until
from sharded_states import assert_whole, sharded
from trainers import MIB, assert_holds, assert_same, noise, packs_of, persist_steps, state_at, steps_in


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return subprocess.run(["cat", *(task / "children" for task in tasks)], capture_output=True).stdout.split()


def is_running(pid):
    stat = subprocess.run(["cat", f"/proc/{int(pid)}/stat"], capture_output=True, text=True).stdout
    return bool(stat) and stat.rpartition(")")[2].split()[0] != "Z"


def test_a_new_node_resumes_from_the_remote_and_fetches_only_what_it_needs(run, bucket):
    def state(step):
        return {"frozen": noise(0, 2 * MIB), **state_at(step)}

    with ckptd.Checkpointer(run, settings={"lr": 1}, **bucket.options(SMALL_PACKS)) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, state(step), persist=True).wait()
    assert bucket.steps() == [1, 2, 3]
    uuid = json.loads((run / "run.json").read_text())["uuid"]
    lose_node(run)
    bucket.take_calls()

    with pytest.warns(match='"lr" was 1 and is now 2'):
        checkpointer = ckptd.Checkpointer(run, settings={"lr": 2}, **bucket.options(SMALL_PACKS))
    with checkpointer:
        assert [info.step for info in checkpointer.history()] == [1, 2, 3]
        with pytest.raises(ckptd.Error, match="already holds checkpoints"):
            checkpointer.save(1, state(1))
        restored = checkpointer.restore()
        assert (restored.step, restored.source, restored.info) == (3, "remote", checkpointer.latest())
        assert_same(restored.state, state(3))
        needed = {
            pack["name"] for pack in json.loads((restored.info.path / "metadata.json").read_text())["packs"]
        }
        assert {Path(file).name for file in bucket.take_files("copy") if file.endswith(".pack")} == needed
        assert needed < {pack.name for pack in bucket.files.glob("packs/*")}
        assert checkpointer.restore().source == "disk"
        later = checkpointer.save(4, state(4), persist=True).wait()
    assert (later.attempt, json.loads((run / "run.json").read_text())["uuid"]) == (2, uuid)
    sent = [call[1:] for call in bucket.take_calls() if call[0] == "send"]
    assert sent[-3:] == [[pack.name for pack in packs_of(later)], ["rank-0.manifest"], ["metadata.json"]]
    assert bucket.steps() == [1, 2, 3, 4]
    assert listed(run) == {1: "only", 2: "only", 3: "uploaded", 4: "uploaded"}
    ckpt("verify", run)


def test_a_lora_runs_second_upload_is_about_the_size_of_what_changed(run, bucket):
    base = {f"layer{index}.weight": noise(index, 4 * MIB) for index in range(8)}

    def trained(step):
        kinds = [f"layer{index}.lora_{side}" for index in range(8) for side in "AB"]
        names = [f"{kind}{moment}" for kind in kinds for moment in ("", ".exp_avg", ".exp_avg_sq")]
        return {name: noise(1000 * step + index, 32 << 10) for index, name in enumerate(names)}

    totals = []
    with ckptd.Checkpointer(run, **bucket.options({"storage": {"compression": "off"}})) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, base | trained(step), persist=True).wait()
            wait_for_upload(run)
            totals.append(remote_status(run)["uploaded_bytes"])
    changed, second = sum(array.nbytes for array in trained(2).values()), totals[1] - totals[0]
    print(f"first upload {totals[0]} bytes, second {second}, changed {changed}")
    assert changed <= second <= 1.02 * changed < totals[0] / 20
    assert sum(map(len, bucket.contents().values())) == totals[1]
    assert_same(ckptd.load(bucket.files).state, base | trained(2))


@pytest.mark.parametrize("survivor", ["trainer", "nobody", "systemd"])
def test_an_upload_that_is_killed_stays_invisible_and_resumes(run, bucket, socket, request, survivor):
    options = bucket.options(SMALL_PACKS, max_upload_rate="4MiB/s")
    if survivor == "systemd":
        daemon = Manager(socket)
        request.addfinalizer(daemon.close)
        daemon.start()
    else:
        daemon = request.getfixturevalue("start_daemon")()
    trainer = request.getfixturevalue("start_trainer")(f"""
        with ckptd.Checkpointer(run, **{options!r}) as checkpointer:
            checkpointer.save(1, state_at(1, 12 * MIB), persist=True).wait()
            pause()
        report()
    """)
    trainer.next_report()
    trainer.freeze()

    def whole_packs():
        return {pack.name for pack in bucket.files.glob("packs/*.pack") if pack.stat().st_size == MIB}

    wait_until(lambda: len(whole_packs()) >= 3)
    (rclone,) = children_of(daemon.process.pid)
    daemon.kill()
    wait_until(lambda: not is_running(rclone))
    arrived = whole_packs()
    assert (bucket.steps(), len(arrived) < 12) == ([], True)
    bucket.take_calls()

    if survivor == "trainer":
        trainer.process.send_signal(signal.SIGCONT)
        trainer.go_on()
        trainer.next_report()
    elif survivor == "nobody":
        trainer.kill()
        ckptd.Checkpointer(run, **options).close()
    else:
        trainer.kill()
        daemon.start()
        wait_for_upload(run)
    assert not arrived & set(bucket.take_files("send"))
    assert bucket.steps() == [1]
    assert_holds(ckptd.load(bucket.files), 1, 12 * MIB)


def test_training_goes_on_while_the_server_is_away_and_the_remote_catches_up(run, bucket, start_daemon, port):
    daemon = start_daemon(f"daemon.metrics_port = {port}")
    options = bucket.options({"retention": {"keep_last": 1}}, keep_last=9, max_backlog=2)
    with ckptd.Checkpointer(run, **options) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True).wait()
        wait_for_upload(run)
        bucket.kill()
        for step in range(2, 8):
            checkpointer.save(step, state_at(step), persist=step != 5)
            ckpt("persist")  # step 5 is temporary
        checkpointer.flush()
        assert listed(run) == {1: "only", 4: "waiting", 6: "waiting", 7: "waiting"}
        assert "3 checkpoints to upload" in ckpt("ls", run).stdout
        assert "connection refused" in wait_until(lambda: remote_status(run)["error"])
        assert "1 (3 checkpoints to upload" in ckpt("status").stdout
        value = {name: sample.value for name, sample in scrape(port).items()}
        counts = ["step", "backlog_checkpoints", "uploads_total", "dropped_total"]
        assert [value[f"remote_{name}"] for name in counts] == [1, 3, 1, 2]
        assert value["remote_backlog_bytes"] == sum(pack.stat().st_size for pack in run.glob("packs/*"))
        assert min(value["remote_lag_seconds"], value["remote_failures_total"]) > 0
        assert "step 2 is removed before it reached the remote" in daemon.log.read_text()

        bucket.start()
        wait_until(lambda: steps_in(run) == [7])
        status = remote_status(run)
        assert [status[key] for key in ("step", "backlog", "lag_seconds", "error")] == [7, 0, 0, None]
    assert bucket.steps() == [1, 4, 6, 7]
    uploads = [line for line in daemon.log.read_text().splitlines() if "is on the remote" in line]
    assert [int(line.split("step ")[1].split()[0]) for line in uploads] == [1, 7, 6, 4]


def test_a_server_that_hangs_fails_close_and_open_at_their_deadline(run, bucket, tmp_path):
    checkpointer = ckptd.Checkpointer(run, **bucket.options(timeout="3s"))
    bucket.freeze()
    checkpointer.save(1, state_at(1))
    with pytest.raises(
        ckptd.Error, match="closed and durable .* but its upload failed: .* no progress for 3"
    ):
        checkpointer.close()
    assert (steps_in(run), run_status(run)["state"]) == ([1], "closed")
    with pytest.raises(ckptd.Error, match='cannot reach the remote "test:bucket/runs/job": .* no progress'):
        ckptd.Checkpointer(tmp_path / "new", **bucket.options(timeout="0.5s"))
    assert not (tmp_path / "new/run.json").exists()
    bucket.thaw()
    wait_for_upload(run)  # the daemon has not given up
    assert bucket.steps() == [1]


def test_a_remote_that_cannot_be_reached_is_an_error_and_never_an_older_or_a_new_run(run, bucket, tmp_path):
    persist_steps(run, [1], **bucket.options())
    persist_steps(tmp_path / "elsewhere", [2], **bucket.options())
    with ckptd.Checkpointer(run, **bucket.options()) as checkpointer:
        bucket.refuse(".")
        with pytest.raises(ckptd.Error, match="cannot reach the remote .* refused by the test"):
            checkpointer.restore()
        assert checkpointer.restore(step=1).source == "memory"
        for directory in (tmp_path / "elsewhere", tmp_path / "new"):
            with pytest.raises(ckptd.Error, match="cannot reach the remote"):
                ckptd.Checkpointer(directory, **bucket.options())
        bucket.refuse()
        restored = checkpointer.restore()
    assert restored.source == "remote"
    assert_holds(restored, 2)


def test_close_waits_for_as_long_as_a_capped_upload_advances(run, bucket):
    config = {"ring": {"timeout": "2s"}, "storage": {"compression": "off"}}
    checkpointer = ckptd.Checkpointer(run, **bucket.options(config, max_upload_rate="1MiB/s", timeout="3s"))
    started = time.monotonic()
    checkpointer.finish(1, state_at(1, 5 * MIB))
    assert time.monotonic() - started > 4
    assert bucket.steps() == [1]
    assert ckpt_json("runs", bucket.files.parent)[0]["state"] == "finished"


@pytest.mark.parametrize("ending", ["ckpt run", "SIGTERM"])
def test_a_preempted_jobs_last_snapshot_reaches_the_remote(run, bucket, start_daemon, start_trainer, ending):
    daemon = start_daemon()
    script = f"""
        checkpointer = ckptd.Checkpointer(run, **{bucket.options()!r})
        checkpointer.save(7, state_at(7))
        pause()
    """
    trainer = start_trainer(script, launcher=[BIN / "ckpt", "run", "--"] * (ending == "ckpt run"))
    trainer.next_report()
    ended = trainer.process if ending == "ckpt run" else daemon.process
    ended.terminate()
    assert ended.wait(60) == (128 + signal.SIGTERM if ending == "ckpt run" else 0)
    assert_holds(ckptd.load(bucket.files), 7)


def test_ckpt_run_fails_when_the_last_upload_does_and_a_stop_gives_it_up(run, bucket):
    bucket.refuse("^send")
    script = f"""import ckptd, os
checkpointer = ckptd.Checkpointer({str(run)!r}, **{bucket.options()!r})
checkpointer.save(7, {{}})
os._exit(0)"""
    result = ckpt("run", "--retry", "0.1s", "--", sys.executable, "-c", script, status=1)
    assert "refused by the test" in result.stderr
    assert "may not be on the remote" in result.stderr
    ckpt("stop")
    assert listed(run) == {7: "waiting"}


def test_any_checkpoint_that_only_the_remote_has_can_be_restored(run, bucket):
    options = bucket.options({"retention": {"keep_last": 1, "keep_best": {"metric": "error"}}}, keep_last=9)
    losses = {1: (3.0, 1.0), 2: (2.0, 0.5), 3: (1.0, 0.9), 4: (np.nan, 0.1)}
    with ckptd.Checkpointer(run, **options) as checkpointer:
        for step, (loss, error) in losses.items():
            checkpointer.save(
                step, state_at(step), metrics={"loss": loss, "error": error}, persist=True
            ).wait()
    lose_node(run)
    with ckptd.Checkpointer(run, **options) as checkpointer:
        for choice, step in (("best", 2), ("healthy", 3)):
            restored = checkpointer.restore(step=choice)
            assert restored.source == "remote"
            assert_holds(restored, step)
        into = state_at(9)
        assert checkpointer.restore(into, step=1, keys=["weights"]).source == "remote"
        assert_same(into, {**state_at(1), "step": 9})
        assert steps_in(run) == [1, 2, 3]
        with pytest.warns(match="unhealthy"):
            assert_holds(checkpointer.restore(step=checkpointer.latest()), 4)
        with pytest.raises(ckptd.Error, match="no checkpoint of that step"):
            checkpointer.restore(step=5)
    assert bucket.steps() == [1, 2, 3, 4]


def test_ranks_on_two_nodes_upload_once_and_resume_together(run, bucket, start_daemon, start_job, socket):
    sockets = [socket, socket.with_name("second.sock")]
    daemons = [start_daemon(socket=path) for path in sockets]
    script = sharded("""
    with ckptd.Checkpointer(run, **options) as checkpointer:
        state = {**state_at(0), "replica": noise(7, MIB)}
        restored = checkpointer.restore(state)
        step = restored.step + 1 if restored else 1
        exact = np.array_equal(state["w"].local, state_at(step - 1)["w"].local)
        report(source=restored and restored.source, exact=exact)
        checkpointer.save(step, {**state, **state_at(step)}, persist=True)
    """)
    start_job(2, script, sockets=sockets, options=bucket.options()).wait()
    packs = [file for file in bucket.take_files("send") if file.endswith(".pack")]
    assert sorted(packs) == sorted(pack.name for pack in run.glob("packs/*"))
    for daemon in daemons:
        daemon.kill()
    shutil.rmtree(run)
    first, _ = [start_daemon(socket=path) for path in sockets]
    bucket.hold(r"^copy .*\.pack")
    job = start_job(2, script, sockets=sockets, options=bucket.options())
    bucket.wait_for_call(r"^copy .*\.pack")
    time.sleep(1.2)  # rank 0 is told to ask again
    first.kill()  # and then has to ask another daemon
    bucket.hold()
    assert job.wait() == [{"source": "remote", "exact": True}] * 2
    assert bucket.steps() == [1, 2]
    assert_whole(bucket.files, 2, 2)


def test_rclone_reaches_a_directory_that_only_the_trainer_sees(run, bucket, start_daemon, start_trainer):
    """As that of a container, or as the system service has to. Its environment would also hide files."""
    flags = {"DRY_RUN": "true", "EXCLUDE": "*.pack", "MAX_AGE": "1ms", "PROGRESS": "true"}
    start_daemon(env=os.environ | {f"RCLONE_{name}": value for name, value in flags.items()})
    run.mkdir()
    script = f"""
        import shutil
        os.umask(0o027)
        run /= "-odd: *name"
        persist_steps(run, [1], **{bucket.options()!r})
        shutil.rmtree(run)
        with ckptd.Checkpointer(run, **{bucket.options()!r}) as checkpointer:
            restored = checkpointer.restore()
        assert_holds(restored, 1)
        report([restored.source, [pack.stat().st_mode & 0o777 for pack in run.glob("packs/*")]])
    """
    assert start_trainer(script, launcher=isolated(mounts=[run])).next_report() == ["remote", [0o640]]
    assert (bucket.steps(), list(run.iterdir())) == ([1], [])


def test_an_upload_under_way_is_finished_and_superseded_ones_are_skipped(run, bucket):
    bucket.hold(r"^send .*\.pack")
    with ckptd.Checkpointer(run, **bucket.options()) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, state_at(step))
            ckpt("persist")
            bucket.wait_for_call(r"^send .*\.pack")
        fourth = checkpointer.save(4, state_at(4), persist=True).wait()
        checkpointer.save(5, state_at(5), persist=True).wait()
        checkpointer._client.remove([fourth.path.name])  # as the integrations' own retention does
        checkpointer.flush()
        assert steps_in(run) == [1, 4, 5]
        bucket.hold()
    sent = [file for file in bucket.take_files("send") if file.endswith(".pack")]
    assert [int(file.split(".")[0].split("-")[1]) for file in sent] == [1, 5, 4]
    assert (steps_in(run), bucket.steps()) == ([5], [4, 5])


def test_systemd_hands_on_an_upload_even_after_the_ring_is_freed(run, bucket, socket, request):
    manager = Manager(socket)
    request.addfinalizer(manager.close)
    manager.config.write_text('daemon.ring_lifetime = "0.01s"')
    manager.start()
    bucket.refuse("^send")
    with pytest.raises(ckptd.Error, match="its upload failed"):
        persist_steps(run, [1], **bucket.options())
    wait_until(lambda: not manager.stored("slot"))
    manager.kill()
    bucket.refuse()
    manager.start()
    wait_until(lambda: not manager.stored())
    assert bucket.steps() == [1]


def test_the_c_abi_says_that_a_restore_came_from_the_remote(run, bucket):
    persist_steps(run, [1], **bucket.options())
    lose_node(run)
    source = bucket.folder / "resume.c"
    source.write_text(r"""
        #include <ckptd/ckptd.h>
        #include <stdio.h>
        int main(int argc, char** argv) {
          const ckptd_options options = {.size = sizeof options, .config = argv[2], .run_id = "job"};
          ckptd_restored got = {.size = sizeof got};
          ckptd_run* run;
          ckptd_state* state;
          if (ckptd_state_new(&state) || ckptd_open(argv[1], &options, &run)) return 1;
          if (ckptd_restore(run, state, NULL, &got)) return 2;
          printf("%d %d %d", (int)got.step, got.from_memory, got.from_remote);
          return ckptd_close(run);
        }
    """)
    program, library = source.with_suffix(""), BUILD / "lib"
    flags = [f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lckptd"]
    subprocess.run(["cc", source, "-o", program, *flags], check=True)
    assert subprocess.check_output([program, run, f'remote.url = "{bucket.url}"']) == b"1 0 1"
