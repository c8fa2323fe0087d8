"""Where a DeepSpeed engine keeps its state. This is all that ckptd takes from DeepSpeed's insides.

DeepSpeed's own state dicts hold flat partitions that fit only the number of ranks that made them, and its
public accessors gather. tests/python/integrations/test_deepspeed.py fails when any of this moves.
"""

from typing import Any, NamedTuple

from ckptd._core.frameworks import imported
from ckptd._handlers.flat_ranges import Range

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# For each class of optimizer, the attributes that list its groups of parameters and their master weights.
_GROUPS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition"),
    "DeepSpeedZeroOptimizer_Stage3": ("fp16_groups", "fp32_partitioned_groups_flat"),
}


class Partition(NamedTuple):
    """This rank's master weights of some parameters, which the inner optimizer takes for one parameter."""

    master: Any
    ranges: list[tuple[Any, Range]]  # each after its parameter


def is_engine(value: Any) -> bool:
    module = imported("deepspeed.runtime.engine")
    return module is not None and isinstance(value, module.DeepSpeedEngine)


def is_partitioning(optimizer: Any) -> bool:
    module = imported("deepspeed.runtime.base_optimizer")
    return module is not None and isinstance(optimizer, module.ZeROOptimizer)


def not_covered(engine: Any) -> str | None:
    """What this engine does whose state ckptd cannot capture."""
    optimizer = engine.optimizer
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    groups = getattr(optimizer, "param_groups", ())
    cases = {
        "offloading to NVMe, whose state is in files": any(o and o.device == "nvme" for o in offloads),
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor or sequence parallelism": engine.mp_world_size > 1,
        "its mixture-of-experts layers": engine.has_moe_layers,
        "offloading only a part of the optimizer": getattr(optimizer, "partial_offload", 1) != 1,
        f"its {type(optimizer).__name__}": is_partitioning(optimizer)
        and type(optimizer).__name__ not in _GROUPS,
        "Muon under ZeRO": is_partitioning(optimizer) and any(group.get("use_muon") for group in groups),
        "quantized frozen weights": engine.zero_quantized_nontrainable_weights(),
        "states that offload_states has moved, until reload_states": getattr(
            optimizer, "offloaded_states", ()
        ),
        f"{engine.device.type} devices": engine.device.type not in ("cpu", "cuda"),
    }
    return next((what for what, applies in cases.items() if applies), None)


def is_partitioned(parameter: Any) -> bool:
    """Whether ZeRO-3 keeps a part of it on each rank."""
    return hasattr(parameter, "ds_tensor")


def own_part(parameter: Any, at: int = 0) -> tuple[Any, Range]:
    """Of a parameter that `is_partitioned`: this rank's flat part, and the range that it holds."""
    size = parameter.ds_tensor.ds_numel
    start = size * imported("torch.distributed").get_rank(parameter.ds_process_group)
    count = min(max(parameter.ds_numel - start, 0), size)
    return parameter.ds_tensor.detach(), Range(tuple(parameter.ds_shape), start, count, at)


def _ranges(group: list[Any]) -> list[tuple[Any, Range]]:
    ranges, at = [], 0
    for parameter in group:
        if is_partitioned(parameter):
            own = own_part(parameter, at)[1]
            at += parameter.ds_tensor.ds_numel
        elif (mapping := parameter._hp_mapping) is not None:
            within = mapping.lp_fragment_address
            own = Range(tuple(parameter.shape), within.start, within.numel, mapping.hp_fragment_address.start)
        else:
            own = Range(tuple(parameter.shape), 0, 0, 0)
        ranges.append((parameter, own))
    return ranges


def partitions_of(optimizer: Any) -> list[Partition]:
    groups, masters = (getattr(optimizer, name) for name in _GROUPS[type(optimizer).__name__])
    return [Partition(master, _ranges(group)) for group, master in zip(groups, masters, strict=True)]


def loss_scale_of(optimizer: Any) -> dict[str, Any]:
    scaler = getattr(optimizer, "loss_scaler", None)
    return {name: getattr(scaler, name) for name in _LOSS_SCALE if hasattr(scaler, name)}


def set_loss_scale(optimizer: Any, saved: dict[str, Any]) -> None:
    for name in saved.keys() & loss_scale_of(optimizer).keys():
        setattr(optimizer.loss_scaler, name, saved[name])


def helpers_of(engine: Any) -> dict[str, Any]:
    """Its other objects that have a state dict."""
    optimizer, loader = engine.optimizer, engine.training_dataloader
    found = {
        "optimizer": optimizer
        if hasattr(optimizer, "state_dict") and not is_partitioning(optimizer)
        else None,
        "lr_scheduler": engine.lr_scheduler,
        "scaler": getattr(engine, "torch_autocast_z0_gradscaler", None)
        or getattr(optimizer, "torch_autocast_gradscaler", None),
        "data_sampler": loader.data_sampler if loader and engine.curriculum_learning_enabled() else None,
        "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
    }
    return {name: helper for name, helper in found.items() if helper is not None}


def after_new_moments(optimizer: Any) -> None:
    """Stages 1 and 2 keep views of the inner optimizer's tensors."""
    if hasattr(optimizer, "_hp_optimizer_states_linked") and any(optimizer.optimizer.state.values()):
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()


def after_new_weights(engine: Any, has_masters: bool) -> None:
    """Under ZeRO-3, all ranks call this together."""
    optimizer = engine.optimizer
    if not has_masters and hasattr(optimizer, "refresh_fp32_params"):
        optimizer.refresh_fp32_params()  # or the next step would bring the old weights back
    # ZeRO-3 keeps whole copies of the small parameters, and of those that it has fetched ahead.
    if hasattr(optimizer, "checkpoint_event_prologue"):
        optimizer.checkpoint_event_prologue()
        optimizer.checkpoint_event_epilogue()
    elif hasattr(optimizer, "partition_all_parameters"):  # an engine that does not train
        optimizer.partition_all_parameters()
