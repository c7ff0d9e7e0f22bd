"""Decides at each call of a block whether a fast path applies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from runner.accuracy.samples import Sample
from runner.errors import first_cause
from runner.optimize.call.regional import NAME, compiling_quickly, why_not_used
from runner.optimize.compile.graphs import Runnable
from runner.optimize.compile.replays import Replays
from runner.optimize.first_use import rehearse
from runner.optimize.ops.witness import Witness
from runner.torch_private import compiler, modules, operators

if TYPE_CHECKING:
    from runner.optimize.fused.install import FusedForward, Installer

CACHES = ("past_key_values", "past_key_value", "layer_past", "cache", "cache_params", "kv_cache")
HARMLESS_HOOKS = ("transformers.utils.output_capturing", "torch.distributed.fsdp", "runner.")
"""The modules that they come from. transformers collects a router's logits in this way, for the auxiliary loss."""

Compiled = Callable[[Runnable, tuple[Any, ...], dict[str, Any]], Any]
"""Calls a function with these arguments, compiled."""


class Owner(Protocol):
    witness: Witness
    installer: "Installer | None"
    replays: Replays | None

    def is_ready(self, given: Tensor | None) -> bool:
        """Whether the fast paths are there for the device of this input. The first call makes them."""

    def compile(self, region: "Region") -> Compiled | None: ...


@dataclass(eq=False)
class Region:
    """What the copies of a block share."""

    path: str
    target: str
    may_compile: bool = True
    compiled: Compiled | None = None
    fused_is_right: dict[object, bool] = field(default_factory=dict)
    """By the kind of call."""


class Switch:
    def __init__(self, module: nn.Module, region: Region, owner: Owner) -> None:
        self.module, self.region, self.owner, self.own = module, region, owner, module.forward
        self._parts: modules.Parts | None = None
        self._fused: FusedForward | None = None
        self._hooks_when_matched: int | None = None
        self._modes = operators.mode_counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.own(*args, **kwargs)
        if not self._takes(args, kwargs):
            # A frozen tower runs in every step, and is no evaluation.
            if self.owner.replays and not torch.is_grad_enabled() and self._parts:
                self.owner.replays.make_room()
            return self.own(*args, **kwargs)
        if _checkpoints_in_forward(self.module):
            return vars(self.module)["_gradient_checkpointing_func"](partial(self._inside_checkpoint, **kwargs), *args)
        if (fused := self._fused) and self._is_right(fused, args, kwargs):
            given = (*fused.bound, self.module, *args)
            if fused.is_whole and kwargs.get("attention_mask") is None:
                return fused.function(*given, **kwargs)
            return self._call_compiled(fused.function, given, kwargs)
        # An older Dynamo guards on a bound method's identity, and would compile each copy of a block anew.
        if isinstance(self.own, MethodType):
            return self._call_compiled(self.own.__func__, (self.own.__self__, *args), kwargs)
        return self._call_compiled(self.own, args, kwargs)

    def _call_compiled(self, function: Runnable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        region = self.region
        if region.may_compile and not region.compiled:
            with compiling_quickly():
                region.compiled = self.owner.compile(region)
                region.may_compile = region.compiled is not None
                return self._call_compiled(function, args, kwargs)
        if not region.compiled:
            return function(*args, **kwargs)
        try:
            return region.compiled(function, args, kwargs)
        except compiler.compile_errors() as error:
            failure = first_cause(error)
        # If the fault is the caller's, the model's own error shows it.
        result = function(*args, **kwargs)
        region.compiled, region.may_compile = None, False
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
        if not (self.module.training or torch.is_grad_enabled()) or modules.is_transforming():
            return False
        values = (*args, *kwargs.values())
        if any(kwargs.get(name) is not None for name in CACHES) or any(hasattr(x, "get_seq_length") for x in values):
            return self.module.training and self._pass_over("it is called with a KV cache. Pass use_cache=False")
        if not self.owner.is_ready(next((each for each in values if isinstance(each, Tensor)), None)):
            return False
        if not (self._parts and self._parts.are_unchanged()):
            self._parts, self._hooks_when_matched = modules.Parts(self.module), None
        # A hook may keep a result to take its gradient, and compiled code has none for a result inside it.
        hooks = self._parts.hooks()
        if not all(getattr(hook, "__module__", "").startswith(HARMLESS_HOOKS) for hook in hooks):
            return self._pass_over("a module inside it has a hook")
        if self._hooks_when_matched != len(hooks) and self.owner.installer:
            self._fused, self._hooks_when_matched = self.owner.installer.fused_forward(self.module), len(hooks)
        return True

    def _is_right(self, fused: "FusedForward", args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        installer, known = self.owner.installer, self.region.fused_is_right
        if not installer or len(args) != 1 or args[0].numel() < installer.fuse_from:
            return False
        autocast = Sample.as_called(args).autocast
        kind = (fused, args[0].dtype, autocast, torch.is_grad_enabled(), *map(type, kwargs.values()))
        # Selective checkpointing would record the check's operators as the block's.
        if kind not in known and not self._modes():
            fast, call = partial(fused.function, *fused.bound, self.module), Sample(args, kwargs, autocast)
            rehearse(fast, call, weights := dict(self.module.named_parameters()))
            if reason := why_not_used(fast, self.own, call, weights):
                self.owner.witness.pass_over(self.region.target, "fused", reason)
            for op in () if reason else fused.ops:
                installer.note_use(self.region.target, op)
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
