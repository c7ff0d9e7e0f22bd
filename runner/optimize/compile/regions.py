"""Finds a model's repeated blocks, and divides the model into regions around them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from runner.undo import UndoLog

CONTAINERS = (nn.ModuleList, nn.ModuleDict)
LISTS = (*CONTAINERS, nn.Sequential)
ROOT = ""
PACKAGES_OF_WRAPPERS = ("peft", "torch")

CompileForward = Callable[[str, Callable[..., Any]], Callable[..., Any]]
"""Given a region's first path and the `forward` of one of its modules, gives what to call in its place."""


@dataclass
class Plan:
    """Modules are named by their path, so one plan fits every build of a case."""

    regions: list[list[str]] = field(default_factory=list)
    """Each is compiled once, for all the modules listed."""
    loops: list[str] = field(default_factory=list)
    """The modules that call the regions in turn. They stay eager, since tracing them would trace every block."""
    heads: list[str] = field(default_factory=list)
    """The modules around the loops, outermost first. What each does itself, such as its loss, is compiled with it."""
    wrappers: list[str] = field(default_factory=list)
    """Those of peft and torch, which only pass a call on. They stay eager."""

    @property
    def repeated(self) -> list[list[str]]:
        return [paths for paths in self.regions if len(paths) > 1]

    @property
    def final_head(self) -> str | None:
        """The head whose outputs are the workload's, if there is one."""
        outermost = self.heads[0] if self.heads else None
        return outermost if outermost is not None and set(_above(outermost)) <= set(self.wrappers) else None


def plan_regions(root: object) -> Plan | None:
    """None where nothing repeats."""
    if not isinstance(root, nn.Module):
        return None
    planner = _Planner()
    if not planner.holds_blocks(root):
        return None
    planner.add_model(root, ROOT)
    planner.plan.regions = list(planner.by_structure.values())
    return planner.plan


def _above(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names))]


class _Planner:
    def __init__(self) -> None:
        self.plan = Plan()
        self.by_structure: dict[object, list[str]] = defaultdict(list)
        self.structure = cache(self._structure)
        self.holds_blocks = cache(self._holds_blocks)
        self._placed: set[nn.Module] = set()

    def _structure(self, module: nn.Module) -> tuple[object, ...]:
        own = tuple((name, weight.shape, weight.dtype) for name, weight in module.named_parameters(recurse=False))
        return type(module), own, tuple((name, self.structure(child)) for name, child in module.named_children())

    def blocks_of(self, parent: nn.Module) -> list[nn.Module]:
        """The children that have a twin. Twin models, such as a student and its teacher, are no blocks."""
        candidates = _large_children(parent)
        copies = Counter(map(self.structure, candidates))
        twins = [child for child in candidates if copies[self.structure(child)] > 1]
        return twins if isinstance(parent, LISTS) else [child for child in twins if not self._has_a_stack(child)]

    def _has_a_stack(self, module: nn.Module) -> bool:
        return any(isinstance(each, LISTS) and self.blocks_of(each) for each in module.modules())

    def _holds_blocks(self, module: nn.Module) -> bool:
        # Blocks of one class may differ, as T5's first does, and still share parts.
        is_stack = isinstance(module, nn.ModuleList) and len(_large_children(module)) > 1
        is_stack = is_stack and len(set(map(type, module.children()))) == 1
        return is_stack or bool(self.blocks_of(module)) or any(map(self.holds_blocks, module.children()))

    def add_model(self, model: nn.Module, path: str) -> None:
        """A model in a wrapper is divided as it would be alone."""
        has_a_list = isinstance(model, LISTS) or any(isinstance(child, CONTAINERS) for child in model.children())
        if has_a_list or self.blocks_of(model):
            self.open(model, path, is_model=True)
            return
        inner = {name: child for name, child in model.named_children() if self.holds_blocks(child)}
        only_wraps = set(model.parameters()) == {weight for child in inner.values() for weight in child.parameters()}
        passes_on = only_wraps and _package_of(model) in PACKAGES_OF_WRAPPERS
        (self.plan.wrappers if passes_on else self.plan.heads).append(path)
        for name, child in inner.items():
            child_path = f"{path}.{name}".removeprefix(".")
            if child in self._placed:
                continue
            self._placed.add(child)
            if only_wraps or _package_of(child) != _package_of(model):
                self.add_model(child, child_path)
            else:
                self.open(child, child_path)

    def open(self, module: nn.Module, path: str, is_model: bool = False) -> None:
        """Leave this module's own code eager, and make regions of its children."""
        if not isinstance(module, CONTAINERS):
            self.plan.loops.append(path)
        blocks = self.blocks_of(module)
        for name, child in module.named_children():
            child_path = f"{path}.{name}".removeprefix(".")
            if child in self._placed:
                continue
            self._placed.add(child)
            if _only_lists_modules(child) or (child not in blocks and self.holds_blocks(child)):
                self.open(child, child_path)
            # A graph of its own gains nothing for a dropout or a position table. A model's children include the loss.
            elif _has_weights(child) or is_model:
                self.by_structure[self.structure(child)].append(child_path)


def _large_children(parent: nn.Module) -> list[nn.Module]:
    """A pair of norms or a stack of linear layers is too small to count as blocks."""
    in_list = isinstance(parent, LISTS)
    return [
        child
        for child in parent.children()
        if _has_weights(child)
        and not isinstance(child, CONTAINERS)
        and (any(map(_has_weights, child.children())) or (in_list and not _is_torch_layer(child)))
    ]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _only_lists_modules(module: nn.Module) -> bool:
    """Such a block is opened, as its parts repeat more often than it does: T5's encoder and decoder share theirs."""
    children = list(module.children())
    return isinstance(module, CONTAINERS) or (len(children) == 1 and isinstance(children[0], nn.ModuleList))


def _package_of(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


class Boundary:
    """Stands in for a `forward`. Dynamo stops here and goes on after it, so that no caller's graph takes it in."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward
        self.was_called = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _leave_the_graph_for_regions(self, args, kwargs)


@torch.compiler.disable
def _leave_the_graph_for_regions(boundary: Boundary, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    boundary.was_called = True
    return boundary.__wrapped__(*args, **kwargs)


BOUNDARY_NAME = _leave_the_graph_for_regions.__name__
"""Dynamo names it in the graph breaks that are ours."""


def compile_regions(
    root: nn.Module, plan: Plan, compile_forward: CompileForward, undo: UndoLog
) -> Callable[[], set[str]]:
    """Gives a function that tells which heads and repeated regions have run so far, each by its first path.

    Hooks, such as those that gather a sharded block's weights, stay outside the graphs.
    """
    for paths in (*plan.regions, *([head] for head in plan.heads)):
        for module in map(root.get_submodule, paths):
            undo.set_attribute(module, "forward", compile_forward(paths[0], module.forward))
    # A wrapper may skip any level, as peft does. So there is a boundary at each, down to the blocks.
    boundaries: dict[str, Boundary] = {}
    for path in (*plan.wrappers, *plan.heads, *plan.loops, *(path for paths in plan.repeated for path in paths)):
        if path != ROOT:
            module = root.get_submodule(path)
            boundaries[path] = Boundary(module.forward)
            undo.set_attribute(module, "forward", boundaries[path])
    watched = [*plan.repeated, *([head] for head in plan.heads)]
    return lambda: {paths[0] for paths in watched if any(path == ROOT or boundaries[path].was_called for path in paths)}
