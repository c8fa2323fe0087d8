"""Runs and checks each case, on a daemon of its own. Its arguments are a directory, and "text" or "json"."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from ckptd._core.errors import Error
from ckptd._core.programs import daemon_program
from ckptd._selftest import training
from ckptd._selftest.training import KILLED_IN_STEP, STEPS, Case

_T = TypeVar("_T")
# On the host, "device" is the same as "blocking".
_CAPTURE_MODES = {"cpu": ("blocking", "overlap"), "cuda": ("blocking", "overlap", "device")}
_PROCESSES = multiprocessing.get_context("forkserver")


def _in_new_process(function: Callable[..., _T], *arguments: object) -> _T:
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(function, *arguments).result()


def _find_fault(case: Case, found: dict[str, Any], expected: dict[int, str]) -> str | None:
    # A copy within the GPU may still have been draining.
    oldest = KILLED_IN_STEP - (2 if case.capture == "device" else 1)
    if found["source"] != "memory" or not oldest <= found["step"] < KILLED_IN_STEP:
        return f"killed in step {KILLED_IN_STEP}, it resumed step {found['step']} from {found['source']}"
    checks = {
        "the resumed state": (found["resumed"], found["step"]),
        "the state at the end of training": (found["trained"], STEPS),
        "the last checkpoint": (found["loaded"], STEPS),
    }
    faults = (what for what, (digest, step) in checks.items() if digest != expected[step])
    return next((f"{what} differs from that of an unbroken run" for what in faults), None)


def _run_case(case: Case, expected: dict[int, str]) -> dict[str, Any]:
    result: dict[str, Any] = {"device": case.device, "capture": case.capture}
    try:
        with contextlib.suppress(BrokenProcessPool):
            _in_new_process(training.train_until_killed, case)
        result["fault"] = _find_fault(case, _in_new_process(training.resume, case), expected)
        result |= _in_new_process(training.measure, case)
    except (Error, RuntimeError) as error:
        result["fault"] = result.get("fault") or str(error)
    finally:
        ckpt = Path(os.fsdecode(daemon_program()) or "ckptd").with_name("ckpt")
        subprocess.run([ckpt, "stop", "--force"], stdout=subprocess.DEVNULL, check=False)
    return result


def _describe(result: dict[str, Any]) -> str:
    name = f"{result['device']:<4} {result['capture']:<8}"
    if result["fault"]:
        return f"FAILED  {name}  {result['fault']}"
    return (
        f"ok      {name}  resumed bit for bit; a snapshot of {result['state_bytes'] / 1e6:.0f} MB "
        f"adds {1e3 * result['lost_seconds']:.1f} ms to a step of {1e3 * result['step_seconds']:.1f} ms"
    )


def _run_all(runs: Path, private: Path, show: Callable[[str], object]) -> list[dict[str, Any]]:
    # The user's own daemon, hooks and remote have no part in it.
    (private / "ckptd.toml").touch()
    os.environ.update(CKPTD_SOCKET=str(private / "socket"), CKPTD_CONFIG=str(private / "ckptd.toml"))
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
    _PROCESSES.set_forkserver_preload([training.__name__, "torch._dynamo"])  # as far as they exist
    devices, results = _in_new_process(training.devices), []
    for device in devices:
        expected = _in_new_process(training.train_unbroken, device)
        for capture in _CAPTURE_MODES[device] if training.has_torch() else ("blocking",):
            results.append(_run_case(Case(device, capture, runs / f"{device}-{capture}"), expected))
            show(_describe(results[-1]))
    if not training.has_torch():
        show("This Python has no PyTorch, so the state was plain bytes: tensors and GPUs were not tested.")
    elif "cuda" not in devices:
        show("PyTorch finds no GPU, so the CUDA paths were not tested.")
    return results


def main(directory: str, form: str) -> int:
    try:
        scratch = tempfile.TemporaryDirectory(prefix="ckptd-selftest-", dir=directory)
    except OSError as error:
        print(
            f"ckpt: cannot write to {directory!r}: {error.strerror}. Name another directory", file=sys.stderr
        )
        return 1
    with scratch as runs, tempfile.TemporaryDirectory() as private:
        results = _run_all(
            Path(runs).resolve(), Path(private), lambda line: form == "text" and print(line, flush=True)
        )
    if form == "json":
        print(json.dumps(results, indent=2))
    return 1 if any(result["fault"] for result in results) else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
