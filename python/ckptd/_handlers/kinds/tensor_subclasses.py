"""Subclasses of PyTorch's tensor that are made of other tensors, such as quantized weights and moments.

`__tensor_flatten__` gives those inner tensors and a context, from which `__tensor_unflatten__` makes one.
"""

from typing import Any

from ckptd._core.frameworks import imported, is_dtensor, is_torch
from ckptd._core.nodes import Node, has_skipped
from ckptd._handlers import registry
from ckptd._handlers.base import Handler, Packing, Unpacking
from ckptd._handlers.classes import class_name
from ckptd._handlers.kinds import pickled, tensors

_TAG = "value:torch.subclass"


def _find_subclass(name: str) -> Any:
    """Among the subclasses that the program has defined, the last of that name. It imports nothing."""
    found, left = None, [imported("torch").Tensor] if imported("torch") else []
    for cls in left:
        left += cls.__subclasses__()
        found = cls if class_name(cls) == name and hasattr(cls, "__tensor_unflatten__") else found
    return found


def _sizes(sizes: Any) -> list[int | None]:
    return [size if type(size) is int else None for size in sizes]  # a jagged dimension has a symbol


def _parts(tensor: Any) -> dict[str, Any]:
    if hasattr(tensor, "trigger_wait"):  # the result of a collective, which may not have arrived
        tensor.trigger_wait()
    names, context = tensor.__tensor_flatten__()
    return {
        "tensors": {name: getattr(tensor, name) for name in names},
        "context": context,
        "shape": _sizes(tensor.shape),
        "stride": _sizes(tensor.stride())
        if tensor.layout == imported("torch").strided or tensor.is_nested
        else [],
        "requires_grad": tensor.requires_grad,
        "is_parameter": is_torch(tensor, "nn.Parameter"),
    }


def _unflatten(cls: Any, parts: dict[str, Any]) -> Any:
    torch = imported("torch")
    tensor = cls.__tensor_unflatten__(
        parts["tensors"], parts["context"], tuple(parts["shape"]), tuple(parts["stride"])
    )
    if parts["is_parameter"]:
        return torch.nn.Parameter(tensor, parts["requires_grad"])
    return tensor.requires_grad_() if parts["requires_grad"] and not tensor.requires_grad else tensor


def take_over(target: Any, value: Any) -> bool:
    """Gives `target` the inner tensors and the context of `value`. False unless both are alike."""
    if type(target) is not type(value) or not HANDLER.matches(target) or target.is_nested:
        return False
    if (target.shape, target.dtype, target.device) != (value.shape, value.dtype, value.device):
        return False
    vars(target).update({name: item for name, item in vars(value).items() if name != "_is_param"})
    return True


class TensorSubclassHandler(Handler):
    tags = (_TAG,)

    def matches(self, value: Any) -> bool:
        is_flat = is_torch(value, "Tensor") and hasattr(type(value), "__tensor_flatten__")
        return is_flat and tensors.has_own_dispatch(value) and not is_dtensor(value)

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(f"{_TAG}:{class_name(type(value))}", _parts(value))

    def describe(self, target: Any, packer: Packing) -> object:
        parts = _parts(target)
        return {**dict.fromkeys(parts), "tensors": parts["tensors"]}

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        value = self.renew(target, node, unpacker)
        return target if target.is_meta and tensors.materialise(target, value) else value

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        if has_skipped(node):
            return like  # parts of two tensors make none
        if getattr(node, "tag", "") != f"{_TAG}:{class_name(type(like))}":
            return unpacker.build(node)
        value = _unflatten(type(like), unpacker.build(node.payload, _parts(like)))
        return like if take_over(like, value) else value

    def obstacle(self, tag: str, allow_pickle: bool) -> str | None:
        name = registry.split_tag(tag)[1]
        return (
            None if _find_subclass(name) else f"its tensor subclass {name!r} is not imported. Import it first"
        )

    def decode(self, tag: str, payload: Any) -> Any:
        return _unflatten(_find_subclass(registry.split_tag(tag)[1]), payload)

    def round_trips(self, value: Any) -> bool:
        return not value.is_meta and pickled.is_avoidable(_parts(value))


HANDLER = TensorSubclassHandler()
