"""What the tests of export and import share."""

import json
import math
import struct
import warnings

import ckptd
import torch
from programs import ckpt
from trees import assert_same


def noise(dtype, *shape):
    """Any bits, NaNs included."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    flat = torch.randint(0, 256, (math.prod(shape) * dtype.itemsize + 16,), dtype=torch.uint8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # complex32 is experimental
        return flat.view(dtype)[: math.prod(shape)].reshape(shape)


def every_dtype():
    return {name: noise(getattr(torch, name), 5, 3) for name in ckptd._native.DTYPES}


def assert_same_tensors(got, want):
    assert_same(dict(sorted(got.items())), dict(sorted(want.items())))


def tiny_gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 16, "vocab_size": 101}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options)).eval()


def logits(model):
    return model(torch.arange(16).reshape(2, 8)).logits


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def header_of(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def refusal(run, source, *options):
    """The error of an import that must leave no trace."""
    error = ckpt("import", run, source, *options, status=1).stderr
    assert not run.exists()
    return error
