"""Objects in a framework's checkpoint that ckptd would refuse, or bring back as something else.

They are stored as torch.save stores them, so torch.load's rules say which of them may be loaded.
"""

import copy
import io
import pickle
from typing import Any

import torch

from ckptd._core.errors import Error
from ckptd._handlers.kinds import mappings, omegaconf
from ckptd._handlers.registry import round_trips

_SAVED = "ckptd.torch_save"


class Encoded:
    """Stands for an object with a state dict that may hold anything. The arguments are as for `decode`."""

    def __init__(self, owner: Any, weights_only: bool | None, opt_in: str) -> None:
        self._owner, self._weights_only, self._opt_in = owner, weights_only, opt_in

    def state_dict(self) -> Any:
        return encode(self._owner.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self._owner.load_state_dict(decode(state, self._weights_only, self._opt_in))


def serialise(value: Any) -> io.BytesIO:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer


def wrap(serialised: io.BytesIO) -> dict[str, bytes]:
    """What a state holds in place of an object, given the output of torch.save."""
    return {_SAVED: serialised.getvalue()}


def unwrap(value: Any) -> io.BytesIO | None:
    """Undoes `wrap`. None for any other value."""
    return io.BytesIO(value[_SAVED]) if type(value) is dict and _SAVED in value else None


def encode(state: Any) -> Any:
    """A copy of the containers, in which every such object is wrapped. It shares the tensors."""
    done: dict[int, Any] = {}  # by id, so that a container that stands in many places is walked once

    def once(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = walk(value)
        return done[id(value)]

    def walk(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(once, value))
        if mappings.keeps_type(value) and all(map(round_trips, value)):
            encoded = copy.copy(value)
            for key, item in value.items():
                encoded[key] = once(item)
            return encoded
        if omegaconf.is_unstructured(value):
            return omegaconf.with_type(value)
        return value if round_trips(value) else wrap(serialise(value))

    return once(state)


def decode(tree: Any, weights_only: bool | None, opt_in: str, map_location: Any = None) -> Any:
    """Undoes `encode`, in place where it can. `opt_in` tells the user how to turn `weights_only` off."""

    def walk(value: Any, path: str) -> Any:
        if serialised := unwrap(value):
            try:
                return torch.load(serialised, map_location, weights_only=weights_only)
            except pickle.UnpicklingError as error:
                raise Error(
                    f'cannot load "{path[1:]}": it is pickled, and unpickling runs code. If you trust the '
                    f"checkpoint, {opt_in}, or allow its class with torch.serialization.add_safe_globals"
                ) from error
        if type(value) in (list, tuple):
            return type(value)(walk(item, f"{path}/{index}") for index, item in enumerate(value))
        if mappings.keeps_type(value):
            for key, item in value.items():
                value[key] = walk(item, f"{path}/{key}")
        return value

    return walk(tree, "")
