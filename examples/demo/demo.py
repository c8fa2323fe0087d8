"""Kills a training job with SIGKILL, restarts it, and checks that it ends exactly like an unbroken one."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

STEPS = 80
KILL_AFTER_STEP = 47

Event = dict[str, Any]


def train(directory: Path, kill_after_step: int | None = None) -> list[Event]:
    """Runs train.py in a process of its own, and returns what it reported."""
    command = [sys.executable, str(Path(__file__).with_name("train.py")), str(directory), str(STEPS)]
    events = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout is not None
        for line in trainer.stdout:
            event = json.loads(line)
            events.append(event)
            if event["event"] == "resumed":
                print(f"   resumed at step {event['step']} from {event['source']}")
            elif event["event"] == "step" and event["step"] == kill_after_step:
                trainer.kill()
                print(f"   step {event['step']:3}  SIGKILL")
            elif event["event"] == "step" and (event["step"] == 1 or event["step"] % 20 == 0):
                print(f"   step {event['step']:3}  loss {event['loss']:.6f}")
    if trainer.returncode != (-signal.SIGKILL if kill_after_step else 0):
        sys.exit(f"The trainer failed with status {trainer.returncode}.")
    return events


def demonstrate(directory: Path) -> None:
    print(f"1. An unbroken run: {STEPS} steps of a small transformer, saving every step.")
    *steps, unbroken = train(directory / "unbroken")
    print("2. The same job, killed.")
    train(directory / "killed", kill_after_step=KILL_AFTER_STEP)
    print("3. The same command again.")
    first, *_, restarted = train(directory / "killed")

    stall_ms = 1e3 * statistics.median(step["stall_s"] for step in steps if not step["skipped"])
    torch_save_ms = 1e3 * statistics.median(unbroken["torch_save_s"])
    print(f"\nMedian stall per save: ckptd {stall_ms:.1f} ms, torch.save {torch_save_ms:.1f} ms (not synced)")
    print(f"SHA-256 of the weights, unbroken: {unbroken['weights']}")
    print(f"SHA-256 of the weights, resumed:  {restarted['weights']}")
    # A job that started over would reach the same weights, and prove nothing.
    if first["event"] != "resumed" or first["step"] < KILL_AFTER_STEP:
        sys.exit(f"FAILED: the job did not resume from step {KILL_AFTER_STEP}.")
    if restarted["weights"] != unbroken["weights"]:
        sys.exit("FAILED: the final weights differ.")
    print("The final weights are equal, bit for bit.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ckptd-demo-") as directory:
        # The first trainer starts a daemon on this socket, apart from any other that you run.
        socket = Path(directory) / "socket"
        os.environ["CKPTD_SOCKET"] = str(socket)
        try:
            demonstrate(Path(directory))
        finally:
            if socket.exists():
                subprocess.run([Path(sys.executable).parent / "ckpt", "stop"], check=True)


if __name__ == "__main__":
    main()
