"""What either language writes, the other reads. The C++ side is tests/support/interop.cpp."""

import random
import subprocess

import ckptd
import pytest
import torch
from programs import BUILD


def interop(*arguments):
    program = BUILD / "bin" / "ckptd_interop"
    assert program.exists(), "build the `release` CMake preset, or set CKPTD_BUILD_DIR to another build"
    result = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return [line.strip() for line in result.stdout.splitlines()]


def make_state(**options):
    model = torch.nn.Linear(3, 2)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options), "loader": b""}


def train(state, inputs):
    state["optimizer"].zero_grad()
    state["model"](inputs).square().sum().backward()
    state["optimizer"].step()
    return [parameter.tolist() for parameter in state["model"].parameters()]


def as_hex(tensor):
    return tensor.detach().numpy().tobytes().hex()


@pytest.fixture
def trained(run):
    torch.manual_seed(2**64 - 1)
    state = make_state(lr=0.25, weight_decay=0.125) | {"rng": ckptd.Rng(), "loader": b"\x00\xff" * 1000}
    for _ in range(3):
        train(state, torch.randn(3))
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(3, state, metrics={"loss": 0.5}, metadata={"writer": "Python"})
    return state


def test_torch_trains_on_from_what_cpp_wrote(run):
    def counting(like, first):
        return torch.arange(first, first + like.numel(), dtype=torch.float32).reshape(like.shape)

    expected = make_state(lr=0.25, betas=(0.5, 0.75), eps=1e-6, weight_decay=0.125)
    for parameter, (first, mean, square) in zip(
        expected["model"].parameters(), [(0, 20, 30), (10, 40, 50)], strict=True
    ):
        parameter.data = counting(parameter, first)
        expected["optimizer"].state[parameter] = {
            "step": torch.tensor(5.0),
            "exp_avg": counting(parameter, mean),
            "exp_avg_sq": counting(parameter, square),
        }

    interop("write", run)
    state = make_state()
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore(state)

    assert (restored.step, restored.info.metrics) == (5, {"loss": 0.5})
    assert restored.info.metadata == {"writer": "C++", "model_description": "linear"}
    assert state["loader"] == b"\x00\xff"
    assert train(state, torch.ones(3)) == train(expected, torch.ones(3))


def test_cpp_sorts_what_python_wrote_into_its_sections(run, trained):
    model, optimizer = trained["model"], trained["optimizer"]
    lines = interop("print", run)
    assert {
        f"tensor model/weight float32 {as_hex(model.weight)}",
        f"tensor model/bias float32 {as_hex(model.bias)}",
        "optimizer optimizer AdamW 0.25 3 0.125",
        f"moment 0 float32 {as_hex(optimizer.state[model.weight]['exp_avg'])}",
        f"moment 1 float32 {as_hex(optimizer.state[model.bias]['exp_avg'])}",
        f"generator rng/torch torch.cpu {2**64 - 1} {as_hex(torch.get_rng_state())}",
        f"custom loader {trained['loader'].hex()}",
        "user writer Python",
        f"metadata 3 0.5 {ckptd.load(run).info.checksum}",
    } <= set(lines)


def test_a_job_resumes_exactly_from_a_copy_that_cpp_made(run, trained, tmp_path):
    expected = (train(trained, torch.randn(3)), random.random())
    interop("copy", run, tmp_path / "copy")
    state = make_state() | {"rng": ckptd.Rng()}
    ckptd.load(tmp_path / "copy", state)
    assert (train(state, torch.randn(3)), random.random()) == expected
