"""Divides a model into regions around its repeated blocks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from runner.undo import UndoLog
from runner.workloads.blocks import CONTAINERS, LISTS, BlockFinder, has_weights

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
    divider = _Divider()
    if not divider.holds_blocks(root):
        return None
    divider.add_model(root, ROOT)
    divider.plan.regions = list(divider.by_structure.values())
    return divider.plan


def _above(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names))]


class _Divider(BlockFinder):
    def __init__(self) -> None:
        super().__init__()
        self.plan = Plan()
        self.by_structure: dict[object, list[str]] = defaultdict(list)
        self._placed: set[nn.Module] = set()

    def add_model(self, model: nn.Module, path: str) -> None:
        """A model in a wrapper is divided as it would be alone."""
        has_a_list = isinstance(model, LISTS) or any(isinstance(child, CONTAINERS) for child in model.children())
        if has_a_list or self.twins_in(model):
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
        blocks = self.twins_in(module)
        for name, child in module.named_children():
            child_path = f"{path}.{name}".removeprefix(".")
            if child in self._placed:
                continue
            self._placed.add(child)
            if _only_lists_modules(child) or (child not in blocks and self.holds_blocks(child)):
                self.open(child, child_path)
            # A graph of its own gains nothing for a dropout or a position table. A model's children include the loss.
            elif has_weights(child) or is_model:
                self.by_structure[self.structure(child)].append(child_path)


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
