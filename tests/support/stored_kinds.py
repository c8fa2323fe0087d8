"""What tests/fixtures/python-2 holds: a value of each kind whose tag is new in format version 2."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import torch
from resuming import Holder, Scaled
from torch import nn


@jax.tree_util.register_pytree_node_class
class Layer:
    def __init__(self, weight, activation):
        self.weight, self.activation = weight, activation

    def tree_flatten(self):
        return [self.weight], self.activation

    @classmethod
    def tree_unflatten(cls, activation, children):
        return cls(children[0], activation)


def state_at(step):
    """The fixture has step 1. Nothing here depends on how a framework initializes or rounds."""
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    for index, parameter in enumerate(model.parameters()):
        nn.init.constant_(parameter, step + index)
        optimizer.state[parameter]["momentum_buffer"] = -parameter.detach()
    return {
        "model": model,
        "optimizer": optimizer,
        "holder": Holder(python=random.Random(step), numpy=np.random.Generator(np.random.PCG64(step))),
        "subclass": Scaled(torch.arange(4, dtype=torch.int8) + step, step + 0.5),
        "pytree": Layer(jnp.arange(3.0) + step, jnp.tanh),
    }
