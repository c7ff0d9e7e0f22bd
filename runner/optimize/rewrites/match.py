"""A part of a graph and what may take its place, and the conditions on which it may."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from runner.optimize.ops.declaration import Declaration
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.nodes import is_tensor, name_of, storage, value
from runner.torch_private import dispatch

# These copy their input where its strides do not suit them.
COPYING = ("contiguous", "reshape", "flatten", "linear", "matmul")


class SteppedAsideError(Exception):
    """A condition of a rewrite does not hold. The message says which."""


@dataclass
class Builder:
    """Adds nodes to a graph, each with its fake result."""

    graph: Graph
    like: Node
    """New nodes take their module and source line from it."""
    added: list[Node] = field(default_factory=list)

    def __call__(self, target: Callable[..., Any] | Declaration | str, *args: Any, **kwargs: Any) -> Node:
        called = target.overload if isinstance(target, Declaration) else target
        node = self.graph.create_node(
            "call_method" if isinstance(called, str) else "call_function", called, args, kwargs
        )
        self.added.append(node)
        node.meta = dict(self.like.meta)
        _fill_in_value(node, value(self.like))
        return node

    def again(self, old: list[Node], replaced: dict[Node, Node]) -> dict[Node, Node]:
        """Repeats these nodes on other inputs. Gives each one's copy."""
        new = dict(replaced)
        for node in old:
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: new.get(each, each))
            new[node] = self(node.target, *args, **kwargs)
            new[node].meta = node.meta | {"example_value": value(new[node])}
        return new

    def cast(self, node: Any, dtype: torch.dtype) -> Any:
        return node if node is None or value(node).dtype == dtype else self("to", node, dtype)

    def like_result(self, node: Node, old: Node) -> Node:
        """With the shape and the dtype of `old`."""
        if nodes.sizes(node) != nodes.sizes(old):
            node = self("reshape", node, [self._size(each) for each in value(old).shape])
        cast: Node = self.cast(node, value(old).dtype)
        return cast

    def _size(self, size: Any) -> Node | int:
        if isinstance(size, int) or str(size).isdigit():
            return nodes.hint(size)
        return next((each for each in self.graph.find_nodes(op="placeholder") if is_symbol(each, size)), -1)


def _fill_in_value(node: Node, like: Any) -> None:
    # As in Dynamo's own trace. Else torch 2.11 cannot run a frozen `linear` on symbolic sizes.
    with like.fake_mode, dispatch.python_dispatcher(), torch.set_grad_enabled(like.requires_grad):
        node.meta["example_value"] = nodes.run_node(node, *map_arg((node.args, node.kwargs), value))


def is_symbol(node: Node, size: object) -> bool:
    return isinstance(value(node), torch.SymInt) and str(value(node)) == str(size)


@dataclass
class Match:
    old: list[Node]
    """In the graph's order."""
    outputs: list[Node]
    build: Callable[[Builder], list[Node]]
    """Gives a node for each output."""
    examples: Mapping[Node, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """For the check: how to make an input from normal random numbers, where those will not do."""
    is_checked: bool = True
    may_be_written: bool = False
    """Whether the new results have memory of their own, which no gradient needs."""
    variants: Sequence[Mapping[Node, Callable[[Tensor], Tensor]]] = ()
    """The check runs once more for each, with these changes to its inputs."""

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that the old nodes compute in."""
        dtypes: list[torch.dtype] = [value(node).dtype for node in self.old if nodes.is_float(node)]
        return min(dtypes, key=lambda dtype: dtype.itemsize)

    @property
    def place(self) -> Node:
        """The new nodes go before this one: as late as the readers of the outputs allow."""
        readers = [user for node in self.outputs for user in node.users if user not in self.old]
        return max(node for node in self.outputs if all(node < reader for reader in readers))

    @staticmethod
    def inputs_of(inner: list[Node]) -> list[Node]:
        return sorted({each for node in inner for each in node.all_input_nodes} - {*inner})

    def require_closed(self) -> None:
        """Nothing else may read what the old nodes compute, or change what the new ones read or give."""
        old, outputs, every = set(self.old), set(self.outputs), list(self.old[0].graph.nodes)
        if not nodes.is_closed(old, outputs):
            raise SteppedAsideError("other code reads a value from inside it")
        during = [node for node in every if self.old[0] <= node <= self.old[-1]]
        if any(map(nodes.switches_mode, during)):
            raise SteppedAsideError("autocast or the gradient mode changes inside it")
        read, given = {*map(storage, self.inputs_of(self.old))}, {*map(storage, () if self.may_be_written else outputs)}
        for node in every:
            written = {*map(storage, nodes.written_by(node))}
            if (written & read and node >= self.old[0]) or (written & given and node not in old):
                raise SteppedAsideError("other code changes its inputs or its results in place")

    def replace_by(self, new: list[Node]) -> None:
        views: set[Node] = set()
        for old, fresh in zip(self.outputs, new, strict=True):
            for alias in _aliases_of(old) if _layout(old) != _layout(fresh) else ():
                if name_of(alias) == "view" and value(alias).dtype == value(old).dtype:
                    alias.op, alias.target = "call_method", "reshape"
            views |= {*_aliases_of(old, past_copies=True)} - {*self.old}
            old.replace_all_uses_with(fresh)
        erase(new[0].graph, self.old)
        # Later matches read the strides of these, and which tensors share their memory.
        for node in sorted(views):
            _fill_in_value(node, value(new[0]))

    def require_layouts(self, new: list[Node]) -> None:
        """A result with gaps or another order in memory must reach only code that cannot tell."""
        for old, fresh in zip(self.outputs, new, strict=True):
            aliases = _aliases_of(old) if _layout(old) != _layout(fresh) else []
            readers = [user for alias in aliases for user in alias.users if user not in aliases]
            # An elementwise result takes the order of its input, but not its gaps.
            keeps_order = _order(old) == _order(fresh)
            if not all(name_of(each) in COPYING or (keeps_order and not _may_read_strides(each)) for each in readers):
                raise SteppedAsideError("later code may rely on the strides of its result")


def _may_read_strides(node: Node) -> bool:
    runs_a_graph = nodes.runs_a_graph(node) and name_of(node) != "flex_attention"
    return node.op == "output" or name_of(node) == "as_strided" or runs_a_graph


def _layout(node: Node) -> list[int]:
    strides = zip(nodes.sizes(node), value(node).stride(), strict=True)
    return [nodes.hint(stride) for size, stride in strides if size > 1]


def _order(node: Node) -> list[int]:
    return [sorted(_layout(node)).index(stride) for stride in _layout(node)]


def _aliases_of(node: Node, past_copies: bool = False) -> list[Node]:
    found = [node]
    for alias in found:
        views = [each for each in alias.users if past_copies or name_of(each) not in (*COPYING, "as_strided")]
        found += [
            each for each in views if name_of(each) in ("chunk", "split", "unbind") or storage(each) is storage(node)
        ]
    return found


def erase(graph: Graph, unused: list[Node]) -> None:
    for node in reversed(unused):
        graph.erase_node(node)


def detach_sizes(graph: Graph) -> None:
    """A size or a dtype that is read from a tensor would keep that tensor alive. The graph's inputs tell it too."""
    symbols = [node for node in graph.find_nodes(op="placeholder") if isinstance(value(node), torch.SymInt)]
    for node in reversed(graph.nodes):
        if name_of(node) in ("size", "getitem") and not is_tensor(node):
            if same := next((each for each in symbols if each < node and is_symbol(each, value(node))), None):
                node.replace_all_uses_with(same)
            if not node.users:
                graph.erase_node(node)
        elif node.target is torch.Size:
            _spell_out(node)
        elif name_of(node) == "type_as" and nodes.is_cast(node):
            node.op, node.target, node.args, node.kwargs = "call_method", "to", (node.args[0], value(node).dtype), {}


def _spell_out(shape: Node) -> None:
    """A reshape gets the sizes themselves, as it does where they are static."""
    for user in [each for each in shape.users if name_of(each) in nodes.RESHAPES]:
        user.args = tuple(shape.args[0] if each is shape else each for each in user.args)
    if not shape.users:
        shape.graph.erase_node(shape)
