"""A daemon thread that is within a call changes nothing about how its process ends."""

import ckptd
import numpy as np
import pytest
from trainers import MIB, state_at

# The interpreter's teardown sleeps, so that every thread asks for the GIL while it is finalizing.
SCRIPT = """
import threading, time, types

class Slow:
    def state_dict(self):
        time.sleep(0.002)
        return {{"n": 1}}
    def load_state_dict(self, state):
        pass

class Teardown:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

def repeat(call, started):
    while True:
        {attempt}
        started.set()

checkpointer = ckptd.Checkpointer(run)
checkpointer.restore()
for call in [{calls}]:
    started = threading.Event()
    threading.Thread(target=repeat, args=(call, started), daemon=True).start()
    started.wait()
sys.modules["last"] = types.ModuleType("last")
sys.modules["last"].teardown = Teardown()
sys.exit(7)
"""
CALLS = {
    "without the GIL": "lambda: ckptd.load(run), ckptd.RunHistory(run).history",
    "in a handler": "lambda: ckptd.load(run, {'slow': Slow()}, keys=['slow'])",
    "in an error": "lambda: ckptd.load(run / 'missing')",
    "on an open run": "lambda: checkpointer.save(2, [Slow()]), checkpointer.flush, checkpointer.restore",
}


@pytest.mark.parametrize("where", CALLS)
def test_the_exit_status_is_the_scripts(run, start_trainer, capfd, where):
    many = [np.zeros(1) for _ in range(200)]
    ckptd.Checkpointer(run).finish(1, {**state_at(1, MIB), "slow": {"n": 1}, "many": many})
    attempt = "try: call()\n        except ckptd.Error: pass" if where == "in an error" else "call()"
    trainer = start_trainer(SCRIPT.format(calls=CALLS[where], attempt=attempt))
    assert trainer.process.wait(60) == 7
    assert "Traceback" not in capfd.readouterr().err
