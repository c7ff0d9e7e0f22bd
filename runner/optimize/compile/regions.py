"""Divides a model into regions around its repeated blocks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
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
class Regions:
    """Modules are named by their path, so that these fit every build of a case."""

    groups: list[list[str]] = field(default_factory=list)
    """Each is compiled once, for all the modules listed."""
    loops: list[str] = field(default_factory=list)
    """The modules that call the regions in turn. They stay eager, since tracing them would trace every block."""
    heads: list[str] = field(default_factory=list)
    """The modules around the loops, outermost first. What each does itself, such as its loss, is compiled with it."""
    wrappers: list[str] = field(default_factory=list)
    """Those of peft and torch, which only pass a call on, and those that hold a fused head. They stay eager."""

    @property
    def repeated(self) -> list[list[str]]:
        return [paths for paths in self.groups if len(paths) > 1]

    @property
    def compiled(self) -> list[list[str]]:
        return [*self.groups, *([head] for head in self.heads)]

    @property
    def watched(self) -> list[str]:
        """The first path of each region whose calls are noted."""
        return [*(paths[0] for paths in self.repeated), *(head for head in self.heads if head != ROOT)]

    def leave_eager(self, must_stay: Callable[[str], bool]) -> None:
        groups = [paths for paths in self.groups if must_stay(paths[0])]
        self.groups = [paths for paths in self.groups if paths not in groups]
        self.wrappers += [*filter(must_stay, self.heads), *(path for paths in groups for path in paths)]
        self.heads = [head for head in self.heads if head not in self.wrappers]

    @property
    def final_head(self) -> str | None:
        """The head whose outputs are the workload's, if there is one."""
        outermost = self.heads[0] if self.heads else None
        return outermost if outermost is not None and set(_above(outermost)) <= set(self.wrappers) else None


def find_regions(root: object, *, whole_blocks: bool = False) -> Regions | None:
    """None where nothing repeats. `whole_blocks` gives fewer calls a step, at the price of more to compile."""
    if not isinstance(root, nn.Module):
        return None
    divider = _Divider(whole_blocks)
    if not divider.holds_blocks(root):
        return None
    divider.add_model(root, ROOT)
    divider.regions.groups = list(divider.by_structure.values())
    return divider.regions


def _above(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names))]


class _Divider(BlockFinder):
    def __init__(self, whole_blocks: bool) -> None:
        super().__init__()
        self._whole_blocks = whole_blocks
        self.regions = Regions()
        self.by_structure: dict[object, list[str]] = defaultdict(list)
        self._placed: set[nn.Module] = set()

    def add_model(self, model: nn.Module, path: str) -> None:
        """A model in a wrapper is divided as it would be alone."""
        has_a_list = isinstance(model, LISTS) or any(isinstance(child, CONTAINERS) for child in model.children())
        if has_a_list or self.twins_in(model):
            self.open(model, path, is_model=True)
            return
        inner = {name: child for name, child in model.named_children() if self.holds_blocks(child)}
        # By module, since a head's weight may be tied to one inside.
        inside = {module for child in inner.values() for module in child.modules()}
        only_wraps = not any(list(each.parameters(recurse=False)) for each in set(model.modules()) - inside)
        passes_on = only_wraps and _package_of(model) in PACKAGES_OF_WRAPPERS
        (self.regions.wrappers if passes_on else self.regions.heads).append(path)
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
            self.regions.loops.append(path)
        blocks = self.twins_in(module)
        is_stack = bool(blocks) and isinstance(module, LISTS)
        for name, child in module.named_children():
            child_path = f"{path}.{name}".removeprefix(".")
            if child in self._placed:
                continue
            self._placed.add(child)
            is_opened = isinstance(child, CONTAINERS) if self._whole_blocks and is_stack else _only_lists_modules(child)
            if is_opened or (child not in blocks and self.holds_blocks(child)):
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

    def __init__(self, forward: Callable[..., Any], note_call: Callable[[], None]) -> None:
        self.__wrapped__, self.note_call = forward, note_call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _leave_the_graph_for_regions(self, args, kwargs)


@torch.compiler.disable
def _leave_the_graph_for_regions(boundary: Boundary, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    boundary.note_call()
    return boundary.__wrapped__(*args, **kwargs)


BOUNDARY_NAME = _leave_the_graph_for_regions.__name__
"""Dynamo names it in the graph breaks that are ours."""


def compile_regions(
    root: nn.Module, regions: Regions, compile_forward: CompileForward, called: set[str], undo: UndoLog
) -> None:
    """A watched region joins `called` when it runs. Hooks, such as those of sharding, stay outside the graphs."""
    for paths in regions.compiled:
        for module in map(root.get_submodule, paths):
            undo.set_attribute(module, "forward", compile_forward(paths[0], module.forward))
    # A wrapper may skip any level, as peft does. So there is a boundary at each, down to the blocks.
    around = [[path] for path in (*regions.wrappers, *regions.heads, *regions.loops) if path != ROOT]
    for paths in (*around, *regions.repeated):
        for module in map(root.get_submodule, paths):
            undo.set_attribute(module, "forward", Boundary(module.forward, partial(called.add, paths[0])))
