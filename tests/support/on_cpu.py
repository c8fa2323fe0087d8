"""Lifts the frameworks' checks for a GPU, so that their real sharding runs on CPUs."""

import contextlib
import importlib
import types

import torch


def _fsdp2_of_older_releases():
    """Their streams of CPUs lack two methods, and gathering a parameter counts as changing it."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    copy_out = _fsdp_param_group.foreach_all_gather_copy_out

    def unnoticed(result, parameters, group):
        with contextlib.ExitStack() as stack:
            for output in (output for parameter in parameters for output in parameter.all_gather_outputs):
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            copy_out(result, parameters, group)

    _fsdp_param_group.foreach_all_gather_copy_out = unnoticed


if torch.__version__.startswith("2.6."):
    _fsdp2_of_older_releases()


def preload(*modules):
    """Each forked child would otherwise spend seconds on importing them. Older releases lack some."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def deepspeed_without_compiler():
    """Its collectives then use gloo, and not a library that takes over a minute to compile."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    preload("deepspeed.runtime.zero.muon.muon_optimizer")
    for name in deepspeed.ops.__compatible_ops__:
        deepspeed.ops.__compatible_ops__[name] = False
    get_accelerator().is_fp16_supported = lambda: True
    gather = torch.distributed.all_gather_into_tensor

    def in_order(*args, **kwargs):
        """Older releases wait only for the last of several, which is enough on NCCL."""
        if work := gather(*args, **kwargs):
            work.wait()
        return work

    torch.distributed.all_gather_into_tensor = in_order


def fsdp1():
    """It takes a device's number for that of a GPU."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    initialise = FullyShardedDataParallel.__init__

    def on_cpu(self, *args, **kwargs):
        initialise(self, *args, **{**kwargs, "device_id": torch.device("cpu"), "sync_module_states": False})

    FullyShardedDataParallel.__init__ = on_cpu


def accelerate_fsdp():
    """Accelerate silently falls back to DDP on CPUs."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    initialise = AcceleratorState.__init__

    def sharding(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = sharding
    fsdp1()


def torchtitan():
    """Before its other modules load. It asks the device for statistics, and has no attention for CPUs."""
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", torch.cpu
    utils.get_local_device = lambda: torch.device("cpu")
    vars(torch.cpu).update(
        get_device_name=lambda *_: "cpu",
        get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1 << 30, name="cpu"),
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
        memory_stats=lambda *_: {},
    )
    from torch.distributed.fsdp import FSDPModule
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import attention

    def causal(query, key, value, *_, scale, **__):
        by_head = (each.transpose(0, 1).float() for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(
            *by_head, is_causal=True, scale=scale
        ).transpose(0, 1)

    attention.varlen_attn, distributed.set_pg_timeouts = causal, lambda **_: None
    # gloo cannot scale as it sums.
    FSDPModule.set_gradient_divide_factor = lambda self, _: self.set_force_sum_reduction_for_comms(True)
