"""The disk's limits: direct I/O through io_uring, by fio's own clock, which leaves out its start-up."""

import json
import os
import subprocess
from pathlib import Path

FILE_NAME = "fio.data"


def write(directory: Path, size_bytes: int) -> float:
    """Seconds to write and sync a new file."""
    (directory / FILE_NAME).unlink(missing_ok=True)
    os.sync()
    return _fio(directory, size_bytes, "write", "--end_fsync=1")


def read(directory: Path, size_bytes: int) -> float:
    """Seconds to read what `write` left."""
    return _fio(directory, size_bytes, "read")


def _fio(directory: Path, size_bytes: int, direction: str, *options: str) -> float:
    command = ["fio", "--name=limit", f"--filename={FILE_NAME}", f"--size={size_bytes}", f"--rw={direction}"]
    command += ["--ioengine=io_uring", "--direct=1", "--bs=1M", "--iodepth=128", "--output-format=json"]
    output = subprocess.run([*command, *options], cwd=directory, check=True, stdout=subprocess.PIPE).stdout
    # fio rounds the size down to whole blocks, so scale by its rate.
    return size_bytes / float(json.loads(output)["jobs"][0][direction]["bw_bytes"])
