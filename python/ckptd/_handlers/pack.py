"""Translates the objects that the native code does not know into those that it does."""

import functools
from collections.abc import Callable
from typing import Any

from ckptd._core.nodes import Loaded
from ckptd._core.shards import DeviceMesh
from ckptd._handlers import registry
from ckptd._handlers.base import ParameterNames
from ckptd._handlers.kinds import modules


class Packer:
    """Serves one walk of the native code over one state. `base.Packing` explains its attributes.

    With `target`, it describes the state that a restore is to fill, and not what to save.
    """

    def __init__(self, root: Any, *, allow_pickle: bool, target: bool, among_ranks: bool = False) -> None:
        self.root = root
        self._target = target
        self.allow_pickle = allow_pickle
        self.among_ranks = among_ranks
        self.mesh: DeviceMesh | None = None
        self.stand_ins: dict[int, Callable[[Loaded], Any]] = {}
        self.state_dicts: dict[int, tuple[Any, Any]] = {}
        self.growth_bytes = 0
        self.guard: Any = None  # the caller's `Watcher`, of which the native code reads more

    def __call__(self, value: Any, is_key: bool) -> object:
        handler = registry.for_value(value)
        # A target's keys are compared with the stored ones, so they are packed as for a save.
        return handler.describe(value, self) if self._target and not is_key else handler.pack(value, self)

    @functools.cached_property
    def parameter_names(self) -> ParameterNames:
        return modules.parameter_names(self.root)

    def has_mesh_of(self, axes: int) -> bool:
        return self.mesh is not None and len(self.mesh.axis_sizes) >= axes
