"""PyTorch's tensors and modules."""

import warnings
from collections import OrderedDict
from typing import Any

from ckptd._core.frameworks import imported, is_torch
from ckptd._errors import Error
from ckptd._nodes import EXACT, OPEN, Loaded, Node, Staged, UnstorableError

_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


class Trainable:
    """Stands for a module's trainable parameters and its buffers, leaving out the frozen parameters."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def state_dict(self) -> dict[str, Any]:
        torch = imported("torch")
        return {
            name: value.detach() if isinstance(value, torch.Tensor) else value
            for name, value in unwrapped(self.module).state_dict(keep_vars=True).items()
            if not isinstance(value, torch.nn.Parameter) or value.requires_grad
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_module(self.module, state)


def unwrapped(value: Any) -> Any:
    """Without the wrappers of DDP and torch.compile, whose prefixes would tie the keys to a layout."""
    while is_torch(value, "nn.Module"):
        if is_torch(value, "nn.parallel.DistributedDataParallel") or is_torch(value, "nn.DataParallel"):
            value = value.module
        elif type(value).__name__ == "OptimizedModule":
            value = value._orig_mod
        else:
            break
    return value


def parameter_names(module: Any, prefix: str) -> dict[int, str]:
    """By each parameter's id."""
    module = unwrapped(module.module if isinstance(module, Trainable) else module)
    return {
        id(parameter): prefix + name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
        for name, parameter in module.named_parameters()
    }


def pack_tensor(tensor: Any, target: bool) -> object:
    """For the tensors that the native code does not take as they are."""
    torch = imported("torch")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise UnstorableError("the tensor has no data. Materialise it, or run a lazy module once, first")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_nested:
        raise UnstorableError(
            f"a {type(tensor).__name__} is not a plain tensor. Convert it, or teach ckptd with ckptd.register"
        )
    if tensor.layout != torch.strided or tensor.is_quantized:
        return None if target else _pack_composite(torch, tensor)
    plain = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
    if not (plain.is_cpu or (plain.is_cuda and torch.version.cuda)):
        plain = torch.empty_like(plain, device="cpu") if target else plain.cpu()
    tag = "torch.Parameter" if isinstance(tensor, torch.nn.Parameter) else "torch"
    return Staged(tag, plain, str(tensor.device), tensor.requires_grad)


def _pack_composite(torch: Any, tensor: Any) -> Node:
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


def unpack_value(kind: str, parts: Any) -> Any:
    """Rebuilds a value tagged `value:torch.<kind>`."""
    import torch

    if kind == "sparse_coo":
        indices, values, shape, coalesced, grad = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, requires_grad=grad, check_invariants=True
        )
    if kind == "compressed":
        layout, outer, inner, values, shape, grad = parts
        return torch.sparse_compressed_tensor(
            outer,
            inner,
            values,
            shape,
            layout=getattr(torch, layout),
            requires_grad=grad,
            check_invariants=True,
        )
    if kind == "quantized":
        per_tensor = len(parts) == 3
        make: Any = (
            torch._make_per_tensor_quantized_tensor
            if per_tensor
            else torch._make_per_channel_quantized_tensor
        )
        return make(*parts)
    if kind in ("Size", "device"):
        return getattr(torch, kind)(parts)
    constant = vars(torch).get(parts)
    if not isinstance(constant, torch.dtype | torch.qscheme):
        raise Error(f"this PyTorch has no {parts!r}. Upgrade it")
    return constant


def pack_value(value: Any) -> Node | None:
    if is_torch(value, "Size"):
        return Node("value:torch.Size", list(value))
    if is_torch(value, "device"):
        return Node("value:torch.device", str(value))
    if is_torch(value, "dtype") or is_torch(value, "qscheme"):
        return Node("value:torch.constant", str(value).removeprefix("torch."))
    return None


def module_target(module: Any) -> Node:
    """Every key must match, but extra state may take any form."""
    state = unwrapped(module).state_dict()
    return Node(EXACT, {k: Node(OPEN, v) if k.endswith("_extra_state") else v for k, v in state.items()})


def load_module(module: Any, state: dict[str, Any]) -> None:
    """The keys were checked before. Tensors that were filled in place are not copied again."""
    module = unwrapped(module)
    current = module.state_dict()
    complete: Any = OrderedDict(current)
    complete._metadata = getattr(current, "_metadata", None)
    for name, value in state.items():
        old = current.get(name)
        complete[name] = (
            old if is_torch(old, "Tensor") and _is_broadcast(old) and refill(old, value) else value
        )
    module.load_state_dict(complete, strict=False)


def _is_broadcast(tensor: Any) -> bool:
    if tensor.layout != imported("torch").strided or tensor.numel() == 0:
        return False
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def refill(target: Any, value: Any) -> bool:
    """Copies `value` into a tensor that the native code could not fill. Returns whether it can hold it."""
    torch = imported("torch")
    if not is_torch(value, "Tensor") or (target.shape, target.dtype, target.layout) != (
        value.shape,
        value.dtype,
        value.layout,
    ):
        return False
    if target.layout != torch.strided or target.is_quantized:
        return False
    corner = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    if _is_broadcast(target):
        spread = value[corner].expand_as(value)
        if not torch.equal(spread.contiguous().view(torch.uint8), value.contiguous().view(torch.uint8)):
            return False
    with torch.no_grad():
        target[corner].copy_(value[corner])
    return True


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


def allocate(torch: Any, dtype_name: str, shape: list[int], strides: list[int], device: str) -> Any:
    dtype = getattr(torch, dtype_name, None)
    if dtype is None:
        raise Error(f"this PyTorch has no dtype {dtype_name}. Upgrade it")
    place = _usable_device(torch, device)
    if place.type != "cuda" or not torch.version.cuda:
        place = "cpu"
    if not strides:
        return torch.empty(shape, dtype=dtype, device=place)
    return torch.empty_strided(
        shape, [stride // dtype.itemsize for stride in strides], dtype=dtype, device=place
    )


def finish(loaded: Loaded) -> Any:
    """Gives a newly made tensor its device, type and requires_grad."""
    torch = imported("torch")
    tensor = loaded.array
    if tensor.is_cpu and loaded.device != "cpu":
        tensor = tensor.to(_usable_device(torch, loaded.device))
    if loaded.tag == "torch.Parameter":
        return torch.nn.Parameter(tensor, loaded.requires_grad)
    return tensor.detach().requires_grad_() if loaded.requires_grad else tensor
