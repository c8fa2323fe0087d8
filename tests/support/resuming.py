"""Resumes a state through torch.save and through ckptd, and small classes of the kinds that states hold."""

import copy
import io

import ckptd
import torch
from torch import nn
from torch.utils._pytree import tree_map_only


def is_stateful(value):
    return hasattr(type(value), "state_dict")


def through_torch_save(old, new):
    """As scripts do it: each object's state dict goes into the file, and each other value as it is."""
    file = io.BytesIO()
    torch.save({key: part.state_dict() if is_stateful(part) else part for key, part in old.items()}, file)
    file.seek(0)
    for key, part in torch.load(file, weights_only=False).items():
        if is_stateful(new[key]):
            new[key].load_state_dict(part)
        else:
            new[key] = part
    return new


def through_ckptd(checkpointer, old, new, **options):
    checkpointer.save(1, old)
    assert checkpointer.restore(new, **options).state is new
    return new


def resumed(run, old, new, **options):
    with ckptd.Checkpointer(run, fresh=True) as checkpointer:
        checkpointer.save(1, old)
    return ckptd.load(run, new, **options)


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def take_step(model, optimizer, width=4):
    optimizer.zero_grad()
    model(torch.linspace(-1, 1, 3 * width).reshape(3, width)).square().mean().backward()
    optimizer.step()


def frozen_copy(module):
    return copy.deepcopy(module.state_dict())


class Holder:
    """Hands out its attributes as they are, and takes them back so."""

    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return dict(self.parts)

    def load_state_dict(self, state):
        self.parts.clear()
        self.parts.update(state)


class Queue(nn.Module):
    """Its buffer grows with each input, and its loader makes room for what was saved."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()))
        self.register_buffer("seen", torch.empty(0))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach().mean()[None]])
        return x * self.gain + self.seen.sum()

    def _load_from_state_dict(self, state, prefix, *arguments):
        if prefix + "seen" in state:
            self.seen = torch.empty_like(state[prefix + "seen"])
        super()._load_from_state_dict(state, prefix, *arguments)


class Scaled(torch.Tensor):
    """A tensor subclass with a part of its value in its context."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def random(cls, *shape):
        return cls(torch.randint(-100, 100, shape, dtype=torch.int8), torch.rand(()).item())

    def dense(self):
        return self.codes * self.scale

    def __repr__(self):
        return f"Scaled({self.codes}, {self.scale})"

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, shape, stride):
        return Scaled(inner["codes"], scale)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        first = arguments[0]
        if operation is torch.ops.aten.detach.default:
            return Scaled(first.codes, first.scale)
        if operation is torch.ops.aten.copy_.default and isinstance(first, Scaled):
            first.codes.copy_(arguments[1].codes)
            first.scale = arguments[1].scale
            return first
        arguments, options = tree_map_only(Scaled, Scaled.dense, (arguments, options or {}))
        return operation(*arguments, **options)


class ScaledLinear(nn.Linear):
    def __init__(self, width=4):
        super().__init__(width, width)
        self.weight = nn.Parameter(Scaled.random(width, width), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.dense() / 100 + self.bias
