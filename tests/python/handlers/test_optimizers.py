"""Each parameter gets its own state back, or the restore says why not."""

import copy

import ckptd
import pytest
import torch
from resuming import mlp, resumed, take_step
from torch import nn
from trees import assert_same


class LowRank(torch.optim.Optimizer):
    """Nothing in its state has the shape of its parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["sketch"] = parameter.grad.flatten()[:2].clone()


def job(choose, kind=torch.optim.Adam, model=None, steps=0):
    model = model or mlp()
    optimizer = kind(choose(model))
    for _ in range(steps):
        take_step(model, optimizer)
    return {"model": model, "optimizer": optimizer}


def states(job):
    return {
        name: job["optimizer"].state.get(parameter) for name, parameter in job["model"].named_parameters()
    }


def first(model):
    return model[0].parameters()


def last(model):
    return model[2].parameters()


def everything(model):
    return list(model.parameters())


@pytest.mark.parametrize("steps", [0, 1])
def test_another_layers_state_is_a_mismatch(run, steps):
    new = job(last, steps=steps)
    before = copy.deepcopy(states(new))
    with pytest.raises(ckptd.StateMismatch, match='has no parameter "model.2.weight"'):
        resumed(run, job(first, steps=1), new)
    with pytest.warns(UserWarning, match="not restored"):
        ckptd.load(run, new, strict=False)
    assert_same(states(new), before)


def test_parameters_in_another_order_get_their_own_state(run):
    old = job(everything, steps=1)
    assert_same(states(resumed(run, old, job(lambda model: everything(model)[::-1])).state), states(old))


def test_a_parameter_in_another_group_is_a_mismatch(run):
    old = job(lambda model: [{"params": first(model)}, {"params": last(model)}], steps=1)
    with pytest.raises(ckptd.StateMismatch, match="in that group"):
        resumed(run, old, job(lambda model: [{"params": last(model)}, {"params": first(model)}]))


@pytest.mark.filterwarnings("ignore:parts of the state")
def test_a_lenient_restore_gives_each_parameter_that_both_have_its_own_state(run):
    old = job(last, steps=1)
    assert_same(states(resumed(run, old, job(everything), strict=False).state), states(old))

    old = job(everything, steps=1)
    model = nn.Sequential(nn.Linear(4, 4))
    model.add_module("head", nn.Linear(4, 4))
    new = states(resumed(run, old, job(everything, model=model), strict=False).state)
    assert new["head.weight"] is None
    assert_same(new["0.weight"], states(old)["0.weight"])


def test_a_model_under_another_key_keeps_its_optimizer(run):
    old, new = job(everything, steps=1), job(everything)
    resumed(run, old, {"net": new["model"], "optimizer": new["optimizer"]}, keys=["optimizer"])
    assert_same(states(new), states(old))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor, LowRank])
@pytest.mark.parametrize("parts", [("model", "optimizer"), ("optimizer",)])
def test_state_of_another_shape_is_a_mismatch(run, kind, parts):
    old, new = (job(everything, kind, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, n))) for n in (5, 7))
    take_step(**old)
    with pytest.raises(ckptd.StateMismatch, match=r"state for parameter .* shape \(5, 4\) .* but \(7, 4\)"):
        resumed(run, {part: old[part] for part in parts}, {part: new[part] for part in parts})
    with pytest.warns(UserWarning, match="not restored"):
        ckptd.load(run, {part: new[part] for part in parts}, strict=False)
    assert_same(states(new), states(old) | {"1.weight": None, "1.bias": None})
    take_step(**new)
    assert set(ckptd.load(run).state["optimizer"]) == {"state", "param_groups"}


def test_a_saved_state_dict_is_checked_against_an_optimizer_too(run):
    saved = job(everything, steps=1)["optimizer"].state_dict()
    with pytest.raises(ckptd.StateMismatch, match=r"parameter 0 with the shape \(4, 4\)"):
        resumed(run, saved, job(everything, model=mlp(5))["optimizer"])


def test_without_names_a_group_of_another_size_is_left_alone(run):
    old, new = job(everything, steps=1), job(last)
    with pytest.warns(UserWarning, match="4 items in the checkpoint but 2"):
        resumed(run, old["optimizer"], new["optimizer"], strict=False)
    assert not new["optimizer"].state
