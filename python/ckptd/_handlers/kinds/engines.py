"""A DeepSpeed engine, whole or as its two halves. Each rank stores its own partitions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptd._core.frameworks import is_torch
from ckptd._core.nodes import EXACT, OPEN, SKIPPED, Node, UnstorableError, has_skipped
from ckptd._handlers import peft_configs, registry, wrappers, zero
from ckptd._handlers.base import ObjectHandler, Packing, Unpacking
from ckptd._handlers.module_loading import ModuleLoader
from ckptd._handlers.zero_optimizers import ZeroState

_TAG = "deepspeed"  # on the half that is no weights, which is also its key in a whole engine
_SEARCH_DEPTH = 8


@dataclass
class Weights:
    """An engine's model. `holds` chooses among the entries of its state dict, by key and value."""

    engine: Any
    holds: Callable[[str, Any], bool] = lambda _key, _value: True
    prefix: str = ""

    @classmethod
    def without_frozen(cls, engine: Any) -> "Weights":
        return cls(engine, lambda _, value: not is_torch(value, "nn.Parameter") or value.requires_grad)

    def entries(self) -> dict[str, Any]:
        module = wrappers.unwrapped(self.engine.module)
        state = wrappers.PlainNames(module).of_state(module.state_dict(keep_vars=True))
        in_state = set(map(id, state.values()))
        for name, parameter in module.named_parameters():
            if zero.is_partitioned(parameter) and parameter.requires_grad and id(parameter) not in in_state:
                raise UnstorableError(
                    f"a hook hides {name!r} from the state dict, which ZeRO-3 has left empty"
                )
        return {self.prefix + key: value for key, value in state.items() if self.holds(key, value)}

    def pack(self) -> dict[str, object]:
        packed: dict[str, object] = {}
        for key, value in self.entries().items():
            if not zero.is_partitioned(value):
                packed[key] = value.detach() if is_torch(value, "Tensor") else value
                continue
            flat, own = zero.own_part(value)
            if own.shape:
                packed[key] = own.stage(flat)
            elif own.count:  # a scalar, which one rank has
                packed[key] = flat[0]
        return packed

    def describe(self) -> dict[str, object]:
        return {key: Node(OPEN, v) if key.endswith("_extra_state") else v for key, v in self.pack().items()}

    def fill(self, nodes: dict[str, Any], unpacker: Unpacking) -> None:
        """The partitions have been read in place."""
        whole = {
            key.removeprefix(self.prefix): unpacker.build(nodes[key], value)
            for key, value in self.entries().items()
            if key in nodes and not zero.is_partitioned(value) and not has_skipped(nodes[key])
        }
        loader = ModuleLoader(wrappers.unwrapped(self.engine.module))
        unpacker.differences += loader.load(whole, is_partial=True)
        _Settling.of(self.engine, unpacker)


@dataclass
class Progress:
    """All else: master weights, the optimizer, the loss scale, the scheduler and the counters."""

    engine: Any

    def _zero_state(self) -> ZeroState | None:
        if not zero.is_partitioning(self.engine.optimizer):
            return None
        module = wrappers.unwrapped(self.engine.module)
        plain = wrappers.PlainNames(module)
        names = {id(parameter): plain.of_key(name) for name, parameter in module.named_parameters()}
        return ZeroState(self.engine.optimizer, names)

    def keys(self, optimizer: bool, scheduler: bool) -> list[str]:
        """Those to restore, with or without these two. The master weights count as the model's."""
        own = ["counters", *zero.helpers_of(self.engine)]
        own += ["masters", "moments", "groups", "loss_scale"] * zero.is_partitioning(self.engine.optimizer)
        of_optimizer = ("optimizer", "moments", "groups", "loss_scale", "scaler")
        left_out = of_optimizer * (not optimizer) + ("lr_scheduler",) * (not scheduler)
        return [key for key in own if key not in left_out]

    def pack(self, packer: Packing) -> Node:
        counters = {name: getattr(self.engine, name) for name in zero.COUNTERS}
        partitions = state.pack(packer) if (state := self._zero_state()) else {}
        return Node(_TAG, {"counters": counters, **zero.helpers_of(self.engine), **partitions})

    def describe(self, packer: Packing) -> Node:
        partitions = state.describe(packer) if (state := self._zero_state()) else {}
        return Node(EXACT, {"counters": None, **zero.helpers_of(self.engine), **partitions})

    def fill(self, nodes: dict[str, Any], unpacker: Unpacking) -> None:
        helpers = zero.helpers_of(self.engine)
        for name in helpers.keys() & nodes.keys():
            unpacker.fill(helpers[name], nodes[name])
        saved = {key: unpacker.build(node) for key, node in nodes.items() if key not in (*helpers, "masters")}
        for name, count in (saved.get("counters") or {}).items():
            if name in zero.COUNTERS:
                setattr(self.engine, name, count)
        if state := self._zero_state():
            state.load(saved)
        masters = nodes.get("masters", nodes.get("optimizer"))
        _Settling.of(self.engine, unpacker).has_masters = masters is not None and not has_skipped(masters)


@dataclass(eq=False)
class _Settling:
    """A restore's last step for one engine, whose halves may be filled in either order."""

    engine: Any
    has_masters: bool = False

    @classmethod
    def of(cls, engine: Any, unpacker: Unpacking) -> "_Settling":
        for step in unpacker.last_steps:
            if isinstance(step, cls) and step.engine is engine:
                return step
        unpacker.last_steps.append(step := cls(engine))
        return step

    def __call__(self) -> None:
        zero.after_new_weights(self.engine, self.has_masters)


def _entries(node: Any) -> dict[str, Any]:
    pairs = node.payload if isinstance(node, Node) and node.tag != SKIPPED else node
    return dict(pairs) if isinstance(pairs, tuple) else {}


def _has_engine_of(optimizer: Any, state: Any, depth: int = _SEARCH_DEPTH) -> bool:
    if zero.is_engine(state):
        return state.optimizer is optimizer
    return depth > 0 and any(_has_engine_of(optimizer, v, depth - 1) for _, v in registry.children_of(state))


def _halves(value: Any, packer: Packing | None = None) -> tuple[Weights | None, Progress | None]:
    """With a `packer`, it refuses what cannot be captured."""
    if zero.is_partitioning(value):  # its engine stores it
        if packer and not _has_engine_of(value, packer.root):
            raise UnstorableError("a ZeRO optimizer is saved with its engine. Put the engine in the state")
        return None, None
    engine = value if zero.is_engine(value) else value.engine
    if packer and (what := zero.not_covered(engine)):
        raise UnstorableError(f"ckptd does not cover DeepSpeed with {what}. Use DeepSpeed's own checkpoints")
    if engine is value:  # the keys are those of the engine's own state dict
        return Weights(engine, prefix="module."), Progress(engine)
    return (value, None) if isinstance(value, Weights) else (None, value)


class EngineHandler(ObjectHandler):
    def matches(self, value: Any) -> bool:
        return isinstance(value, Weights | Progress) or zero.is_engine(value) or zero.is_partitioning(value)

    def pack(self, value: Any, packer: Packing) -> object:
        weights, progress = _halves(value, packer)
        rest = progress.pack(packer) if progress else None
        if not weights:
            return rest
        entries = weights.pack() | ({_TAG: rest} if rest else {})
        return peft_configs.added_to(entries, wrappers.unwrapped(weights.engine.module))

    def describe(self, target: Any, packer: Packing) -> object:
        weights, progress = _halves(target, packer)
        rest = progress.describe(packer) if progress else None
        return Node(EXACT, weights.describe() | ({_TAG: rest} if rest else {})) if weights else rest

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        weights, progress = _halves(target)
        if weights:
            weights.fill(_entries(node), unpacker)
            node = _entries(node).get(_TAG)
        if progress:
            progress.fill(_entries(node), unpacker)
        return target


HANDLER = EngineHandler()
