"""Calls a module's functions in processes that may die. They are forked from one that has imported it."""

import importlib
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import time
import traceback

_DEADLINE_S = 600
_GRACE_S = 60


class Forks:
    def __init__(self, module, **environment):
        self._calls = itertools.count()
        self._server = subprocess.Popen(
            [sys.executable, __file__, module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **environment},
        )

    def call(self, folder, function, arguments, status=0, environments=({},)):
        """Runs a process for each environment, on the test's daemon. Returns what they printed."""
        log = folder / f"log-{next(self._calls)}"
        own = {name: os.environ[name] for name in ("CKPTD_SOCKET", "CKPTD_CONFIG", "PATH")}
        request = [log, function, arguments, [{**own, **each} for each in environments]]
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        assert json.loads(self._server.stdout.readline()) == [status] * len(environments), log.read_text()
        return log.read_text()

    def close(self):
        self._server.communicate()


def _child(module, log, function, arguments, environment):
    status = 1
    try:
        signal.alarm(_DEADLINE_S)
        os.environ.update(environment)
        with open(log, "a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        getattr(module, function)(**arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _statuses(children):
    """Once one has raised, those that wait for it in vain are ended."""
    statuses, deadline = {}, math.inf
    while len(statuses) < len(children):
        child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            statuses[child] = os.waitstatus_to_exitcode(status)
            deadline = min(deadline, time.monotonic() + _GRACE_S) if statuses[child] == 1 else deadline
            continue
        for child in set(children) - statuses.keys() if time.monotonic() > deadline else ():
            os.kill(child, signal.SIGKILL)
        time.sleep(0.01)
    return [statuses[child] for child in children]


def _serve(name):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module = importlib.import_module(name)
    for line in sys.stdin:
        log, function, arguments, environments = json.loads(line)
        children = [os.fork() or _child(module, log, function, arguments, each) for each in environments]
        print(json.dumps(_statuses(children)), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
