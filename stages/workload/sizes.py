"""How much memory a workload needs, and what stops it from taking more than there is."""

import resource

import psutil

from runner.errors import RunError
from runner.pipeline import Facts, Run
from runner.pipeline.instance import Instance, tensors_in
from runner.pipeline.tensors import bytes_of, storages_of

# Gradients, and AdamW's two moments, each as large as the weights that are trained.
COPIES_OF_TRAINED_WEIGHTS = {"backward": 1, "train": 3}
SHARE_OF_FREE_MEMORY = 0.95


def measure(instance: Instance) -> Facts:
    parameters = instance.parameters()
    weights = bytes_of(parameters)
    trained = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "parameter_bytes": weights,
        "state_bytes": weights + trained * COPIES_OF_TRAINED_WEIGHTS.get(instance.kind, 0),
        "input_bytes": bytes_of(tensors_in((instance.args, instance.kwargs))),
        "cache_bytes": None,
        "output_bytes": None,
    }


def size_outputs(instance: Instance, size: Facts) -> None:
    """Fill in `output_bytes` when a stage runs the step, which costs no pass of its own.

    The form that returns least counts, since a fused loss makes no logits.
    """
    given = storages_of([*instance.parameters(), *tensors_in((instance.args, instance.kwargs))])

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
