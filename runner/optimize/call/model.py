"""Gives a user's model our kernels and regional compiling, tells what came of it, and takes them away again."""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from runner.devices.detect import CLASS_NAMES, device_class
from runner.dtypes import DType
from runner.errors import InputError, NoCompilerError, require_range
from runner.garbage import collections_rare
from runner.optimize.call.packing import skip_needless_search
from runner.optimize.call.regional import NAME, RegionalCompiler
from runner.optimize.call.state import keep_state_together
from runner.optimize.call.switch import CACHES, Compiled, Region, Switch
from runner.optimize.compile.graphs import Runnable, require_backend
from runner.optimize.compile.passes import passes_of, stays_eager
from runner.optimize.compile.regions import ROOT, find_regions
from runner.optimize.compile.replays import Replays
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.witness import Witness
from runner.optimize.providers.fused import installer_for
from runner.optimize.stand_ins import stand_in
from runner.results.records import NotSwapped, Swapped
from runner.undo import UndoLog
from runner.workloads.blocks import CONTAINERS, has_weights, heads_of, unwrapped

if TYPE_CHECKING:
    from runner.optimize.decoding.hf_generate import FastGenerate
    from runner.optimize.fused.install import Installer

_OPTIMIZED: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Optimization]]" = weakref.WeakKeyDictionary()


def optimization_of(model: nn.Module) -> "Optimization | None":
    """Also through a wrapper, such as DDP's or peft's."""
    return next(filter(None, (_OPTIMIZED[module]() for module in model.modules() if module in _OPTIMIZED)), None)


def tell(line: str) -> None:
    """Once for all ranks."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized() and torch.distributed.get_rank()):
        print(f"mfu-runner: {line}", file=sys.stderr, flush=True)


class Optimization:
    """Changes the model in place, and the model keeps it alive.

    The work is done at the first training call, when the model has its device, dtype and adapters. `say` gets a line
    for each thing that is done or passed over.
    """

    def __init__(
        self, model: nn.Module, backend: str, fuse_from: int, say: Callable[[str], object], graphs: bool = True
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise InputError(f"optimize takes a torch.nn.Module of Python code, not a {type(model).__name__}.")
        require_range("fuse_from", fuse_from, 1, 2**62)
        require_backend(backend)
        while earlier := optimization_of(model):
            earlier.undo()
        self.witness = Witness(on_entry=lambda entry: say(_line(entry)))
        self._model, self._backend, self._fuse_from = model, backend, fuse_from
        # What torch's compiler holds on to must not hold the model.
        self._modules, self._process = UndoLog(), UndoLog()
        self._device: torch.device | None = None
        self.installer: Installer | None = None
        self.replays: Replays | None = None
        self._wants_graphs = graphs and backend == "inductor"
        self._compiler: RegionalCompiler | None = None
        self._regions: dict[Region, list[nn.Module]] = {}
        for paths in _groups_of(model, whole_blocks=self._wants_graphs and torch.cuda.is_available()):
            members = [unwrapped(model.get_submodule(path)) for path in paths]
            self._regions[region := Region(paths[0], type(members[0]).__name__)] = members
            for member in members:
                stand_in(member, Switch(member, region, self), self._modules)
        skip_needless_search(model, self._modules)
        if cached := next(filter(_makes_a_cache, model.modules()), None):
            stand_in(cached, partial(_without_cache, cached, cached.forward), self._modules)
        self.generate: FastGenerate | None = None
        """Where the model has transformers' `generate`."""
        if any(hasattr(module, "generation_config") for module in model.modules()):
            from runner.optimize.decoding.hf_generate import speed_up_generate

            self.generate = speed_up_generate(model, self._modules, self.witness)
        self._modules.set_item(_OPTIMIZED, model, weakref.ref(self))

    @property
    def applied(self) -> list[Swapped]:
        return list(self.witness.swaps)

    @property
    def passed_over(self) -> list[NotSwapped]:
        return list(self.witness.not_swapped)

    def undo(self) -> None:
        """Call it between two steps."""
        with self._process, self._modules:
            if self.replays:
                self.replays.drop()
            self.replays = None

    def __str__(self) -> str:
        lines = [*map(_line, self.applied), *map(_line, self.passed_over)]
        return "\n".join(lines) or "The model has had no training call yet."

    def is_ready(self, given: Tensor | None) -> bool:
        # Training needs the memory that `generate` keeps.
        if self.generate:
            self.generate.release()
        if given is None or given.device.type not in CLASS_NAMES:
            return False
        if self._device is None or (self._device.type == "cpu" != given.device.type):
            self._device = given.device
            with collections_rare():
                self._prepare(given.device)
        return given.device == self._device

    def _prepare(self, where: torch.device) -> None:
        model, device = self._model, device_class(where.type)(where.index or 0)
        # Each fast path is checked on the model's own tensors instead of on examples.
        registry = Registry(device, DType(), self._process, factor=None)
        self.installer = installer_for(model, registry, self.witness, self._fuse_from)
        if self.installer:
            self.installer.add_passes(model, self._modules)
            self.installer.fuse_heads(model, self._modules, self._place)
            self.installer.fuse_optimizer(_Owned(model), self._process)
            self.installer.start_building(model)
        self._registry, self._compiler = registry, None
        has_graphs = self._wants_graphs and where.type == "cuda" and not _moves_weights(model)
        self.replays = Replays(where, self.witness) if has_graphs else None
        if has_graphs:
            keep_state_together(_Owned(model), self._process)
        for region, members in self._regions.items():
            region.compiled, region.may_compile = None, not stays_eager(members[0])
        if not any(region.may_compile for region in self._regions):
            self.witness.pass_over(type(model).__name__, NAME, "its head must stay eager for the fused loss")

    def compile(self, region: Region) -> Compiled | None:
        try:
            copies = max(map(len, self._regions.values()))
            self._compiler = self._compiler or RegionalCompiler(
                self._registry, self.witness, self._backend, passes_of(self._model), copies
            )
        except NoCompilerError as error:
            self.witness.pass_over(type(self._model).__name__, NAME, str(error).rstrip("."))
            return None
        is_block = sum(len(members) for each, members in self._regions.items() if each.target == region.target) > 1
        replays = weakref.ref(self.replays) if self.replays and is_block else None
        return self._compiler.region(region.path, region.target, replays)

    def _place(self, module: nn.Module, forward: Runnable) -> None:
        stand_in(module, partial(forward, module), self._modules)


def _groups_of(model: nn.Module, whole_blocks: bool) -> list[list[str]]:
    regions = find_regions(model, whole_blocks=whole_blocks)
    groups = regions.groups if regions else []
    groups = [paths for paths in groups if _is_worth_compiling(model.get_submodule(paths[0]), len(paths))]
    # A fused head keeps the whole model eager. Its parts are compiled then, and otherwise traced with it.
    return groups or [[ROOT], *([path] for path in _beside_heads(model, set(heads_of(model))))]


def _beside_heads(model: nn.Module, heads: set[nn.Module]) -> list[str]:
    """The largest parts that hold no head and no list of layers, as a list may be run many times."""
    found: list[str] = []
    for path, module in model.named_modules() if heads else ():
        is_divided = any(each in heads or isinstance(each, CONTAINERS) for each in module.modules())
        if not is_divided and _is_worth_compiling(module, 1) and not path.startswith(tuple(f"{p}." for p in found)):
            found.append(path)
    return found


def _is_worth_compiling(module: nn.Module, copies: int) -> bool:
    """A few of torch's own layers are one kernel each, and a graph of their own would only cost seconds."""
    is_torchs = all(type(each).__module__.startswith("torch.nn.") for each in module.modules())
    return has_weights(module) and not isinstance(module, nn.Embedding) and (copies > 1 or not is_torchs)


def _moves_weights(model: nn.Module) -> bool:
    """FSDP, DeepSpeed's ZeRO-3 and accelerate's offloading give a weight other memory at each use."""
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    is_sharded = any(kind.__module__.startswith("torch.distributed.fsdp") for kind in classes)
    marks = ("ds_id", "_fsdp_flattened", "_hf_hook")
    return is_sharded or any(hasattr(each, mark) for each in (*model.modules(), *model.parameters()) for mark in marks)


def _makes_a_cache(module: nn.Module) -> bool:
    """A vision-language model has the setting in its text's config, and may take the argument among its `kwargs`."""
    config = getattr(module, "config", None)
    if not any(getattr(each, "use_cache", False) for each in (config, getattr(config, "text_config", None))):
        return False
    taken = inspect.signature(module.forward).parameters.keys()
    return "labels" in taken and ("use_cache" in taken or ("kwargs" in taken and not taken.isdisjoint(CACHES)))


def _without_cache(model: nn.Module, forward: Runnable, /, *args: Any, **kwargs: Any) -> Any:
    """transformers fills a KV cache even in training. With `position_ids`, a cache changes what is masked."""
    unsaid = all(kwargs.get(name) is None for name in ("use_cache", "position_ids", *CACHES))
    if model.training and unsaid and len(args) <= 1 and kwargs.get("labels") is not None:
        kwargs["use_cache"] = False
    return forward(*args, **kwargs)


class _Owned:
    """Whether a weight is the model's. It does not keep the model alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._known = weakref.ref(model), dict[int, bool]()

    def __call__(self, weight: Tensor) -> bool:
        if id(weight) not in self._known:
            model = self._model()
            self._known[id(weight)] = model is not None and any(weight is each for each in model.parameters())
        return self._known[id(weight)]


def _line(entry: Swapped | NotSwapped) -> str:
    if isinstance(entry, Swapped):
        return f"{entry.target} uses {entry.op}."
    return f"{entry.target} is skipped by {entry.by}: {entry.reason}."
