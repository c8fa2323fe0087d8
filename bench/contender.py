"""Trials in a process of their own, which may have another Python, so that they can still take turns."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bench.harness import Trial

Trials = Mapping[str, "Trial"]
Setup = Callable[[], AbstractContextManager[Trials]]


@contextmanager
def elsewhere(setup: Setup, python: Path = Path(sys.executable)) -> Iterator[Trials]:
    """Enters `setup` in a new process, and yields stand-ins for the trials that it yields there."""
    ours, theirs = Pipe()
    command = [python, "-m", __name__, str(theirs.fileno())]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}

    def call(name: str) -> float:
        ours.send(name)
        return float(ours.recv())

    # What it prints must stay out of the report.
    with subprocess.Popen(command, pass_fds=[theirs.fileno()], stdout=sys.stderr, env=environment), ours:
        theirs.close()
        ours.send(setup)
        yield {name: partial(call, name) for name in ours.recv()}
        ours.send(None)


def _serve(parent: Connection) -> None:
    with parent.recv()() as trials:
        parent.send(list(trials))
        while name := parent.recv():
            parent.send(trials[name]())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
