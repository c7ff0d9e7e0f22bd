"""How much memory a workload needs, and what stops it from taking more than there is."""

import resource
from contextlib import suppress

import psutil
import torch

from runner.errors import RunError
from runner.results.records import Size
from runner.tensors import bytes_of, storages_of, tensors_in
from runner.undo import UndoLog
from runner.workloads.instance import Instance
from runner.workloads.recipe import BuildOptions

# For each trained weight in fp16: a master weight, its gradient and AdamW's two moments, all in fp32.
FP16_STATE_BYTES = 16
# The same four, less a bf16 weight and its gradient, which FSDP2 does not keep.
MIXED_STATE_BYTES = 12
SHARE_OF_FREE_MEMORY = 0.95


def measure(instance: Instance, own_optimizer_bytes: int = 0) -> Size:
    parameters = instance.parameters()
    weights = bytes_of(parameters)
    trained = [parameter for parameter in parameters if parameter.requires_grad and instance.needs_gradients]
    adamw = sum(_adamw_bytes(weight, instance.master_weights) for weight in trained)
    optimizer = adamw if instance.adds_optimizer else own_optimizer_bytes
    return Size(
        parameters=sum(parameter.numel() for parameter in parameters),
        parameter_bytes=weights,
        state_bytes=weights + sum(parameter.nbytes for parameter in trained) + optimizer,
        input_bytes=bytes_of(_given(instance)),
        embedding_parameters=_embedding_parameters(instance.module),
    )


def _embedding_parameters(module: object) -> int | None:
    with suppress(AttributeError, NotImplementedError):
        table = module.get_input_embeddings()  # type: ignore[attr-defined]
        return int(table.num_embeddings * table.embedding_dim)
    return None


def _adamw_bytes(weight: torch.Tensor, master_weights: bool) -> int:
    if weight.dtype == torch.float16:
        return weight.numel() * FP16_STATE_BYTES
    return weight.numel() * MIXED_STATE_BYTES if master_weights and weight.itemsize == 2 else 2 * weight.nbytes


def _given(instance: Instance) -> list[torch.Tensor]:
    return list({*tensors_in((instance.args, instance.kwargs)), *instance.held_inputs} - set(instance.parameters()))


def size_outputs(instance: Instance, size: Size | None) -> None:
    """Fill in `output_bytes` when the step is run on meta, which costs no pass of its own.

    The form that returns least counts, since a fused loss makes no logits.
    """
    if size is None or instance.device != "meta":
        return
    given = storages_of([*instance.parameters(), *_given(instance)])

    def note(outputs: object) -> None:
        made = bytes_of(output for output in tensors_in(outputs) if given.isdisjoint(storages_of([output])))
        size.output_bytes = made if size.output_bytes is None else min(made, size.output_bytes)

    instance.on_outputs = note


def require_room(size: Size | None, device: str, options: BuildOptions, *, unfilled: bool = False) -> None:
    """Refuse what cannot fit however it is compiled. Activations come on top, and depend on that."""
    if size is None or device == "meta" or options.device is None:
        return
    state = max(0 if unfilled else size.parameter_bytes or 0, (size.state_bytes or 0) // options.state_shards)
    least, free = state + (size.input_bytes or 0) + (size.cache_bytes or 0), options.device.free_memory()
    if least > free:
        raise RunError(
            f"The workload needs at least {least / 2**30:,.1f} GiB for its weights, gradients, optimizer state, "
            f"KV cache and inputs, and the device has {free / 2**30:,.1f} GiB free. Make it smaller (workload.batch, "
            "workload.config.num_hidden_layers), shard it over more ranks (distributed.strategy=fsdp2), or get only "
            "its bound with pipeline=[workload,flops]."
        )


def cap_host_memory(free: int, undo: UndoLog) -> None:
    """Past the cap an allocation raises. Without it the kernel would kill whichever process it chose."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = int(psutil.Process().memory_info().data + free * SHARE_OF_FREE_MEMORY)
    if before[0] == resource.RLIM_INFINITY or cap < before[0]:
        undo.defer("the memory cap", lambda: resource.setrlimit(resource.RLIMIT_DATA, before))
        resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
