"""Objects within a state dict, and containers that resist being filled."""

import dataclasses
import random
import types
from collections import defaultdict, namedtuple

import ckptd
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from resuming import Holder, mlp, resumed, take_step
from torch.fx.immutable_collections import immutable_dict, immutable_list
from trees import assert_same, round_trip, store

GENERATORS = {
    "python": (random.Random, lambda each: each.gauss(0, 1)),
    "numpy": (np.random.default_rng, lambda each: each.random()),
    "philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda each: each.random()),
    "legacy": (np.random.RandomState, lambda each: each.normal()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda each: torch.rand((), generator=each).item(),
    ),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_comes_back_as_one_whatever_the_target_has(run, kind):
    make, draw = GENERATORS[kind]
    old = make(0)
    draw(old)
    store(run, Holder(rng=[old]))
    expected = draw(old)
    for own in (make(1), None, np.random.default_rng(2), random.Random(3)):
        (new,) = ckptd.load(run, Holder(rng=[own])).state.parts["rng"]
        assert (type(new), draw(new)) == (type(old), expected)
    assert draw(ckptd.load(run).state["rng"][0]) == expected


def test_the_global_generators_stay_records_in_a_new_tree(run):
    assert round_trip(run, ckptd.Rng())[0] == ckptd.Rng().state_dict()


def test_objects_within_a_state_dict_are_filled_in_place(run):
    def make(steps):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        inner = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(steps):
            take_step(model, optimizer)
            inner.step()
        return Holder(
            model=model, parts={"optimizer": optimizer, "after": (inner,)}, gone=None if steps else inner
        )

    old, new = make(2), make(0)
    inner = new.parts["gone"]
    resumed(run, old, new)
    assert (new.parts["parts"]["after"], inner.last_epoch, new.parts["gone"]) == ((inner,), 2, None)
    assert_same(new.parts["model"].state_dict(), old.parts["model"].state_dict())
    assert_same(new.parts["parts"]["optimizer"].state_dict(), old.parts["parts"]["optimizer"].state_dict())


def test_a_loader_may_clear_its_own_containers_first(run):
    class Log(Holder):
        def load_state_dict(self, state):
            self.parts["lines"].clear()
            self.parts["lines"].extend(state["lines"])

    assert resumed(run, Log(lines=[1, 2]), Log(lines=[0])).state.parts == {"lines": [1, 2]}


def test_types_that_a_checkpoint_does_not_record_come_from_the_target(run):
    class Attributes(dict):
        pass

    class Pair(tuple):
        pass

    class Marked(torch.Tensor):
        pass

    local = dataclasses.make_dataclass("Local", ["n"])
    point = namedtuple("Local2", "n")

    def make(n):
        marked = torch.full((2,), n).as_subclass(Marked)
        return [Attributes(n=n), Pair([n]), local(n), point(n), defaultdict(lambda: 7, n=n), marked]

    old = make(1)
    assert_same(resumed(run, Holder(all=old), Holder(all=make(0))).state.parts["all"], old)
    assert_same(resumed(run, old, make(0)).state, old)


class Sealed(dict):
    """It takes new values for its keys, and nothing else."""

    def __init__(self, n, *, size):
        super().__init__(n=n, size=size)

    def __delitem__(self, key):
        raise KeyError("sealed")

    def clear(self):
        raise KeyError("sealed")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Sealed(n, size=2),
        lambda n: immutable_dict(n=n),
        lambda n: immutable_list([n]),
        lambda n: types.MappingProxyType({"n": n}),
    ],
)
def test_locked_containers_are_filled_or_replaced(run, make):
    assert_same(resumed(run, {"x": make(1)}, {"x": make(0)}).state["x"], make(1))
    assert_same(resumed(run, Holder(x=make(1)), Holder(x=make(0))).state.parts["x"], make(1))


def test_a_mapping_that_cannot_take_the_saved_keys_gives_way_to_a_dict(run):
    with pytest.warns(UserWarning, match="Sealed can be neither changed nor made anew"):
        assert resumed(run, {"x": {"other": 1}}, {"x": Sealed(0, size=2)}).state == {"x": {"other": 1}}


def locked(values):
    config = OmegaConf.create(values)
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


def test_a_locked_config_is_filled_in_place_and_stays_locked(run):
    common = {"follows": "${model.width}", "missing": "???", "later": "${unknown:x}", "text": r"\${no}"}
    old = locked({"fixed": 8, "model": {"width": 16, "new": [1, {"a": 2}]}, "betas": [0.1], **common})
    new = locked({"fixed": "${model.width}", "model": {"width": 8, "gone": 1}, "betas": [1, 2], **common})
    model = new.model
    assert resumed(run, {"config": old}, {"config": new}).state["config"] is new
    assert OmegaConf.to_container(new) == OmegaConf.to_container(old) and new.model is model
    assert OmegaConf.is_struct(new) and OmegaConf.is_readonly(new.model)
    stored = ckptd.load(run).state["config"]
    assert (type(stored), stored["follows"], stored["betas"], stored["text"]) == (dict, 16, [0.1], "${no}")


def test_a_config_whose_schema_forbids_the_saved_values_is_replaced(run):
    schema = dataclasses.make_dataclass("Schema", [("width", int, 1)])
    into = {"config": OmegaConf.structured(schema)}
    assert resumed(run, {"config": {"width": "wide"}}, into).state["config"].width == "wide"


def test_a_configs_list_within_an_optimizer_leaves_the_config_alone(run):
    old, config = locked({"betas": [0.5, 0.6]}), locked({"betas": [0.7, 0.8]})
    optimizers = [
        torch.optim.SGD([{"params": mlp().parameters(), "betas": each.betas}]) for each in (old, config)
    ]
    assert resumed(run, *optimizers).state.param_groups[0]["betas"] == old.betas
    assert config.betas == [0.7, 0.8]
