"""How much memory a workload needs, and what stops it from taking more than there is."""

import resource

import psutil
import torch

from runner.errors import RunError
from runner.pipeline import Facts, Run
from runner.tensors import bytes_of, storages_of, tensors_in
from runner.workloads.instance import Instance

# For each trained weight in fp16: a master weight, its gradient and AdamW's two moments, all in fp32.
MASTER_STATE_BYTES = 16
SHARE_OF_FREE_MEMORY = 0.95


def measure(instance: Instance, own_optimizer_bytes: int = 0) -> Facts:
    parameters = instance.parameters()
    weights = bytes_of(parameters)
    trained = [parameter for parameter in parameters if parameter.requires_grad and instance.needs_gradients]
    optimizer = sum(map(_adamw_bytes, trained)) if instance.adds_optimizer else own_optimizer_bytes
    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "parameter_bytes": weights,
        "state_bytes": weights + sum(parameter.nbytes for parameter in trained) + optimizer,
        "input_bytes": bytes_of(_given(instance)),
        "cache_bytes": None,
        "output_bytes": None,
    }


def _adamw_bytes(weight: torch.Tensor) -> int:
    return weight.numel() * MASTER_STATE_BYTES if weight.dtype == torch.float16 else 2 * weight.nbytes


def _given(instance: Instance) -> list[torch.Tensor]:
    weights = set(map(id, instance.parameters()))
    tensors = [*tensors_in((instance.args, instance.kwargs)), *instance.held_inputs]
    return [tensor for key, tensor in {id(tensor): tensor for tensor in tensors}.items() if key not in weights]


def size_outputs(instance: Instance, size: Facts) -> None:
    """Fill in `output_bytes` when a stage runs the step, which costs no pass of its own.

    The form that returns least counts, since a fused loss makes no logits.
    """
    given = storages_of([*instance.parameters(), *_given(instance)])

    def note(outputs: object) -> None:
        made = bytes_of(output for output in tensors_in(outputs) if given.isdisjoint(storages_of([output])))
        size["output_bytes"] = made if size["output_bytes"] is None else min(made, size["output_bytes"])

    instance.on_outputs = note


def require_room(size: Facts, free: int, ranks_sharing_state: int = 1) -> None:
    """Refuse what cannot fit however it is compiled. Activations come on top, and depend on that."""
    least = max(size["parameter_bytes"], size["state_bytes"] // ranks_sharing_state) + size["input_bytes"]
    least += size["cache_bytes"] or 0
    if least > free:
        raise RunError(
            f"The workload needs at least {least / 2**30:,.1f} GiB for its weights, gradients, optimizer state, "
            f"KV cache and inputs, and the device has {free / 2**30:,.1f} GiB free. Make it smaller (workload.batch, "
            "workload.config.num_hidden_layers), or get only its bound with pipeline=[workload,flops]."
        )


def cap_host_memory(run: Run) -> None:
    """Past the cap an allocation raises. Without it the kernel would kill whichever process it chose."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    room = run.device.free_memory() * SHARE_OF_FREE_MEMORY / run.part.ranks
    cap = int(psutil.Process().memory_info().data + room)
    if before[0] == resource.RLIM_INFINITY or cap < before[0]:
        run.undo.defer("the memory cap", lambda: resource.setrlimit(resource.RLIMIT_DATA, before))
        resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
