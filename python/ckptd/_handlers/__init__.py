"""How each kind of Python value is stored and restored.

The native code walks a state itself, and knows dicts, lists, tuples, scalars and plain arrays. For any other
object it calls the `Packer`, which asks that object's handler. After a restore, the `Unpacker` walks the tree
that was read, and lets the handlers fill the targets or build new values.

To add a kind of value, write a `Handler` in a file of kinds/, and list that file here.
"""

import importlib

from ckptd._handlers import registry

# The first handler that matches a value gets it, so a special case comes before the general one.
_KINDS = (
    "registered",
    "engines",
    "dtensors",
    "sharded_tensors",
    "tensor_subclasses",
    "tensors",
    "jax_arrays",
    "shards",
    "nnx",
    "marks",
    "graphs",
    "generators",
    "optimizers",
    "modules",
    "global_rng",
    "stateful",
    "torch_values",
    "omegaconf",
    "pytrees",
    "code",
    "named_tuples",
    "mappings",
    "data_classes",
    "sequences",
    "python_values",
    "enums",
    "numpy_values",
    "numpy_arrays",
    "pickled",
)

for _kind in _KINDS:
    registry.add(importlib.import_module(f"{__name__}.kinds.{_kind}").HANDLER)
