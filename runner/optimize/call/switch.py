"""Decides at each call of a block whether a fast path applies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from runner.accuracy.samples import Sample
from runner.errors import first_cause
from runner.optimize.call.regional import NAME, why_not_used
from runner.optimize.compile.graphs import Runnable
from runner.optimize.ops.witness import Witness
from runner.torch_private import compiler, modules, operators

if TYPE_CHECKING:
    from runner.optimize.fused.install import Installer

CACHES = ("past_key_values", "past_key_value", "layer_past", "cache", "cache_params", "kv_cache")


class Owner(Protocol):
    witness: Witness
    installer: "Installer | None"

    def is_ready(self, given: Tensor | None) -> bool:
        """Whether the fast paths are there for the device of this input. The first call makes them."""


@dataclass(eq=False)
class Region:
    """What the copies of a block share."""

    path: str
    target: str
    compiled: Callable[[Runnable, tuple[Any, ...], dict[str, Any]], Any] | None = None
    fused_is_right: dict[object, bool] = field(default_factory=dict)
    """By the kind of call."""


class Switch:
    def __init__(self, module: nn.Module, region: Region, owner: Owner) -> None:
        self.module, self.region, self.owner, self.own = module, region, owner, module.forward
        self._parts: modules.Parts | None = None
        self._fused: Any = None
        """The class of a fused Llama-style layer. The module keeps its own, on which FSDP2 may build."""
        self._is_matched = False
        self._modes = operators.mode_counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._takes(args, kwargs):
            return self.own(*args, **kwargs)
        if _checkpoints_in_forward(self.module):
            return vars(self.module)["_gradient_checkpointing_func"](partial(self._inside_checkpoint, **kwargs), *args)
        # An older Dynamo guards on a bound method's identity, and would compile each copy of a block anew.
        function, given = self.own, args
        if self._fused and self._fused_is_right(args, kwargs):
            function, given = self._fused.forward_as, (self._fused, self.module, *args)
        elif getattr(self.own, "__self__", None) is self.module:
            function, given = self.own.__func__, (self.module, *args)  # type: ignore[attr-defined]
        if not self.region.compiled:
            return function(*given, **kwargs)
        try:
            return self.region.compiled(function, given, kwargs)
        except compiler.compile_errors() as error:
            failure = first_cause(error)
        # If the fault is the caller's, the model's own error shows it.
        result = function(*given, **kwargs)
        self.region.compiled = None
        self._pass_over(f"it does not compile ({failure})")
        return result

    def _inside_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.module
        layer.gradient_checkpointing = False
        try:
            return self(*args, **kwargs)
        finally:
            layer.gradient_checkpointing = True

    def _takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # Reentrant checkpointing runs a block without gradients first, and its dropout must be the same both times.
        if not (self.module.training or torch.is_grad_enabled()):
            return False
        values = (*args, *kwargs.values())
        if any(kwargs.get(name) is not None for name in CACHES) or any(hasattr(x, "get_seq_length") for x in values):
            return (
                self._pass_over("it is called with a KV cache. Pass use_cache=False") if self.module.training else False
            )
        if not self.owner.is_ready(next((each for each in values if isinstance(each, Tensor)), None)):
            return False
        if not (self._parts and self._parts.are_unchanged()):
            self._parts, self._is_matched = modules.Parts(self.module), False
        # Compiled code would not notice a hook that came after it.
        if self._parts.have_hooks():
            return self._pass_over("a module inside it has a hook")
        if not self._is_matched and self.owner.installer:
            self._fused, self._is_matched = self.owner.installer.fused_class(self.module), True
        return True

    def _fused_is_right(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        fused, known = self._fused, self.region.fused_is_right
        if len(args) != 1 or args[0].numel() < fused.fuse_from:
            return False
        autocast = Sample.as_called(args).autocast
        kind = (fused, args[0].dtype, autocast, torch.is_grad_enabled(), *map(type, kwargs.values()))
        # Selective checkpointing would record the check's operators as the block's.
        if kind not in known and not self._modes() and self.owner.installer:
            fast, weights = partial(fused.forward_as, fused, self.module), dict(self.module.named_parameters())
            if reason := why_not_used(fast, self.own, Sample(args, kwargs, autocast), weights):
                self.owner.witness.pass_over(self.region.target, "fused", reason)
            else:
                self.owner.installer.note_use_of(fused)
            known[kind] = not reason
        return known.get(kind, False)

    def _pass_over(self, reason: str) -> bool:
        self.owner.witness.pass_over(self.region.target, NAME, reason)
        return False


def _checkpoints_in_forward(module: nn.Module) -> bool:
    """A layer of transformers does so in `__call__` up to some version, and later in the forward that we skip."""
    if not (getattr(module, "gradient_checkpointing", False) and module.training and torch.is_grad_enabled()):
        return False
    base = next((kind for kind in type(module).__mro__ if kind.__name__ == "GradientCheckpointingLayer"), None)
    return base is not None and "__call__" not in vars(base)
