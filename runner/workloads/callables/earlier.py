"""Tensors that a user's `build` does not make, such as those made at import. Every build shares them."""

from weakref import WeakSet

import torch

from runner.tensors import bytes_of, storages_of
from runner.undo import UndoLog
from runner.workloads.callables.holder import Held, find_held
from runner.workloads.saved_inputs import SavedInputs


class Earlier:
    """Make it before `build` is called."""

    def __init__(self, build: object, package: str) -> None:
        held = find_held(build, (), package)
        self.has_weights = any(not weight.is_meta for _, model in held.models for weight in model.parameters())
        self._storages = WeakSet(storages_of(_tensors_of(held)))

    def protect(self, held: Held, device: str, undo: UndoLog) -> int:
        """Have the next build find them as this one did, but for training.

        Gives their bytes on the device, less those of the copies that this takes there.
        """
        shared = [tensor for tensor in _tensors_of(held) if not self._storages.isdisjoint(storages_of([tensor]))]
        if not shared:
            return 0
        is_shared = set(shared).__contains__
        inputs = SavedInputs(filter(is_shared, (tensor for _, tensor in held.tensors)), on_host=True)
        states = [(tensor, tensor.detach(), tensor.requires_grad) for tensor in shared if tensor.is_leaf]
        modes = [(module, module.training) for _, model in held.models for module in model.modules()]
        modes = modes if self.has_weights else []
        optimizers = [each for each in held.optimizers if any(map(is_shared, each.param_groups[0]["params"]))]

        def restore() -> None:
            for tensor, data, requires_grad in states:
                # The compile check widens a tensor where it stands.
                tensor.grad, tensor.data, tensor.requires_grad = None, data, requires_grad
            inputs.keep_written()
            inputs.restore()
            for module, training in modes:
                module.training = training
            for optimizer in optimizers:
                optimizer.state.clear()

        undo.defer("tensors made at import", restore)
        kind = torch.device(device).type
        there, copies = (bytes_of(t for t in each if t.device.type == kind) for each in (shared, inputs.copies()))
        return there - copies


def _tensors_of(held: Held) -> list[torch.Tensor]:
    buffers = (buffer for _, model in held.models for buffer in model.buffers())
    return [*held.all_weights(), *buffers, *(tensor for _, tensor in held.tensors)]
