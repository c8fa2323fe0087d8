"""`ckptd.Graph`: a model's graph, as part of its state."""

import io
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import imported
from ckptd._core.nodes import Node
from ckptd._handlers.base import ObjectHandler, Packing, Unpacking


class Graph:
    """Put this into a state to store a model's structure: a `torch.export` program or an FX module.

    The graph is serialised once, here. Restoring into it raises `StateMismatch` if the checkpoint's graph
    differs, and lists the nodes. `format` is "torch.export" or "torch.fx", and `nodes` has a line for each.
    """

    format: str
    nodes: list[str]

    def __init__(self, program: Any) -> None:
        export, fx = imported("torch.export"), imported("torch.fx")
        if export is not None and isinstance(program, export.ExportedProgram):
            self.format, self._bytes = "torch.export", _serialise(program)
            self._weights = program.state_dict
        elif fx is not None and isinstance(program, fx.GraphModule):
            self.format, self._bytes = "torch.fx", program.code.encode()
            self._weights = {}
        else:
            raise Error(
                f"Graph takes a torch.export program or an FX module, not a {type(program).__qualname__}"
            )
        self.nodes = [_describe(node, program) for node in program.graph.nodes]
        self._program = program

    def __bytes__(self) -> bytes:
        """The exported program without its weights, or the FX module's code."""
        return self._bytes

    def program(self, *, allow_pickle: bool = False) -> Any:
        """The exported program, with the checkpoint's weights. `program().module()` runs without the source.

        One from a checkpoint needs `allow_pickle=True`, since PyTorch's loader may run code from it.
        """
        if self._program is not None:
            return self._program
        if self.format != "torch.export":
            raise Error(
                f"a {self.format!r} graph can be listed and compared, but only an exported one can be run"
            )
        if not allow_pickle:
            raise Error(
                "PyTorch's loader may unpickle, which runs code. If you trust it, pass allow_pickle=True"
            )
        import torch

        program = torch.export.load(io.BytesIO(self._bytes))
        program.state_dict.update(self._weights)
        self._program = program
        return program


def _serialise(program: Any) -> bytes:
    """With one element in place of each weight, since the weights are stored as tensors."""
    torch = imported("torch")
    weights = dict(program.state_dict)
    buffer = io.BytesIO()
    try:
        for name, weight in weights.items():
            stub = torch.zeros(1, dtype=weight.dtype)
            is_parameter = isinstance(weight, torch.nn.Parameter)
            program.state_dict[name] = (
                torch.nn.Parameter(stub, weight.requires_grad) if is_parameter else stub
            )
        torch.export.save(program, buffer)
    finally:
        program.state_dict.update(weights)
    return buffer.getvalue()


def _describe(node: Any, program: Any) -> str:
    """One line, which is the same in every process."""
    if node.op == "placeholder":
        return f"{node.name} = input"
    target = node.target
    if node.op == "call_module":
        target = f"{target}:{type(program.get_submodule(target)).__name__}"
    elif not isinstance(target, str) and not hasattr(target, "namespace"):
        target = getattr(target, "__name__", type(target).__name__)  # its repr may hold an address
    arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    return f"{node.name} = {target}({', '.join(arguments)})"


class GraphHandler(ObjectHandler):
    tags = ("graph",)

    def matches(self, value: Any) -> bool:
        return isinstance(value, Graph)

    def pack(self, value: Any, packer: Packing) -> object:
        """The weights are live tensors: those that the model shares are stored once, and none is stale."""
        weights = dict(value._weights)
        return Node(
            "graph", {"format": value.format, "bytes": value._bytes, "nodes": value.nodes, "weights": weights}
        )

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        return target  # the native code has compared its nodes, and filled its weights

    def decode(self, tag: str, payload: Any) -> Any:
        if not {"format", "bytes", "nodes"} <= payload.keys():
            return payload  # `keys` chose a part of it
        graph = object.__new__(Graph)
        graph.format, graph._bytes, graph.nodes = payload["format"], payload["bytes"], payload["nodes"]
        graph._weights, graph._program = payload.get("weights", {}), None
        return graph


HANDLER = GraphHandler()
