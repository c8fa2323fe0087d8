"""Modules, optimizers, generators and graphs, restored in place."""

import copy
import json
import random
import subprocess
import sys

import ckptd
import numpy as np
import pytest
import torch
from programs import ckpt, ckpt_json
from torch import nn
from trees import assert_same, store


def make_model(width=8):
    layers = {
        "embed": nn.Linear(4, width),
        "norm": nn.BatchNorm1d(width),
        "drop": nn.Dropout(),
        "lm_head": nn.Linear(width, 2),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def make_job(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "rng": ckptd.Rng(),
        "own": [
            torch.Generator().manual_seed(2**63 + seed),
            np.random.default_rng(seed),
            random.Random(seed),
        ],
        "losses": [],
    }


def train(job, steps):
    for _ in range(steps):
        noise = np.random.normal() + random.gauss(0, 1) + job["own"][1].random() + job["own"][2].random()
        loss = (
            job["model"](torch.randn(6, 4) + torch.rand(4, generator=job["own"][0]) + noise).square().mean()
        )
        job["optimizer"].zero_grad()
        job["scaler"].scale(loss).backward()
        job["scaler"].step(job["optimizer"])
        job["scaler"].update()
        job["scheduler"].step()
        job["losses"].append(loss.item())


def test_a_new_job_with_an_unstepped_optimizer_goes_on_as_if_unbroken(run):
    first = make_job(1)
    train(first, 3)
    store(run, first)
    train(first, 4)
    second = make_job(2)
    losses, address = second["losses"], second["model"].embed.weight.data_ptr()
    assert ckptd.load(run, second).state is second
    train(second, 4)
    assert losses == first["losses"]
    assert second["model"].embed.weight.data_ptr() == address
    for name in ("model", "optimizer", "scaler"):
        assert_same(second[name].state_dict(), first[name].state_dict())


def test_a_stepped_optimizer_is_filled_in_place(run):
    job = make_job(1)
    train(job, 1)
    store(run, job)
    saved = copy.deepcopy(job["optimizer"].state_dict())
    train(job, 1)
    addresses = [state["exp_avg"].data_ptr() for state in job["optimizer"].state.values()]
    ckptd.load(run, job)
    assert [state["exp_avg"].data_ptr() for state in job["optimizer"].state.values()] == addresses
    assert_same(job["optimizer"].state_dict(), saved)


def test_float32_moments_of_bfloat16_weights_are_not_rounded(run):
    weights = [nn.Parameter(torch.ones(9, dtype=torch.bfloat16)) for _ in range(2)]
    saved, fresh = (torch.optim.SGD([weight]) for weight in weights)
    saved.state[weights[0]]["momentum_buffer"] = torch.randn(9)
    store(run, saved)
    ckptd.load(run, fresh)
    assert_same(fresh.state_dict(), saved.state_dict())


class WithExtra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_takes_its_size_from_the_checkpoint(run):
    store(run, WithExtra(torch.arange(5000)))
    assert_same(ckptd.load(run, WithExtra(torch.arange(3))).state.extra, torch.arange(5000))


def test_restoring_in_place_makes_no_second_copy(run):
    store(run, nn.Linear(8192, 8192))
    program = f"""
import ckptd, resource, torch
model = torch.nn.Linear(8192, 8192)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
ckptd.load({str(run)!r}, model)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)"""
    growth_kib = int(subprocess.check_output([sys.executable, "-c", program]))
    assert growth_kib * 1024 < 8192 * 8192 * 4 / 2


def test_a_mismatch_lists_every_difference_and_changes_nothing(run):
    model = make_model()
    store(
        run,
        {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters()),
            "fine": torch.ones(2),
            "gone": 1,
            "n": 5,
        },
    )
    other = make_model()
    other.embed, other.lm_head = nn.Linear(5, 8), nn.Linear(8, 2, bias=False).double()
    into = {
        "model": other,
        "optimizer": torch.optim.SGD(other.parameters()),
        "fine": torch.zeros(2),
        "new": 1,
        "n": 0,
    }
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ckptd.StateMismatch) as raised:
        ckptd.load(run, into)
    assert sorted(raised.value.differences) == [
        '"gone" is in the checkpoint but not in the state',
        '"model/embed.weight" is float32(8, 4) in the checkpoint but float32(8, 5) in the state',
        '"model/lm_head.bias" is in the checkpoint but not in the state',
        '"model/lm_head.weight" is float32(2, 8) in the checkpoint but float64(2, 8) in the state',
        '"new" is in the state but not in the checkpoint',
        '"optimizer/model.lm_head.bias" is in the checkpoint but not in the state',
    ]
    assert_same(other.state_dict(), before)
    assert (into["fine"].tolist(), into["n"]) == ([0, 0], 0)

    with pytest.warns(UserWarning, match="not restored"):
        restored = ckptd.load(run, into, strict=False)
    assert restored.differences == raised.value.differences
    assert (into["fine"].tolist(), into["n"], into["new"], "gone" in into) == ([1, 1], 5, 1, False)
    assert_same([other.embed.weight.data, other.embed.bias], [before["embed.weight"], model.embed.bias])


def test_weights_tied_only_in_the_state_are_a_mismatch(run):
    store(run, {"a": torch.ones(2), "b": torch.zeros(2)})
    shared = torch.empty(2)
    with pytest.raises(ckptd.StateMismatch, match='"b" is tied to "a"'):
        ckptd.load(run, {"a": shared, "b": shared})


def test_keys_choose_a_part_and_read_only_its_chunks(run):
    model = make_model()
    store(
        run,
        {"model": model, "model2": torch.randn(2**20), "step": 3},
        config={"storage": {"compression": "off"}},
    )
    [pack] = (run / "packs").iterdir()
    with pack.open("r+b") as file:
        file.seek(2**21)
        file.write(b"damage within model2")
    assert list(ckptd.load(run, keys=["model/lm_head"]).state["model"]) == ["lm_head.weight", "lm_head.bias"]
    into = {"model": make_model(), "step": 0}
    embed = into["model"].embed.weight.clone()
    ckptd.load(run, into, keys=["model/lm_head"])
    assert torch.equal(into["model"].lm_head.weight, model.lm_head.weight)
    assert (torch.equal(into["model"].embed.weight, embed), into["step"]) == (True, 0)
    with pytest.raises(ckptd.Error, match='nothing at "model/lm"'):
        ckptd.load(run, keys=["model/lm"])
    with pytest.raises(ckptd.CorruptCheckpoint, match="model2"):
        ckptd.load(run)


def test_trainable_leaves_the_frozen_parameters_out(run):
    model, other = make_model(), make_model()
    for each in (model, other):
        each.embed.requires_grad_(False)
    model(torch.randn(5, 4))
    store(run, ckptd.Trainable(model))
    assert set(model.state_dict()) - set(ckptd.load(run).state) == {"embed.weight", "embed.bias"}
    ckptd.load(run, ckptd.Trainable(other))
    assert_same(other.norm.state_dict(), model.norm.state_dict())
    assert not torch.equal(other.embed.weight, model.embed.weight)


class Net(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.activation = activation
        self.fc = nn.Linear(4, 100_000)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.activation(self.fc(x)).sum() * self.scale


def test_an_exported_graph_runs_without_its_source_on_the_saved_weights(run):
    model, x = Net(), torch.ones(1, 4)
    state = {"model": model, "graph": ckptd.Graph(torch.export.export(model, (x,)))}
    with torch.no_grad():
        model.fc.weight.add_(1)
    store(run, state)
    restored = ckptd.load(run)
    assert restored.info.raw_bytes < 1.2 * sum(parameter.nbytes for parameter in model.parameters())
    with pytest.raises(ckptd.Error, match="allow_pickle"):
        restored.state["graph"].program()
    program = f"""
import ckptd, torch
print(ckptd.load({str(run)!r}).state["graph"].program(allow_pickle=True).module()(torch.ones(1, 4)).item())"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) == model(x).item()
    assert "relu = aten.relu.default(linear)" in ckpt("show", run, "--graph").stdout


@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda model: torch.export.export(model, (torch.ones(1, 4),))]
)
def test_restoring_into_a_changed_graph_says_what_changed(run, trace):
    store(run, {"graph": ckptd.Graph(trace(Net()))})
    assert ckptd.load(run, {"graph": ckptd.Graph(trace(Net()))}).differences == []
    with pytest.raises(ckptd.StateMismatch, match="(?s)lost the node relu.*new node tanh"):
        ckptd.load(run, {"graph": ckptd.Graph(trace(Net(torch.tanh)))})


def test_show_lists_the_tree_metrics_and_metadata(run):
    weight = torch.zeros(16, 32, dtype=torch.bfloat16)
    with ckptd.Checkpointer(run) as checkpointer:
        state = {"model": {"w": weight, "tied": weight}, "\x1b[2J": [1, 2]}
        checkpointer.save(7, state, metrics={"loss": torch.tensor(0.5)}, metadata={"note": "first"})
    text = " ".join(ckpt("show", run).stdout.split())
    for part in [
        "model/w bfloat16 (16, 32) 1.0 KiB cpu",
        "tied to model/w",
        "loss=0.5",
        '{"note":"first"}',
        "\\x1b[2J (1, 2)",
    ]:
        assert part in text
    shown = ckpt_json("show", run, 7)
    assert (shown["info"]["step"], shown["tree"][0]["shape"]) == (7, [16, 32])
    assert "no graph" in ckpt("show", run, "--graph", status=1).stderr


def test_run_output_refers_to_its_state_by_checkpoint(run):
    state = {"model": make_model(), "steps": 9}
    output = ckptd.Checkpointer(run).finish(9, state)
    assert (output.state, output.mesh) == (state, None)
    assert (
        output.checkpoint_path
        == output.history.latest().path
        == run / "checkpoints" / output.last_save_file_name
    )
    weight = state["model"].embed.weight
    assert (
        output.gather_fns["model/embed.weight"](weight)
        is output.shard_fns["model/embed.weight"](weight)
        is weight
    )
    assert ckptd.RunOutput.from_dict(output.to_dict()).to_dict() == output.to_dict()

    mesh = ckptd.DeviceMesh(("data",), (1,))
    text = output.replace(mesh=mesh).to_json()
    assert "state" not in json.loads(text)
    again = ckptd.RunOutput.from_json(text)
    assert (again.mesh, output.mesh, again.history) == (mesh, None, output.history)
    assert_same(again.state["model"], state["model"].state_dict())
    with pytest.raises(ckptd.Error, match="not the JSON of a RunOutput"):
        ckptd.RunOutput.from_json("{}")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_state_generators_and_metrics(run):
    state = {"w": torch.randn(3000, 500, device="cuda"), "rng": ckptd.Rng()}
    state["gaps"] = state["w"][::2, 1::3]
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state, metrics={"loss": torch.tensor(0.25, device="cuda")})
        saved, drawn = state["w"].clone(), torch.rand(4, device="cuda")
        state["w"].zero_()
        assert checkpointer.restore(state).info.metrics == {"loss": 0.25}
    assert_same([state["w"], torch.rand(4, device="cuda")], [saved, drawn])
    gaps = ckptd.load(run).state["gaps"]
    assert (gaps.is_cuda, torch.equal(gaps, state["gaps"])) == (True, True)


def test_weights_that_were_stored_apart_fill_a_tied_one_only_if_their_bits_agree(run):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"a": torch.ones(3), "b": step * torch.ones(3)}, persist=True)
    tied = torch.zeros(3)
    with pytest.raises(ckptd.StateMismatch, match='"b" is tied to "a"'):
        ckptd.load(run, {"a": tied, "b": tied}, step=2)
    ckptd.load(run, {"a": tied, "b": tied}, step=1)
    assert tied.tolist() == [1, 1, 1]
