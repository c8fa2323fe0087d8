"""The tutorial and the README's example run as they are printed."""

import re
import signal
import subprocess
import sys

import ckptd
import manual
import pytest
from safetensors.numpy import load_file


def type_in(command, folder):
    """What a terminal would show."""
    result = subprocess.run(
        ["bash", "-c", f"exec {command}"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode == -signal.SIGKILL:
        return result.stdout + "Killed\n"
    assert result.returncode == 0, f"{command}\n{result.stdout}"
    return result.stdout.replace(str(folder), "/home/you")


def without_measurements(output):
    """Losses, sizes and times differ between machines, and so do the columns' widths. Steps do not."""
    output = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?|\d+\.\d+(e-\d+)?|[▁-█]+", "#", output)
    return [line.split() for line in output.splitlines()]


# What the README's example leaves to the reader. tests/packaging runs it with PyTorch, from the wheel.
SET_UP = """
import numpy
model, optimizer = {"weight": numpy.ones((1, 4))}, {"lr": 0.001}
def train_step():
    model["weight"] *= 1 - optimizer["lr"]
    return float(model["weight"].sum())
"""


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """For models this small, more threads only spin."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_the_tutorial_prints_what_it_shows(tmp_path):
    blocks = manual.blocks("docs/tutorial.md")
    manual.save_files(blocks, tmp_path)
    session = "".join(block.text for block in blocks if block.language == "console")
    printed = {}
    for entry in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, shown = entry.split("\n", 1)
        printed[command] = type_in(command, tmp_path)
        assert without_measurements(printed[command]) == without_measurements(shown), printed[command]

    # The losses match to the last digit, as it says.
    assert printed["python train.py"].splitlines()[1:] == printed["python plain.py"].splitlines()[1:]
    assert len(load_file(tmp_path / "model.safetensors")) == 4


def test_the_readme_example_trains_to_its_end(tmp_path):
    (example,) = [block.text for block in manual.blocks("README.md") if block.language == "python"]
    subprocess.run([sys.executable, "-c", SET_UP + example], cwd=tmp_path, check=True)
    assert ckptd.RunHistory(tmp_path / "runs/gpt2").latest().step == 10_000
    for command in manual.blocks("README.md", "Use it")[-1].text.splitlines():
        type_in(command, tmp_path)
    assert load_file(tmp_path / "gpt2.safetensors")["weight"] == pytest.approx(0.999**10_000)
