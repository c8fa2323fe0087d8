"""One daemon's life, and how its clients wait for it."""

import os
import select
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import ckptd
import pytest
from programs import BIN, ckpt, ckpt_json, wait_until
from trainers import MIB, assert_holds, persist_steps, state_at, steps_in


def test_trainers_that_start_together_share_one_daemon(tmp_path, start_trainer):
    script = """
        seed = int(run.name)
        pause()
        with ckptd.Checkpointer(run, config={"policy": {"every": 5}}) as checkpointer:
            for step in range(seed + 1, seed + 21):
                checkpointer.save(step, state_at(step, MIB))
            pause()
    """
    trainers = {seed: start_trainer(script, run=tmp_path / str(seed)) for seed in range(0, 500, 100)}
    for trainer in trainers.values():
        trainer.next_report()
    for trainer in trainers.values():
        trainer.go_on()
    for trainer in trainers.values():
        trainer.next_report()
    served = {run["trainer_pid"] for run in ckpt_json("status")["runs"]}
    assert served == {trainer.process.pid for trainer in trainers.values()}
    for seed, trainer in trainers.items():
        trainer.go_on()
        assert trainer.process.wait(60) == 0
        assert steps_in(tmp_path / str(seed)) == [seed + 5, seed + 10, seed + 15, seed + 20]
        assert_holds(ckptd.load(tmp_path / str(seed)), seed + 20, MIB)


def test_a_run_on_a_slow_disk_does_not_hold_up_another(tmp_path, start_daemon, start_trainer):
    start_daemon()
    start_trainer(
        """
        checkpointer = ckptd.Checkpointer(run, config={"storage": {"max_write_rate": "100KiB/s"}})
        checkpointer.save(1, state_at(1, 16 * MIB), persist=True)
        pause()
        """,
        run=tmp_path / "slow",
    ).next_report()
    persist_steps(tmp_path / "quick", [1, 2])
    assert (steps_in(tmp_path / "slow"), steps_in(tmp_path / "quick")) == ([], [1, 2])


def test_load_beside_a_job_that_rotates_its_checkpoints_always_gets_a_whole_one(run):
    config = {"retention": {"keep_last": 1}}
    persist_steps(run, [0], config=config)
    seen = []
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(persist_steps, run, range(1, 80), config=config)
        while not job.done():
            restored = ckptd.load(run)
            assert_holds(restored, restored.step)
            seen.append(restored.step)
        job.result()
    assert seen == sorted(seen)
    assert len(set(seen)) > 1


WAITS = {
    "wait": lambda checkpointer: checkpointer.save(2, state_at(2)).wait(),
    "flush": lambda checkpointer: checkpointer.flush(),
    "save": lambda checkpointer: [checkpointer.save(n, state_at(n), persist=True) for n in range(2, 6)],
    "close": lambda checkpointer: checkpointer.close(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_a_wait_and_loses_nothing(run, start_daemon, wait):
    daemon = start_daemon()
    ctrl_c = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True)
        daemon.freeze()
        try:
            with pytest.raises(KeyboardInterrupt):
                ctrl_c.start()
                WAITS[wait](checkpointer)
        finally:
            ctrl_c.cancel()
            signal.signal(signal.SIGINT, before)
            daemon.thaw()
        if wait != "close":
            checkpointer.save(9, state_at(9), persist=True)
    wait_until(lambda: 1 in steps_in(run))
    assert_holds(ckptd.load(run, step=1), 1)


@pytest.mark.parametrize("wait", WAITS)
def test_other_threads_run_during_a_wait(run, start_daemon, wait):
    daemon = start_daemon()
    with ckptd.Checkpointer(run, config={"ring": {"timeout": "20s"}}) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True)
        daemon.freeze()
        # Only a Python thread can end the wait before its deadline.
        threading.Timer(0.2, daemon.thaw).start()
        WAITS[wait](checkpointer)
        assert 1 in steps_in(run)


def test_a_daemon_that_a_client_started_exits_when_idle_and_not_before(run, socket, tmp_path, monkeypatch):
    (tmp_path / "impatient.toml").write_text('[daemon]\nidle_exit = "0.3s"')
    monkeypatch.setenv("CKPTD_CONFIG", str(tmp_path / "impatient.toml"))
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        daemon = os.pidfd_open(ckpt_json("status")["pid"])
        assert select.select([daemon], [], [], 0.8)[0] == []
    assert select.select([daemon], [], [], 60)[0] == [daemon]
    os.close(daemon)
    assert not socket.exists()
    assert_holds(ckptd.load(run), 1)


def test_a_daemon_that_a_client_started_keeps_none_of_its_pipes_open(start_trainer):
    trainer = start_trainer("""
        os.set_inheritable(os.dup(1), True)
        persist_steps(run, [1])
    """)
    assert trainer.process.wait(60) == 0
    assert select.select([trainer.process.stdout], [], [], 60)[0]
    assert trainer.process.stdout.read() == ""
    ckpt("status")


def test_a_second_daemon_on_one_socket_is_refused(start_daemon):
    first = start_daemon()
    second = subprocess.run([BIN / "ckptd"], capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert "another daemon" in second.stderr
    assert ckpt_json("status")["pid"] == first.process.pid


def test_a_runs_config_overrides_the_daemons_key_by_key(run, start_daemon):
    start_daemon("[policy]\nevery = 2\n[retention]\nkeep_last = 1")
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 2}}) as checkpointer:
        for step in range(1, 9):
            checkpointer.save(step, state_at(step))
    assert steps_in(run) == [6, 8]
