"""Which module each moment of a profile belongs to. Backward work belongs to the module whose forward caused it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from linecache import getline
from urllib.parse import quote, unquote

from runner.profiles.events import HostEvent, Kernel
from runner.profiles.walk import BACKWARD_NODE

MODULE_RANGE = "nn.Module: "
"""Ours are followed by a path. Those of the profiler's `with_stack` are followed by a class and a number."""
LINE_MARK = "line: "
"""The file and line follow, and a number that tells apart the calls that led there."""
LOADER_RANGE = "enumerate(DataLoader)"
OUTSIDE, OPTIMIZER, LOADER = "(outside any module)", "(optimizer)", "(data loader)"
BEGINS_AN_OWNER = (MODULE_RANGE, BACKWARD_NODE, LOADER_RANGE)
MOST_NODES = 1 << 20
CALLED_MEMBER = re.compile(r"self\.(\w+)[([]")

Stack = tuple[tuple[str, int], ...]
"""Files and lines, the outermost first."""


def range_name(prefix: str, text: str) -> str:
    """The profiler exports a name that is not ASCII as "unknown", and older ones do not escape a quote."""
    return prefix + quote(text, safe=" #()*+,/:<=>@[]", errors="surrogateescape")


def text_in(prefix: str, name: str) -> str:
    return unquote(name.removeprefix(prefix), errors="surrogateescape")


def line_in(mark: str | None) -> str | None:
    return mark and mark.rpartition(" #")[0]


def common_path(paths: Iterable[str]) -> str:
    """The longest path that holds them all, with `*` where they differ."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    shared = [names[0] if len(set(names)) == 1 else None for names in levels]
    while shared and shared[-1] is None:
        shared.pop()
    return ".".join(name or "*" for name in shared)


@dataclass
class ModuleMap:
    """What a live model tells that its profile does not. Paths have `*` for the copies of a repeated block."""

    root: str | None = None
    """The largest model."""
    sources: dict[str, str] = field(default_factory=dict)
    by_weight: defaultdict[tuple[int, ...], set[str]] = field(default_factory=lambda: defaultdict(set))
    """By a matrix's two sizes, the smaller first."""
    by_merged_weight: defaultdict[tuple[int, ...], set[str]] = field(default_factory=lambda: defaultdict(set))
    attentions: set[str] = field(default_factory=set)
    by_line: defaultdict[tuple[str, int], set[str]] = field(default_factory=lambda: defaultdict(set))
    """By each line of their `forward`."""
    stacks: dict[str, Stack] = field(default_factory=dict)
    """By a line's mark."""

    def innermost(self, owner: str, mark: str | None, *, has_weight: bool = False) -> str:
        """Where no range tells the module, the calls that led to a line do.

        torch's own modules leave no frame. A kernel that `has_weight` is theirs if its line calls them.
        """
        found, called = {owner}, list[str]()
        for file, line in self.stacks.get(mark or "", ()):
            candidates = self.by_line.get((file, line), set())
            if inner := {path for path in candidates if any(self._holds(each, path) for each in found)}:
                named = {path for path in inner if path.rstrip(".*0123456789").rpartition(".")[2] in called}
                found = named or inner & found or inner
            called = CALLED_MEMBER.findall(getline(file, line))
        prefixes = ["" if path == self.root else f"{path}." for path in found] if has_weight else []
        members = {prefix + name for prefix in prefixes for name in called} & self.sources.keys()
        return self.narrowest(owner, members or found)

    def _holds(self, owner: str, path: str) -> bool:
        return owner in (self.root, OUTSIDE) or f"{path}.".startswith(f"{owner}.")

    def narrowest(self, owner: str, candidates: set[str]) -> str:
        """The longest path that holds all of those candidates that lie in `owner`."""
        return common_path(path for path in candidates if self._holds(owner, path)) or owner


class Owners:
    """Give it a walk's events in order."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self._open: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)
        """By thread, when each open owner ends."""
        self._nodes: dict[int | tuple[int, int], tuple[str, str | None]] = {}
        self._last_node: tuple[str, str | None] = OUTSIDE, None
        self._marks: dict[int, str | None] = {}
        """By thread, the last one since a node of the backward pass began."""
        self._roots: set[str] = set()

    def event(self, event: HostEvent) -> None:
        label = event.label
        if label.name.startswith(LINE_MARK):
            self._marks[event.thread] = text_in(LINE_MARK, label.name) or None
        elif label.name.startswith(BEGINS_AN_OWNER):
            around = self.at(event.thread, event.start)
            self._open[event.thread].append((event.end, self._begun_by(event, around)))
        elif event.sequence >= 0 and event.phase != "backward":
            if len(self._nodes) >= MOST_NODES:
                self._nodes.clear()
            # Each thread numbers its own nodes, and recomputation runs on that of the backward pass.
            key = (event.thread, event.sequence) if event.phase == "recompute" else event.sequence
            self._nodes[key] = self.at(event.thread, event.start), self._marks.get(event.thread)
        elif (
            event.sequence >= 0
            and (node := event.parent)
            and node.sequence < 0
            and node.label.name.startswith(BACKWARD_NODE)
        ):
            # torch_npu gives the number only to the function inside the node.
            self._open[event.thread].append((node.end, self._of_node(node, event.sequence)))
        elif label.category == "python" and label.name.endswith("): forward"):
            file, _, line = label.name.removesuffix("): forward").rpartition("(")
            self.sources.setdefault(self.at(event.thread, event.start), f"{file}:{line}")

    def of(self, kernel: Kernel) -> str:
        if not (launcher := kernel.launcher):
            return OUTSIDE
        return OPTIMIZER if launcher.phase == "optimizer" else self.at(launcher.thread, kernel.launched)

    def mark_in(self, event: HostEvent | None, thread: int) -> str | None:
        """Backward time is assigned to the line of its forward pass. Compiled code tells that line itself."""
        mark = self._marks.get(thread)
        is_backward = event is not None and event.phase == "backward" and not (event.is_compiled and mark)
        return self._last_node[1] if is_backward else mark

    def at(self, thread: int, time: float) -> str:
        stack = self._open[thread]
        while stack and stack[-1][0] <= time:
            stack.pop()
        return stack[-1][1] if stack else OUTSIDE

    def _of_node(self, node: HostEvent, sequence: int) -> str:
        is_reentrant = node.parent is not None and node.parent.phase != "forward"
        self._last_node = self._nodes.get((node.thread, sequence) if is_reentrant else sequence, (OUTSIDE, None))
        return self._last_node[0]

    def _begun_by(self, event: HostEvent, around: str) -> str:
        name = event.label.name
        if name.startswith(LOADER_RANGE):
            return LOADER
        if name.startswith(BACKWARD_NODE):
            self._marks[event.thread] = None
            # A node that adds up a weight's gradient has no number, and follows the one that made the gradient.
            return self._of_node(event, event.sequence) if event.sequence >= 0 else self._last_node[0]
        name = text_in(MODULE_RANGE, name)
        if event.label.category != "python":
            return name
        name = name.rpartition("_")[0] or name
        if around == OUTSIDE:
            self._roots.add(name)
        # Recomputation calls a block again inside a node of that block.
        is_again = event.phase != "forward" and name in (names := around.split("."))
        if is_again:
            return ".".join(names[: names.index(name) + 1])
        return name if around == OUTSIDE or around in self._roots else f"{around}.{name}"
