"""Kills a training job, restarts it and feeds it a bad batch. It must end exactly like an undisturbed one.

usage: demo.py [REPORT.html]
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

STEPS = 80
KILL_AFTER_STEP = 47
BAD_STEP = 65
CKPT = Path(sys.executable).parent / "ckpt"

Event = dict[str, Any]


def train(directory: Path, *options: str, kill_after_step: int | None = None) -> list[Event]:
    """Runs train.py in a process of its own, and returns what it reported."""
    script = str(Path(__file__).with_name("train.py"))
    command = [sys.executable, script, str(directory), str(STEPS), str(BAD_STEP), *options]
    events = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout is not None
        for line in trainer.stdout:
            event = json.loads(line)
            events.append(event)
            if event["event"] == "resumed":
                print(f"   resumed at step {event['step']} from {event['source']}")
            elif event["event"] == "warning" and not event["text"].startswith("rolled back"):
                print(
                    textwrap.fill(
                        event["text"], 100, initial_indent="   warning: ", subsequent_indent=" " * 12
                    )
                )
            elif event["event"] == "rolled back":
                print(f"   rolled back to step {event['to']} from {event['source']}, to skip that batch")
            elif event["event"] == "step" and event["step"] == kill_after_step:
                trainer.kill()
                print(f"   step {event['step']:3}  SIGKILL")
            elif event["event"] == "step" and (event["step"] == 1 or event["step"] % 20 == 0):
                print(f"   step {event['step']:3}  loss {event['loss']:.6f}")
    if trainer.returncode != (-signal.SIGKILL if kill_after_step else 0):
        sys.exit(f"The trainer failed with status {trainer.returncode}.")
    return events


def demonstrate(directory: Path, page: Path) -> None:
    print(f"1. An undisturbed run: {STEPS} steps of a small transformer, saving every step.")
    *steps, unbroken = train(directory / "unbroken", "--skip")
    print("2. The same job, killed.")
    train(directory / "killed", kill_after_step=KILL_AFTER_STEP)
    print(f"3. The same command again. The batch of step {BAD_STEP} is noise, which the first run left out.")
    first, *events, restarted = train(directory / "killed")

    stall_ms = 1e3 * statistics.median(step["stall_s"] for step in steps if step.get("skipped") is False)
    torch_save_ms = 1e3 * statistics.median(unbroken["torch_save_s"])
    print(f"\nMedian stall per save: ckptd {stall_ms:.1f} ms, torch.save {torch_save_ms:.1f} ms (not synced)")
    print(f"SHA-256 of the weights, undisturbed: {unbroken['weights']}")
    print(f"SHA-256 of the weights, disturbed:   {restarted['weights']}")
    # A job that started over would reach the same weights, and prove nothing.
    if first["event"] != "resumed" or first["step"] < KILL_AFTER_STEP:
        sys.exit(f"FAILED: the job did not resume from step {KILL_AFTER_STEP}.")
    if [event["step"] for event in events if event["event"] == "rolled back"] != [BAD_STEP]:
        sys.exit(f"FAILED: the job did not roll back from step {BAD_STEP}, and from no other.")
    if restarted["weights"] != unbroken["weights"]:
        sys.exit("FAILED: the final weights differ.")
    print("The final weights are equal, bit for bit.")

    print("\n4. What happened, as `ckpt report` tells it.", flush=True)
    subprocess.run([CKPT, "report", directory / "killed", "--html", page], check=True)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ckptd-demo-") as directory:
        # The first trainer starts a daemon on this socket, apart from any other that you run.
        socket = Path(directory) / "socket"
        os.environ["CKPTD_SOCKET"] = str(socket)
        try:
            demonstrate(Path(directory), Path(sys.argv[1] if sys.argv[1:] else "demo-report.html"))
        finally:
            if socket.exists():
                subprocess.run([CKPT, "stop"], check=True)


if __name__ == "__main__":
    main()
