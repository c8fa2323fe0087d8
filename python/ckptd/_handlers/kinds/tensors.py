"""PyTorch's tensors. The native code reads ordinary dense ones itself, and these are the rest."""

import importlib
import importlib.util
import warnings
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import imported, is_numpy, is_torch
from ckptd._core.nodes import OPEN, Loaded, Node, Staged, UnstorableError
from ckptd._handlers import absent
from ckptd._handlers.base import FrameworkArrayHandler, Packing, Unpacking
from ckptd._handlers.kinds import pickled

TAG = "torch"
PARAMETER_TAG = "torch.Parameter"
_LAZY = "value:torch.lazy"

# The methods that give the indices of each compressed sparse layout.
_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


def _pack_in_parts(torch: Any, tensor: Any) -> Node:
    """A sparse or quantized tensor, as the dense tensors that it is made of."""
    layout = str(tensor.layout).removeprefix("torch.")
    plain, shape = tensor.detach(), list(tensor.shape)
    if layout == "sparse_coo":
        parts = [plain._indices(), plain._values(), shape, plain.is_coalesced(), tensor.requires_grad]
        return Node("value:torch.sparse_coo", parts)
    if layout in _COMPRESSED:
        indices = [getattr(plain, name)() for name in _COMPRESSED[layout]]
        return Node("value:torch.compressed", [layout, *indices, plain.values(), shape, tensor.requires_grad])
    if not tensor.is_quantized:
        raise UnstorableError(f"the layout {tensor.layout} is not supported. Store its to_dense()")
    if tensor.qscheme() == torch.per_tensor_affine:
        return Node("value:torch.quantized", [plain.int_repr(), plain.q_scale(), plain.q_zero_point()])
    channels = [plain.q_per_channel_scales(), plain.q_per_channel_zero_points(), plain.q_per_channel_axis()]
    return Node("value:torch.quantized", [plain.int_repr(), *channels])


def is_broadcast(tensor: Any) -> bool:
    """Whether several of its elements share one place in memory, as after `expand`."""
    if (
        is_lazy(tensor)
        or tensor.is_nested
        or tensor.layout != imported("torch").strided
        or tensor.numel() == 0
    ):
        return False
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def copy_into(target: Any, value: Any) -> bool:
    """For a tensor that the native code could not fill. False, with nothing changed, if it cannot hold it."""
    torch = imported("torch")
    if not is_torch(value, "Tensor") or (target.shape, target.dtype, target.layout) != (
        value.shape,
        value.dtype,
        value.layout,
    ):
        return False
    if target.layout != torch.strided or target.is_quantized:
        return False
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    if is_broadcast(target):
        expanded = value[distinct].expand_as(value)
        if not torch.equal(expanded.contiguous().view(torch.uint8), value.contiguous().view(torch.uint8)):
            return False
    with torch.no_grad():
        target[distinct].copy_(value[distinct])
    return True


def is_lazy(tensor: Any) -> bool:
    """Whether it gets its shape from its module's first input, and has not had that."""
    return bool(imported("torch").nn.parameter.is_lazy(tensor))


def lacks_memory(tensor: Any) -> bool:
    return is_lazy(tensor) or bool(tensor.is_meta)


def materialise(target: Any, value: Any) -> bool:
    """Gives a tensor that `lacks_memory` that of `value`. False if that has none either.

    It stays the same object, so optimizers and the modules that share it need not be told.
    """
    torch = imported("torch")
    if not is_torch(value, "Tensor") or lacks_memory(value):
        return False
    if is_lazy(target):
        place = value.device if target.is_meta else target.device
        target.materialize((0,), place, value.dtype)
        target.data = value.detach().to(place)
        return True
    twin = value.detach()
    is_parameter = isinstance(target, torch.nn.Parameter)
    twin = (
        torch.nn.Parameter(twin, target.requires_grad)
        if is_parameter
        else twin.requires_grad_(target.requires_grad)
    )
    vars(twin).update({**vars(target), **vars(twin)})
    torch.utils.swap_tensors(target, twin)
    return True


def has_own_dispatch(tensor: Any) -> bool:
    """Whether its class gives operations a meaning of its own, so that its bytes say little."""
    return type(tensor).__torch_dispatch__ is not imported("torch").Tensor.__torch_dispatch__


def _share_elements(tensor: Any, plain: Any) -> bool:
    if lacks_memory(tensor) or has_own_dispatch(tensor) or tensor.layout != plain.layout or tensor.is_nested:
        return False
    return bool(
        tensor.data_ptr() == plain.data_ptr() and (tensor.shape, tensor.dtype) == (plain.shape, plain.dtype)
    )


def _usable_device(torch: Any, recorded: str) -> Any:
    kind, _, index = recorded.partition(":")
    backend = vars(torch).get(kind) if kind in ("cuda", "xpu", "mps") else None
    if backend is not None and backend.is_available():
        return torch.device(recorded if index and int(index) < backend.device_count() else kind)
    if kind != "cpu":
        warnings.warn(
            f"there is no {kind!r} device here, so its tensors are restored on the CPU", stacklevel=1
        )
    return torch.device("cpu")


def _is_reachable(torch: Any, device: Any) -> bool:
    """Whether the native code can copy to and from it. ROCm calls its devices "cuda" too."""
    return bool(device.type == "cpu" or (device.type == "cuda" and torch.version.cuda))


class TensorHandler(FrameworkArrayHandler):
    tags = ("value:torch.sparse_coo", "value:torch.compressed", "value:torch.quantized", _LAZY)

    def matches(self, value: Any) -> bool:
        return is_torch(value, "Tensor")

    def pack(self, value: Any, packer: Packing) -> object:
        torch = imported("torch")
        if is_lazy(value):
            return Node(_LAZY, [value.dtype, isinstance(value, torch.nn.Parameter), value.requires_grad])
        if value.is_meta:
            raise UnstorableError(
                "the tensor has no data, since it is on the meta device. Materialise it first"
            )
        if has_own_dispatch(value) or value.is_nested:
            if packer.allow_pickle:
                return pickled.HANDLER.pack(value, packer)
            raise UnstorableError(
                f"this {type(value).__name__} is not a plain tensor, and does not say what it is made of. "
                "Convert it, give it __tensor_flatten__, or teach ckptd with ckptd.register"
            )
        return self._stage_dense(value, copy_to_host=True) or _pack_in_parts(torch, value)

    def describe(self, target: Any, packer: Packing) -> object:
        if is_lazy(target):
            return Node(OPEN, None)
        if has_own_dispatch(target) or target.is_nested:
            return None
        return self._stage_dense(target, copy_to_host=False)

    @staticmethod
    def _stage_dense(tensor: Any, copy_to_host: bool) -> Staged | None:
        """None for a sparse or quantized tensor. One on an unreachable device gets a twin on the host."""
        torch = imported("torch")
        absent.refuse_partitioned(tensor)
        if tensor.layout != torch.strided or tensor.is_quantized:
            return None
        plain = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
        if plain.is_meta:  # this shows the shape, and the restore allocates
            plain = torch.empty((), dtype=plain.dtype, device="cpu").expand(plain.shape)
        elif not (plain.is_cpu or _is_reachable(torch, plain.device)):
            plain = plain.cpu() if copy_to_host else torch.empty_like(plain, device="cpu")
        tag = PARAMETER_TAG if isinstance(tensor, torch.nn.Parameter) else TAG
        return Staged(tag, plain, str(tensor.device), tensor.requires_grad)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        value = unpacker.build(node)
        if lacks_memory(target):
            return target if materialise(target, value) else value
        return (
            target
            if value is target or (not has_own_dispatch(target) and copy_into(target, value))
            else value
        )

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        """A subclass that was filled in place keeps its type."""
        value = unpacker.build(node)
        is_twin = type(value) is not type(like) and isinstance(node, Loaded) and is_torch(value, "Tensor")
        return like if is_twin and _share_elements(like, value) else value

    def decode(self, tag: str, payload: Any) -> Any:
        import torch

        if tag == _LAZY:
            dtype, is_parameter, grad = payload
            lazy: Any = torch.nn.UninitializedParameter if is_parameter else torch.nn.UninitializedBuffer
            return lazy(grad, dtype=dtype)
        if tag == "value:torch.sparse_coo":
            indices, values, shape, coalesced, grad = payload
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, requires_grad=grad, check_invariants=True
            )
        if tag == "value:torch.compressed":
            name, outer, inner, values, shape, grad = payload
            layout = getattr(torch, name)
            return torch.sparse_compressed_tensor(
                outer, inner, values, shape, layout=layout, requires_grad=grad, check_invariants=True
            )
        if len(payload) == 3:
            return torch._make_per_tensor_quantized_tensor(*payload)
        return torch._make_per_channel_quantized_tensor(*payload)

    def owns(self, tag: str) -> bool:
        """An array that C++ saved has no tag, and becomes a tensor only in a program that uses PyTorch."""
        if imported("torch") is not None:
            return not tag or tag.startswith(TAG)
        return tag.startswith(TAG) and importlib.util.find_spec("torch") is not None

    def allocate(self, dtype: str, shape: list[int], strides: list[int], device: str) -> Any:
        import torch

        element = getattr(torch, dtype, None)
        if element is None:
            raise Error(f"this PyTorch has no dtype {dtype}. Upgrade it")
        place = _usable_device(torch, device)
        if not _is_reachable(torch, place):
            place = "cpu"  # `finish` moves it
        if not strides:
            return torch.empty(shape, dtype=element, device=place)
        in_elements = [stride // element.itemsize for stride in strides]
        return torch.empty_strided(shape, in_elements, dtype=element, device=place)

    def finish(self, loaded: Loaded) -> Any:
        torch, tensor = imported("torch"), loaded.array
        if is_numpy(tensor):  # it is tied to a NumPy array, which was allocated first
            return tensor
        if tensor.is_cpu and loaded.device != "cpu":
            tensor = tensor.to(_usable_device(torch, loaded.device))
        if loaded.tag == PARAMETER_TAG:
            return torch.nn.Parameter(tensor, loaded.requires_grad)
        return tensor.detach().requires_grad_() if loaded.requires_grad else tensor

    def round_trips(self, value: Any) -> bool:
        torch = imported("torch")
        return type(value) in (torch.Tensor, torch.nn.Parameter) and not (value.is_meta or value.is_nested)


HANDLER = TensorHandler()
