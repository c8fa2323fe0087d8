"""A ZeRO optimizer's partitions, stored as boxes of each parameter's master weights and moments."""

from collections.abc import Mapping
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import imported, is_torch
from ckptd._core.nodes import EXACT, LIKE, OPEN, Node
from ckptd._core.shards import PerRank, Shard
from ckptd._handlers import zero
from ckptd._handlers.base import Packing


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if is_torch(value, "Tensor") else not isinstance(value, Shard | list)


def _boxes(restored: Any) -> list[Any]:
    parts = restored if isinstance(restored, list) else [restored]
    return [part.local if isinstance(part, Shard) else part for part in parts]


class ZeroState:
    """`names` has each parameter's name by its id."""

    def __init__(self, optimizer: Any, names: Mapping[int, str]) -> None:
        self._optimizer, self._inner = optimizer, optimizer.optimizer
        self._partitions = [
            (partition.master, [(names[id(parameter)], own) for parameter, own in partition.ranges])
            for partition in zero.partitions_of(optimizer)
        ]

    def _masters(self, packer: Packing) -> dict[str, object]:
        if not any(self._inner.state.values()):  # Adam's first step will add two moments
            packer.growth_bytes += sum(2 * master.nbytes for master, _ in self._partitions)
        flats = [(master.detach(), ranges) for master, ranges in self._partitions]
        return {name: own.stage(flat) for flat, ranges in flats for name, own in ranges}

    def _moments(self) -> dict[str, Any]:
        states = [self._inner.state.get(master, {}) for master, _ in self._partitions]
        by_parameter = {}
        for (master, ranges), state in zip(self._partitions, states, strict=True):
            flats = {key: value for key, value in state.items() if not _is_scalar(value)}
            if not all(is_torch(flat, "Tensor") and flat.shape == master.shape for flat in flats.values()):
                # Such as the scales of an 8-bit optimizer's blocks, which cross the parameters' bounds.
                return {"by_partition": PerRank(states)}
            for name, own in ranges if state else ():
                by_parameter[name] = state | {key: own.stage(flat.detach()) for key, flat in flats.items()}
        return {"by_parameter": by_parameter}

    def pack(self, packer: Packing) -> dict[str, object]:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self._inner.param_groups]
        return {
            "masters": self._masters(packer),
            "moments": self._moments(),
            "groups": groups,
            "loss_scale": zero.loss_scale_of(self._optimizer),
        }

    def describe(self, packer: Packing) -> dict[str, object]:
        """An optimizer has no moments before its first step, so they are read into the host's memory."""
        element = imported("torch").empty((), device="cpu")
        likes = {
            name: Node(LIKE, own.outline(element)) for _, ranges in self._partitions for name, own in ranges
        }
        return {
            "masters": Node(EXACT, self._masters(packer)),
            "moments": Node(OPEN, {"by_parameter": likes}),
            "groups": Node(EXACT, [None] * len(self._inner.param_groups)),
            "loss_scale": None,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """All but the master weights, which are read in place. What a restore left out is None."""
        for group, settings in zip(self._inner.param_groups, saved.get("groups") or (), strict=False):
            group.update(settings or {})
        zero.set_loss_scale(self._optimizer, saved.get("loss_scale") or {})
        if (moments := saved.get("moments")) is None:
            return
        if moments.get("by_parameter") is not None:
            states = [
                self._join(master, ranges, moments["by_parameter"]) for master, ranges in self._partitions
            ]
        elif (states := moments.get("by_partition")) is None:
            raise Error(
                f"the state was changed, but that of the {type(self._inner).__name__} did not come back: "
                "it is not shaped like the parameters, so it fits only the number of ranks that saved it"
            )
        for (master, _), state in zip(self._partitions, states, strict=True):
            self._inner.state[master] = state
        zero.after_new_moments(self._optimizer)

    def _join(self, master: Any, ranges: list[Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """One partition's state. The padding between its ranges is zero."""
        old = self._inner.state.get(master, {})
        state: dict[str, Any] = {}
        for name, own in ranges:
            for key, value in (saved.get(name) or {}).items():
                if _is_scalar(value):
                    state.setdefault(key, value.clone() if is_torch(value, "Tensor") else value)
                    continue
                boxes, at = _boxes(value), own.at
                if key not in state:
                    can_reuse = getattr(old.get(key), "dtype", None) == boxes[0].dtype
                    state[key] = (
                        old[key] if can_reuse else master.new_zeros(master.shape, dtype=boxes[0].dtype)
                    )
                for box in boxes:
                    state[key][at : at + box.numel()] = box.reshape(-1)
                    at += box.numel()
        return state
