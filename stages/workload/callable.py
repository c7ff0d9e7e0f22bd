"""`workload=callable`: any module or function that the user's own code builds."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import MISSING

from runner.devices.dtypes import DType
from runner.errors import InputError, RunError, require_range
from runner.pipeline import Case, Facts, Run, UndoLog
from runner.stages.workload.base import Workload
from runner.targets import load_target

if TYPE_CHECKING:
    from runner.pipeline.instance import Instance

log = logging.getLogger(__name__)


@dataclass
class CallableWorkload(Workload):
    target: str = MISSING
    """`pkg.mod:build` or `file.py:build`. `build(device, dtype)` returns (module or function, tuple of inputs)."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """More keyword arguments for `build`."""
    tokens: int | None = None
    """Tokens in one step, for tokens/s."""
    checkpointing: bool = False
    """Recompute each repeated block in the backward pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("workload.tokens", self.tokens, 1, 2**40)
        if ":" not in self.target and "." not in self.target:
            raise InputError(f"workload.target={self.target} names no function. Write it as pkg.module:build.")

    def cases(self, run: Run, folder: Path) -> list[Case]:
        from runner.stages.workload.sizes import measure

        with run.importing(self.target):
            if not callable(load_target(self.target)):
                raise InputError(f"workload.target={self.target} is not a function.")
        recipe = CallableRecipe(self, run.settings.dtype, run.settings.seed, run.device.free_memory)
        try:
            with run.undo.scope() as undo:
                recipe.size = measure(recipe.build("meta", undo))
        except InputError:
            raise
        except Exception:
            log.info("%s cannot be built on meta, so its size is unknown", self.target, exc_info=True)
        facts = {"tokens": self.tokens, "size": recipe.size}
        return [Case(self.target.rpartition("/")[2], recipe, facts=facts)]


@dataclass
class CallableRecipe:
    workload: CallableWorkload
    dtype: DType
    seed: int
    free_memory: Callable[[], int]
    size: Facts | None = None

    def describe(self) -> Facts:
        workload = self.workload
        known = {"kind": "callable", "model": workload.target, "step": workload.step, "dtype": self.dtype.name}
        return {**known, "arguments": workload.arguments} if workload.arguments else known

    def smaller(self) -> None:
        return None

    def build(self, device: str, undo: UndoLog) -> Instance:
        import torch

        from runner.pipeline.instance import Instance, tensors_in
        from runner.stages.workload.blocks import checkpoint_blocks
        from runner.stages.workload.sizes import require_room, size_outputs

        workload = self.workload
        if device != "meta" and self.size:
            require_room(self.size, self.free_memory())
        torch.manual_seed(self.seed)
        build = load_target(workload.target)
        built = build(torch.device(device), getattr(torch, self.dtype.weights), **workload.arguments)
        if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
            raise InputError(f"{workload.target} must return (module or function, tuple of inputs).")
        module, inputs = built
        instance = Instance(
            module,
            module,
            device,
            workload.step,
            args=() if isinstance(inputs, dict) else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,),
            kwargs=inputs if isinstance(inputs, dict) else {},
            autocast=getattr(torch, self.dtype.autocast) if self.dtype.autocast else None,
            seed=self.seed,
        )
        tensors = tensors_in(inputs)
        self._require_on(device, [*instance.parameters(), *tensors])
        if isinstance(module, torch.nn.Module):
            module.train(instance.needs_gradients)
        if instance.needs_gradients and not any(each.requires_grad for each in (*instance.parameters(), *tensors)):
            # A function has no weights, so its inputs get the gradients.
            for tensor in tensors:
                tensor.requires_grad_(tensor.is_floating_point())
        if workload.checkpointing:
            checkpoint_blocks(module)
        if device == "meta" and self.size:
            size_outputs(instance, self.size)
        return instance

    def _require_on(self, device: str, tensors: list[Any]) -> None:
        """Else work done on the CPU would be credited to the accelerator."""
        kind = device.partition(":")[0]
        if tensors and all(tensor.device.type != kind for tensor in tensors):
            message = f"{self.workload.target} made its tensors on {tensors[0].device}. Use the `device` it is given."
            raise RunError(message) if kind == "meta" else InputError(message)
