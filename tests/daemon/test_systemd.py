"""Socket activation, notification and the descriptor store."""

import os
import re
import shutil
import signal
import socket as sockets
import subprocess

import ckptd
import pytest
from manager import Manager
from monitoring import UNWRITABLE
from programs import BIN, ckpt, ckpt_json, run_status, wait_until
from sharded_states import all_waiting, assert_whole, sharded
from trainers import MIB, SLOW_DISK, assert_holds, persist_steps, state_at, steps_in

THREE_STEPS = """
    checkpointer = ckptd.Checkpointer(run, config={"retention": {"keep_last": 9}})
    checkpointer.restore()
    for step in (1, 2, 3):
        checkpointer.save(step, state_at(step))
    pause()
    checkpointer.save(4, state_at(4))
    pause()
    checkpointer.close()
"""


@pytest.fixture
def manager(socket):
    manager = Manager(socket)
    yield manager
    manager.close()


@pytest.fixture
def both_killed(manager, run, start_trainer):
    """Step 3 is in systemd's store, and nowhere else."""
    manager.start()
    trainer = start_trainer(THREE_STEPS)
    trainer.next_report()
    trainer.freeze()  # or it would queue its ring on the socket, for the next daemon
    manager.kill()
    trainer.kill()
    assert steps_in(run) == []


def assert_resumes_from_memory(run, step):
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore()
    assert restored.source == "memory"
    assert_holds(restored, step)


def test_the_first_trainer_activates_the_daemon_and_the_socket_outlives_it(run, socket):
    command = ["systemd-socket-activate", "--listen", socket, "--setenv", "CKPTD_CONFIG", BIN / "ckptd"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as service:
        try:
            assert b"Listening" in service.stderr.readline()
            persist_steps(run, [1])
            status = ckpt_json("status")
            assert (status["pid"], status["socket"]) == (service.pid, str(socket))
            assert not status["descriptor_store"]
            ckpt("stop")
            assert service.wait(60) == 0
        finally:
            service.kill()
    assert socket.is_socket()
    assert_holds(ckptd.load(run), 1)


def test_a_socket_that_the_daemon_cannot_serve_is_refused(socket):
    command = ["systemd-socket-activate", "--datagram", "--listen", socket, "--setenv", "CKPTD_CONFIG"]
    with subprocess.Popen([*command, BIN / "ckptd"], stderr=subprocess.PIPE, text=True) as service:
        try:
            assert "Listening" in service.stderr.readline()
            with sockets.socket(sockets.AF_UNIX, sockets.SOCK_DGRAM) as client:
                client.sendto(b"wake", str(socket))
            assert "a socket that the daemon cannot serve" in service.communicate(timeout=60)[1]
        finally:
            service.kill()
    socket.unlink()


def test_it_notifies_an_abstract_socket_and_ignores_what_was_meant_for_another_process(start_daemon):
    with sockets.socket(sockets.AF_UNIX, sockets.SOCK_DGRAM) as notify:
        notify.bind("")  # the kernel picks an abstract name
        notify.settimeout(60)
        inherited = {"LISTEN_PID": "1", "LISTEN_FDS": "9", "WATCHDOG_PID": "1", "WATCHDOG_USEC": "100000"}
        start_daemon(
            env={**os.environ, **inherited, "NOTIFY_SOCKET": "@" + notify.getsockname()[1:].decode()}
        )
        assert {notify.recv(4096)[:7] for _ in range(2)} == {b"READY=1", b"STATUS="}  # and no WATCHDOG=1


def test_a_daemon_started_by_hand_leaves_systemds_socket_alone(manager):
    assert (
        "another daemon" in subprocess.run([BIN / "ckptd"], capture_output=True, text=True, timeout=60).stderr
    )
    manager.start()
    assert ckpt_json("status")["pid"] == manager.process.pid


def test_a_daemon_that_a_client_starts_says_nothing_to_the_clients_manager(run, tmp_path, monkeypatch):
    with sockets.socket(sockets.AF_UNIX, sockets.SOCK_DGRAM | sockets.SOCK_NONBLOCK) as notify:
        notify.bind(str(tmp_path / "notify"))
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
        monkeypatch.setenv("FDSTORE", "64")
        persist_steps(run, [1])
        with pytest.raises(BlockingIOError):
            notify.recv(1)


def test_the_status_line_and_the_journal_follow_the_work(manager, run):
    manager.start()
    with ckptd.Checkpointer(run, run_id="a\n<3>b"):
        wait_until(lambda: manager.said("STATUS=1 running, 0 writing; rings hold"))
    lines = manager.journal.read_text().splitlines()
    assert all(line.startswith("<6>") for line in lines)
    assert any(line.startswith('<6>run "a\\x0a<3>b"') for line in lines)


def test_a_disk_that_hangs_does_not_trip_the_watchdog_and_does_not_extend_a_stop(manager, run):
    manager.start()
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, state_at(1)).wait()
    checkpointer.flush()
    # The next write reads this file, and opening a FIFO blocks until it has a writer.
    (attempt,) = run.glob("attempts/*/attempt.json")
    text = attempt.read_bytes()
    attempt.unlink()
    os.mkfifo(attempt)
    fifo = run / "fifo"
    os.link(attempt, fifo)
    checkpointer.save(2, state_at(2), persist=True)
    wait_until(lambda: run_status(run)["writing"])
    manager.process.terminate()
    wait_until(lambda: manager.said("STOPPING=1"))
    beats, extensions = len(manager.said("WATCHDOG=1")), manager.said("EXTEND")
    wait_until(lambda: len(manager.said("WATCHDOG=1")) > beats + 5)
    assert (manager.said("EXTEND"), steps_in(run)) == (extensions, [1])
    manager.kill()
    attempt.unlink()
    attempt.write_bytes(text)
    manager.start()
    checkpointer.close()
    assert_holds(ckptd.load(run), 2)


def test_a_stop_persists_first_and_asks_for_time_while_it_writes(manager, run, start_trainer):
    manager.start()
    trainer = start_trainer(f"""
        checkpointer = ckptd.Checkpointer(run, config={SLOW_DISK})
        checkpointer.save(1, state_at(1, 3 * MIB))
        pause()
    """)
    trainer.next_report()
    manager.process.terminate()
    assert manager.process.wait(60) == 0
    assert manager.said("STOPPING") == ["STOPPING=1"]
    assert len(manager.said("EXTEND_TIMEOUT_USEC=")) > 1
    assert_holds(ckptd.load(run), 1, 3 * MIB)


@pytest.mark.usefixtures("both_killed")
def test_when_trainer_and_daemon_both_die_the_next_trainer_resumes_from_memory(manager, run):
    manager.start()
    assert_resumes_from_memory(run, 3)


@pytest.mark.usefixtures("both_killed")
def test_the_next_daemon_persists_a_dead_trainers_snapshot_unaided(manager, run):
    for _ in range(3):
        manager.start()
        manager.kill()
    manager.start()
    wait_until(lambda: ckpt_json("runs", run)[0]["state"] == "crashed" and steps_in(run) == [3])
    assert_holds(ckptd.load(run), 3)
    ckpt("verify", run)
    assert len(manager.stored("note")) == 1


def test_a_live_trainer_keeps_its_run_and_ring_over_a_restart(manager, run, start_trainer):
    manager.config.write_text('daemon.ring_lifetime = "0.01s"')
    manager.start()
    trainer = start_trainer(THREE_STEPS)
    trainer.next_report()
    slots = manager.stored("slot")
    trainer.process.send_signal(signal.SIGSTOP)  # so that it cannot connect again yet
    manager.process.terminate()
    assert manager.process.wait(60) == 0
    manager.start()
    with pytest.raises(ckptd.Error, match="held by a live job"):
        ckptd.Checkpointer(run)
    assert set(slots) <= set(manager.stored("slot"))
    trainer.process.send_signal(signal.SIGCONT)
    trainer.go_on()
    trainer.next_report()
    trainer.go_on()
    assert trainer.process.wait(60) == 0
    assert_holds(ckptd.load(run), 4)


def test_a_snapshot_that_the_last_daemon_never_saw_is_recovered(manager, run, start_trainer):
    manager.start()
    trainer = start_trainer(THREE_STEPS)
    trainer.next_report()
    manager.process.send_signal(signal.SIGSTOP)
    trainer.go_on()
    trainer.kill_at_pause()
    manager.kill()
    manager.start()
    assert_resumes_from_memory(run, 4)


def test_a_trainer_that_dies_before_it_finds_the_next_daemon_is_noticed(manager, run, start_trainer):
    manager.start()
    trainer = start_trainer(THREE_STEPS)
    trainer.next_report()
    trainer.freeze()
    manager.kill()
    manager.start()
    assert run_status(run)["state"] == "running"
    trainer.kill()
    wait_until(lambda: steps_in(run) == [3])


def test_a_recovered_run_keeps_its_own_retention_and_umask(manager, run, start_trainer):
    manager.config.write_text("retention.keep_last = 1")
    manager.start()
    trainer = start_trainer("""
        os.umask(0o077)
        checkpointer = ckptd.Checkpointer(run, config={"retention": {"keep_last": 9}})
        for step in (1, 2, 3):
            checkpointer.save(step, state_at(step), persist=True).wait()
        checkpointer.save(4, state_at(4))
        pause()
    """)
    trainer.next_report()
    trainer.freeze()
    manager.kill()
    trainer.kill()
    manager.start()
    ckpt("persist")
    assert steps_in(run) == [1, 2, 3, 4]
    assert {path.stat().st_mode & 0o777 for path in run.rglob("*")} == {0o600, 0o700}


def test_the_store_stays_flat_and_a_freed_ring_leaves_it(manager, run):
    manager.start()
    for step in range(1, 6):
        persist_steps(run, [step], size=step * MIB)
    wait_until(lambda: run_status(run)["slots"] == 1)
    # That slot, and the few segments of its snapshot.
    wait_until(lambda: re.fullmatch("dirnot(slo){2,5}", "".join(name[:3] for name in manager.stored())))
    manager.kill()
    manager.config.write_text('daemon.ring_lifetime = "0.1s"')
    manager.start()
    wait_until(lambda: manager.stored() == [])
    assert ckpt_json("runs", run)[0]["state"] == "stopped"


@pytest.mark.usefixtures("both_killed")
def test_a_stored_ring_does_not_come_back_to_a_run_that_was_deleted(manager, run):
    shutil.rmtree(run)
    manager.config.write_text('daemon.ring_lifetime = "0.1s"')
    manager.start()
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore() is None
    wait_until(lambda: manager.stored() == [])
    assert steps_in(run) == []


@pytest.mark.usefixtures("both_killed")
def test_a_stored_ring_does_not_outrank_what_a_later_job_saved_elsewhere(
    manager, run, socket, start_daemon, monkeypatch
):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CKPTD_SOCKET", str(start_daemon(socket=socket.with_name("other.sock")).socket))
        persist_steps(run, [2])
    manager.start()
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 2)


DAMAGE = {
    "no directory": lambda name, fd: ("stray", fd) if name.startswith("dir") else (name, fd),
    "another release": lambda name, fd: (name.replace("note", "note99"), fd),
    "not a note": lambda name, fd: (name, os.memfd_create("empty") if name.startswith("note") else fd),
    "not a slot": lambda name, fd: (name, os.memfd_create("empty") if name.startswith("slot") else fd),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.usefixtures("both_killed")
def test_what_cannot_be_recovered_is_logged_and_leaves_the_store(manager, run, damage):
    manager.alter_store(lambda store: [DAMAGE[damage](*entry) for entry in store])
    manager.start()
    wait_until(lambda: manager.stored() == [])
    assert "<4>gave up a ring" in manager.journal.read_text()
    persist_steps(run, [5])
    assert steps_in(run) == [5]


def test_a_forced_stop_gives_the_stored_snapshot_up(manager, run, start_trainer):
    manager.start()
    start_trainer(UNWRITABLE).kill_at_pause()
    ckpt("stop", status=1)
    assert manager.stored("slot")
    ckpt("stop", "--force")
    assert (manager.process.wait(60), manager.stored()) == (1, [])


def test_a_full_store_is_logged_and_training_goes_on(manager, run):
    manager.start(capacity=2)
    persist_steps(run, [1])
    assert "Raise FileDescriptorStoreMax" in manager.journal.read_text()
    assert (steps_in(run), manager.stored()) == ([1], [])


@pytest.mark.usefixtures("both_killed")
def test_a_bad_config_at_a_restart_reaches_the_trainer_and_loses_no_ring(manager, run):
    manager.config.write_text("ring.slot = 2")
    manager.start()
    with pytest.raises(ckptd.Error, match="line 1: ring.slot is not a known key"):
        ckptd.Checkpointer(run)
    manager.config.write_text("")
    assert_resumes_from_memory(run, 3)


def test_the_rings_of_several_ranks_are_committed_together_and_restored(manager, run, start_job):
    manager.config.write_text("""hooks.on_commit = ["sh", "-c", "echo {step} >> announced"]""")
    manager.start()
    script = """
    checkpointer = ckptd.Checkpointer(run)
    for step in (1, 2, 3):
        checkpointer.save(step, state_at(step))
        dist.barrier()
    wait_for_kill()
    """
    job = start_job(2, sharded(script))
    all_waiting(job, [0, 1])
    held = [each["captured_step"] for each in ckpt_json("status")["runs"]]
    manager.kill()
    job.kill()
    assert (held, steps_in(run), len(manager.stored("dir"))) == ([3, 3], [], 1)
    manager.start()
    script = """
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore(state_at(0))
    report(resumed=[restored.step, restored.source])
    """
    assert [report["resumed"] for report in start_job(2, sharded(script)).wait()] == [[3, "memory"]] * 2
    assert_whole(run, 3, 2)
    wait_until(lambda: ckpt_json("status")["commands"] == [])
    assert (run / "announced").read_text().split().count("3") == 1
