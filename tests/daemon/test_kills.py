"""Real trainers and daemons, killed and frozen at random under load. CKPTD_KILLS sets how often."""

import json
import os
import random
import signal
import subprocess
import time

import ckptd
from programs import BIN, ckpt, ckpt_json, wait_until
from trainers import assert_holds, history

SIZE = 1 << 20
TRAINER = f"""
with ckptd.Checkpointer(run, config={{"policy": {{"every": 7}}}}) as checkpointer:
    resumed = checkpointer.restore()
    if resumed:
        assert_holds(resumed, resumed.step, {SIZE})
    step = resumed.step if resumed else 0
    report({{"resumed": step}})
    while True:
        step += 1
        saved = checkpointer.save(step, state_at(step, {SIZE}), persist=step % 5 == 0)
        if not saved.skipped:
            report({{"captured": step}})
        if step % 10 == 0:
            report({{"durable": saved.wait().step}})
"""


def serves_a_trainer_again(old_daemon):
    answer = subprocess.run([BIN / "ckpt", "status", "--json"], capture_output=True)
    status = json.loads(answer.stdout) if answer.returncode == 0 else {"pid": old_daemon}
    return status["pid"] != old_daemon and any(run["captures"] for run in status["runs"])


def test_random_kills_lose_nothing_acknowledged_and_restore_nothing_wrong(run, start_trainer):
    chance = random.Random(int(os.environ.get("CKPTD_SEED", "0")))
    told = {"captured": 0, "durable": 0}
    kills, wanted = 0, int(os.environ.get("CKPTD_KILLS", "20"))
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
    ckpt("stop")
    assert history(run)[-1].step >= max(told.values()) > 0
    for info in history(run):
        assert_holds(ckptd.load(run, step=info), info.step, SIZE)
    ckpt("verify", run)
    print(f"{kills} kills, up to step {told['durable']}")
