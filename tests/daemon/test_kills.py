"""Real trainers and daemons, killed and frozen at random under load. CKPTD_KILLS sets how often."""

import inspect
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import ckptd
import pytest
from programs import BIN, ckpt, ckpt_json, wait_until
from trainers import assert_same, history, noise, state_at

SIZE = 1 << 20
BUDGETS = {"ring": "64MiB", "one slot": "3500KiB", "streaming": "1MiB"}


def whole_state(step):
    """Half of it changes only now and then."""
    return {**state_at(step, SIZE), "steady": noise(step // 40, SIZE)}


TRAINER = f"""
import warnings
warnings.simplefilter("ignore")
SIZE = {SIZE}
{inspect.getsource(whole_state)}
with ckptd.Checkpointer(run, config={{"policy": {{"every": 7}}}}) as checkpointer:
    resumed = checkpointer.restore()
    if resumed:
        assert_same(resumed.state, whole_state(resumed.step))
    step = resumed.step if resumed else 0
    report({{"resumed": step}})
    while True:
        step += 1
        saved = checkpointer.save(step, whole_state(step), persist=step % 5 == 0)
        if not saved.skipped:
            report({{"captured": step}})
        if step % 10 == 0:
            report({{"durable": saved.wait().step}})
"""


def serves_a_trainer_again(old_daemon):
    answer = subprocess.run([BIN / "ckpt", "status", "--json"], capture_output=True)
    status = json.loads(answer.stdout) if answer.returncode == 0 else {"pid": old_daemon}
    return status["pid"] != old_daemon and any(run["captures"] for run in status["runs"])


@pytest.mark.parametrize("mode", BUDGETS)
def test_random_kills_lose_nothing_acknowledged_and_restore_nothing_wrong(run, start_trainer, socket, mode):
    settings = f'[daemon]\nmemory_budget = "{BUDGETS[mode]}"\nring_lifetime = "2s"'
    (socket.parent / "empty.toml").write_text(settings)
    chance = random.Random(int(os.environ.get("CKPTD_SEED", "0")))
    told = {"captured": 0, "durable": 0}
    kills, wanted = 0, int(os.environ.get("CKPTD_KILLS", "14"))
    while kills < wanted:
        trainer = start_trainer(TRAINER)
        resumed = trainer.next_report()["resumed"]
        assert resumed >= max(told.values())
        told["captured"] = resumed
        daemon = ckpt_json("status")["pid"]
        time.sleep(chance.random() / 10)
        fault = chance.choice(["trainer", "daemon first", "both", "freeze daemon", "freeze trainer"])
        if fault.startswith("freeze"):
            frozen = daemon if fault == "freeze daemon" else trainer.process.pid
            os.kill(frozen, signal.SIGSTOP)
            time.sleep(chance.random() / 20)
            if fault == "freeze daemon":
                trainer.kill()
                os.kill(frozen, signal.SIGCONT)
        elif fault != "trainer":
            os.kill(daemon, signal.SIGKILL)
            kills += 1
        if fault == "daemon first":  # the trainer starts the next, and hands it the ring
            wait_until(lambda old=daemon: serves_a_trainer_again(old))
            time.sleep(chance.random() / 20)
        trainer.kill()
        kills += 1
        with trainer.process.stdin, trainer.process.stdout as lines:
            for line in lines:
                told.update(json.loads(line) if line.endswith("\n") else {})
        if fault == "both":
            told["captured"] = 0  # the ring went with them
    with ckptd.Checkpointer(run):  # it starts a daemon, if the last was killed
        pass
    wait_until(lambda: ckpt_json("status")["memory_reserved"] == 0)
    descriptors = Path(f"/proc/{ckpt_json('status')['pid']}/fd")
    wait_until(lambda: not any("ckptd-slot" in os.path.realpath(link) for link in descriptors.iterdir()))
    ckpt("stop")
    assert history(run)[-1].step >= max(told.values()) > 0
    for info in history(run):
        assert_same(ckptd.load(run, step=info).state, whole_state(info.step))
    ckpt("verify", run)
    print(f"{kills} kills, up to step {told['durable']}")
