"""Random states of all kinds, nested in each other, resume through ckptd as they do through torch.save."""

import dataclasses
import random
from collections import OrderedDict, namedtuple

import ckptd
import jax
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from resuming import Holder, Queue, Scaled, ScaledLinear, take_step, through_ckptd, through_torch_save
from torch import nn
from trees import assert_same

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    first: object
    second: object


@jax.tree_util.register_pytree_node_class
class Tree:
    def __init__(self, *children):
        self.children = children

    def tree_flatten(self):
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Learner:
    """A model, its optimizer and its scheduler, whose state dict holds the scheduler itself."""

    def __init__(self, form):
        layers = [lambda: nn.Linear(4, 4), lambda: nn.LazyLinear(4), nn.LazyBatchNorm1d, Queue, ScaledLinear]
        wrappers = [lambda layer: layer, lambda layer: torch.compile(layer, backend="eager"), nn.DataParallel]
        self.model = nn.Sequential(*(form.choice(wrappers)(form.choice(layers)()) for _ in range(3)))
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        kind = form.choice([torch.optim.AdamW, torch.optim.Adafactor, torch.optim.RMSprop, torch.optim.NAdam])
        self.optimizer = kind(trained)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.hands_out_objects = form.random() < 0.5

    def step(self):
        take_step(self.model, self.optimizer)
        self.scheduler.step()

    def state_dict(self):
        parts = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return parts | {
            "scheduler": self.scheduler if self.hands_out_objects else self.scheduler.state_dict()
        }

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        scheduler = state["scheduler"]
        self.scheduler.load_state_dict(scheduler.state_dict() if self.hands_out_objects else scheduler)


def config(n):
    made = OmegaConf.create({"n": n, "same": "${n}", "list": [n, {"deep": n}]})
    OmegaConf.set_struct(made, True)
    return made


def random_value(form, depth):
    """`form` decides the structure, and the global generator the values."""
    n = torch.randint(10**6, ()).item()
    if depth == 0 or form.random() < 0.2:
        leaves = [
            lambda: n,
            lambda: torch.randn(3),
            lambda: Scaled.random(2, 3),
            lambda: np.random.default_rng(n),
            lambda: random.Random(n),
            lambda: torch.Generator().manual_seed(n),
            lambda: config(n),
            lambda: config(n).list,
            lambda: nn.BatchNorm1d(2).state_dict(),
            lambda: Queue(),
        ]
        return form.choice(leaves)()
    a, b = random_value(form, depth - 1), random_value(form, depth - 1)
    containers = [
        [a, b],
        (a, b),
        {"a": a, "b.c": b},
        OrderedDict(z=a, y=b),
        Pair(a, b),
        Box(a, b),
        Tree(a, b),
    ]
    return form.choice([*containers, Holder(a=a, b=b)])


def random_job(seed, values):
    form = random.Random(seed)
    torch.manual_seed(values)
    learner = Learner(form)
    parts = {"learner": learner} if form.random() < 0.5 else dict(list(vars(learner).items())[:3])
    return learner, parts | {"values": random_value(form, 3), "held": Holder(inner=random_value(form, 3))}


def advance(value):
    """Uses each object once, and returns all that can be seen of it."""
    kind = type(value).__name__
    if isinstance(value, torch.Generator):
        return torch.rand(2, generator=value)
    if isinstance(value, np.random.Generator | random.Random):
        return kind, value.random()
    if isinstance(value, Queue):
        return value(torch.ones(2)).detach(), value.seen
    if isinstance(value, Scaled):
        return value.codes, value.scale
    if OmegaConf.is_config(value):
        return kind, OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Holder | Box | Tree):
        return kind, advance(vars(value))
    if isinstance(value, dict):
        return kind, getattr(value, "_metadata", None), [(key, advance(item)) for key, item in value.items()]
    return (kind, list(map(advance, value))) if isinstance(value, list | tuple) else value


def go_on(learner, state):
    seen = []
    for _ in range(2):
        learner.step()
        seen.append(advance([state["values"], state["held"]]))
    return (
        seen,
        advance(learner.model.state_dict()),
        learner.optimizer.state_dict(),
        learner.scheduler.state_dict(),
    )


@pytest.mark.filterwarnings("ignore:.*torch.compile")
def test_a_resume_through_ckptd_goes_on_as_one_through_torch_save(run):
    with ckptd.Checkpointer(run) as checkpointer, torch.compiler.set_stance("force_eager"):
        for seed in range(80):
            old = random_job(seed, 0)
            go_on(*old)
            stock, ours = random_job(seed, 1), random_job(seed, 2)
            if seed % 3 == 0:
                go_on(*ours)
            through_torch_save(old[1], stock[1])
            through_ckptd(checkpointer, old[1], ours[1])
            assert_same(go_on(*ours), go_on(*stock), f"seed {seed}")
