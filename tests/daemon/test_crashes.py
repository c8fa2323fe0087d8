"""The trainer or the daemon dies, and what was captured survives."""

import os
import signal
from pathlib import Path

import ckptd
import pytest
from programs import ckpt, ckpt_json, run_status, wait_until
from trainers import MIB, SLOW_DISK, assert_holds, history, state_at, steps_in

SEVEN_STEPS = """
    checkpointer = ckptd.Checkpointer(run)
    for step in range(1, 8):
        checkpointer.save(step, state_at(step, 3 * MIB))
    pause()
"""


def test_a_killed_trainer_resumes_at_its_last_save_from_memory(run, start_trainer):
    start_trainer(SEVEN_STEPS).kill_at_pause()
    state = state_at(0, 3 * MIB)
    weights = state["weights"]
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore(state)
    assert restored.source == "memory"
    assert restored.state["weights"] is weights
    assert_holds(restored, 7, 3 * MIB)


def test_with_the_daemon_stopped_too_it_resumes_at_the_same_step_from_disk(run, start_trainer):
    start_trainer(SEVEN_STEPS).kill_at_pause()
    assert ckpt_json("stop") == {"stopped": True}
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore()
    assert restored.source == "disk"
    assert_holds(restored, 7, 3 * MIB)
    ckpt("verify", run)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_daemon_persists_a_terminated_job_unaided(run, start_trainer, number):
    trainer = start_trainer(SEVEN_STEPS)
    trainer.next_report()
    assert history(run) == []
    trainer.process.send_signal(number)
    (info,) = wait_until(lambda: history(run))
    assert (info.reason, info.temporary) == ("emergency", True)
    assert_holds(ckptd.load(run), 7, 3 * MIB)


def test_a_terminated_daemon_first_persists_a_live_trainers_snapshot(run, start_daemon, start_trainer):
    daemon = start_daemon()
    start_trainer(SEVEN_STEPS).next_report()
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert_holds(ckptd.load(run), 7, 3 * MIB)


def test_trainers_killed_at_any_moment_resume_whole_and_leak_nothing(run, start_daemon, start_trainer):
    descriptors = Path(f"/proc/{start_daemon().process.pid}/fd")
    reached, held = 0, []
    for _ in range(8):
        resumed, reached_now = start_trainer("""
            checkpointer = ckptd.Checkpointer(run, config={"policy": {"every": 7}})
            restored = checkpointer.restore()
            first = restored.step if restored else 0
            if restored:
                assert_holds(restored, first)
            for step in range(first + 1, first + 100_000):
                if step == first + 20:
                    checkpointer.save(step, state_at(step), persist=True)
                    report([first, step])
                else:
                    checkpointer.save(step, state_at(step))
        """).kill_at_pause()
        assert resumed >= reached
        reached = reached_now
        wait_until(lambda: ckpt_json("runs", run)[0]["state"] == "crashed")
        held.append((len(os.listdir(descriptors)), ckpt_json("status")["memory_reserved"]))
    assert held[-1][0] <= held[0][0] + 3  # a connection or a lock may be on its way out
    assert held[-1][1] == held[0][1]
    ckpt("verify", run)


def test_a_restart_with_a_larger_state_leaves_the_write_under_way_intact(run, start_trainer):
    start_trainer("""
        checkpointer = ckptd.Checkpointer(run, config=SLOW_DISK)
        checkpointer.save(1, state_at(1, 4 * MIB), persist=True)
        pause()
    """).kill_at_pause()
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 1, 4 * MIB)
        checkpointer.save(2, state_at(2, 16 * MIB), persist=True)
    assert_holds(ckptd.load(run, step=1), 1, 4 * MIB)
    assert_holds(ckptd.load(run, step=2), 2, 16 * MIB)
    ckpt("verify", run)


def test_a_killed_daemons_successor_gets_the_ring_back(run, start_daemon, start_trainer):
    daemon = start_daemon()
    trainer = start_trainer(SEVEN_STEPS)
    trainer.next_report()
    daemon.kill()
    log = Path(f"{daemon.socket}.log")  # of the daemon that the trainer starts
    wait_until(lambda: log.exists() and "handed back" in log.read_text())
    trainer.kill()
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore()
    assert restored.source == "memory"
    assert_holds(restored, 7, 3 * MIB)


def test_a_write_that_its_daemon_did_not_live_to_finish_is_made_again(run, start_daemon):
    daemon = start_daemon()
    with ckptd.Checkpointer(run, config=SLOW_DISK) as checkpointer:
        save = checkpointer.save(1, state_at(1, 3 * MIB), persist=True)
        wait_until(lambda: list(run.glob("packs/*")))
        daemon.kill()
        assert save.wait().step == 1
        checkpointer.save(2, state_at(2))
    assert [(info.attempt, info.step) for info in history(run)] == [(1, 1), (1, 2)]
    assert_holds(ckptd.load(run, step=1), 1, 3 * MIB)
    assert ckpt_json("verify", run)["leftovers"] == []


def test_calls_on_a_frozen_daemon_raise_at_their_deadline(run, start_daemon):
    daemon = start_daemon()
    with ckptd.Checkpointer(run, config={"ring": {"timeout": "2s"}}) as checkpointer:
        checkpointer.save(1, state_at(1)).wait()
        daemon.freeze()
        try:
            save = checkpointer.save(2, state_at(2), persist=True)
            with pytest.raises(TimeoutError, match="step 2"):
                save.wait(timeout=0.1)
            with pytest.raises(ckptd.Error, match="no progress"):
                checkpointer.flush()
        finally:
            daemon.thaw()
        assert save.wait().step == 2
    assert_holds(ckptd.load(run), 2)


def test_a_trainer_goes_on_after_its_daemon_was_stopped(run):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        ckpt("stop")
        assert steps_in(run) == [1]
        assert checkpointer.save(2, state_at(2)).wait().attempt == 1
    assert_holds(ckptd.load(run), 2)


def test_workers_forked_during_saves_change_no_byte_and_do_not_hide_the_death(run, start_trainer):
    trainer = start_trainer("""
        import threading

        def fork_workers():
            while len(workers) < 20:
                if (pid := os.fork()) == 0:
                    sys.stdin.readline()  # it lives until the test ends
                    os._exit(0)
                workers.append(pid)

        workers, step = [], 0
        checkpointer = ckptd.Checkpointer(run, config={"policy": {"every": "off"}})
        states = [state_at(seed, 8 * MIB) for seed in range(2)]
        checkpointer.save(0, states[0])
        forking = threading.Thread(target=fork_workers)
        forking.start()
        while forking.is_alive():
            step += 1
            checkpointer.save(step, states[step % 2])
        pause([step, workers])
    """)
    step, workers = trainer.kill_at_pause()
    wait_until(lambda: steps_in(run) == [step])
    assert all(Path(f"/proc/{pid}/fd/0").exists() for pid in workers)
    with ckptd.Checkpointer(run) as checkpointer:
        weights = checkpointer.restore().state["weights"]
    assert (weights == state_at(step % 2, 8 * MIB)["weights"]).all()


def test_a_forked_childs_exit_releases_nothing(run, start_trainer):
    trainer = start_trainer("""
        with ckptd.Checkpointer(run) as checkpointer:
            checkpointer.save(1, state_at(1))
            if os.fork() == 0:
                try:
                    checkpointer.save(5, state_at(5))
                except ckptd.Error as error:
                    report(str(error))
                sys.exit()  # through the `with`, and every exit handler
            pause(os.wait()[1])
            checkpointer.save(2, state_at(2))
    """)
    assert "forked child" in trainer.next_report()
    assert trainer.next_report() == 0
    status = run_status(run)
    assert (status["state"], status["captured_step"], status["durable_step"]) == ("running", 1, None)
    trainer.go_on()
    assert trainer.process.wait(60) == 0
    assert_holds(ckptd.load(run), 2)


def test_a_script_that_ends_without_closing_leaves_its_last_step_durable(run, start_trainer):
    trainer = start_trainer("""
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1))
    """)
    assert trainer.process.wait(60) == 0
    assert [(info.step, info.reason) for info in history(run)] == [(1, "closing")]
