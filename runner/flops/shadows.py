"""Count compiled code with no change to how it runs: its graph, as Dynamo captured it, runs once more on meta."""

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils.checkpoint import checkpoint

from runner.flops.calls import STATE
from runner.flops.formulas.launches import innermost, multiplies_matrices
from runner.flops.location import NO_MODULE
from runner.flops.mask_rows import distinct
from runner.flops.meta import META
from runner.flops.tally import shapes_of
from runner.flops.values import Certainty, remember
from runner.torch_private import dispatch, taps

MOVES = ("cpu", "cuda", "npu", "pin_memory")
CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "copy_", "getitem", "setitem")
IN_PLACE = ("iadd", "isub", "imul", "itruediv")
SHORT_FLOATS = (torch.float16, torch.bfloat16)
PATH_PART = re.compile(r"\['?([^'\]]+)'?\]|\.(\w+)")
NOT_IN_A_PATH = ("_modules", "_orig_mod")


@dataclass(frozen=True, slots=True)
class Earlier:
    """The result of an earlier node."""

    position: int


@dataclass(slots=True)
class Node:
    call: Callable[..., Any]
    args: Any
    kwargs: Any
    dtype: torch.dtype | None = None
    """Of its result, as traced. Autocast does nothing on meta, so this stands in for it."""
    module: str = ""
    narrows: bool = False


class Shadow:
    """A copy of a graph that holds no tensor and names no device. Make it before a back end rewrites the graph."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        self.input_names = [node.name for node in placeholders]
        self.prefix = NO_MODULE
        """The path of the module that calls the graph."""
        places = {node: Earlier(position) for position, node in enumerate(placeholders)}
        self._nodes: list[Node] = []
        for node in graph.graph.nodes:
            if node.op != "placeholder":
                args, kwargs = map_aggregate((node.args, node.kwargs), partial(_portable, places))
                self._nodes.append(self._copied(node, graph, args, dict(kwargs)))
                places[node] = Earlier(len(places))

    def _copied(self, node: torch.fx.Node, graph: torch.fx.GraphModule, args: Any, kwargs: dict[str, Any]) -> Node:
        target: Any = node.target
        if node.op == "output":
            return Node(_same, args, {})
        if node.op == "get_attr":
            return Node(self._constant(_attribute(graph, target)), (), {})
        if node.op == "call_module":
            raise NotImplementedError("the graph calls a module")
        name, example = str(getattr(target, "__name__", target)), node.meta.get("example_value")
        if "device" in kwargs:
            kwargs["device"] = META
        if node.op == "call_method":
            args = [META if name == "to" and isinstance(arg, str) else arg for arg in args]
            call = _same if name in MOVES else partial(_method, name)
        elif args and isinstance(first := node.args[0], torch.fx.Node) and first.op == "get_attr":
            options = taps.checkpoint_options(target, _attribute(graph, first.target))
            call = partial(_checkpointed, options) if options else target
        elif kernel := taps.triton_kernel_of(target, kwargs):
            call = partial(_launch, f"triton:{innermost(kernel).__name__}", multiplies_matrices(kernel, set()))
        else:
            is_needed = node.users or taps.changes_only_this_thread(target) or isinstance(example, torch.Tensor)
            call = target if is_needed and "autocast" not in name else _nothing
        dtype = example.dtype if isinstance(example, torch.Tensor) and example.is_floating_point() else None
        narrows = dtype in SHORT_FLOATS and name not in CASTS and not name.endswith("_") and name not in IN_PLACE
        return Node(call, args, kwargs, dtype, _module_of(node), narrows)

    def _constant(self, value: Any) -> Callable[[], Any]:
        if isinstance(value, torch.Tensor):
            return partial(torch.empty, value.shape, dtype=value.dtype, device=META)
        if not isinstance(value, torch.fx.GraphModule):
            return lambda: value
        inner, outer = Shadow(value), weakref.ref(self)

        def run(*args: Any) -> Any:
            inner.prefix = getattr(outer(), "prefix", NO_MODULE)
            return inner.run(*args)

        # Higher-order operators interpret their subgraphs, so it must be a graph again.
        graph = torch.fx.Graph()
        graph.output(graph.call_function(run, tuple(map(graph.placeholder, inner.input_names))))
        module = torch.fx.GraphModule(torch.nn.Module(), graph)
        return lambda: module

    def run(self, *inputs: Any) -> Any:
        values = list(inputs)

        def value_of(argument: Any) -> Any:
            return values[argument.position] if type(argument) is Earlier else argument

        entries = STATE.tally.counted if STATE.tally else []
        for node in self._nodes:
            args, kwargs = map_aggregate((node.args, node.kwargs), value_of)
            if node.narrows:
                args, kwargs = map_aggregate((args, kwargs), partial(_narrowed, node.dtype))
            known = len(entries)
            result = node.call(*args, **kwargs)
            values.append(result.to(node.dtype) if node.dtype and isinstance(result, torch.Tensor) else result)
            for entry in entries[known:]:
                if entry.module == NO_MODULE:
                    entry.module = ".".join(filter(None, (self.prefix, node.module)))
        return values[-1]


def _portable(places: dict[torch.fx.Node, Earlier], argument: Any) -> Any:
    if isinstance(argument, torch.fx.Node):
        return places[argument]
    return META if isinstance(argument, torch.device) else argument


def _attribute(owner: Any, path: Any) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


def _module_of(node: torch.fx.Node) -> str:
    """From `L['self']._modules['layers']._modules['0']`, `layers.0`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    parts = [index or name for index, name in PATH_PART.findall(paths[-1] if paths else "")]
    return ".".join(part for part in parts[1:] if part not in NOT_IN_A_PATH)


def _same(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _nothing(*_: Any, **__: Any) -> None:
    """In place of a call that sets a switch, prints or asserts."""


def _method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _checkpointed(options: dict[str, Any], graph: Callable[..., Any], *args: Any, **_: Any) -> Any:
    return checkpoint(graph, *args, **options)


def _launch(name: str, multiplies: bool, **kwargs: Any) -> None:
    if multiplies and STATE.tally:
        STATE.tally.add_uncounted(name, shapes_of(kwargs))


def _narrowed(dtype: torch.dtype | None, value: Any) -> Any:
    return value.to(dtype) if isinstance(value, torch.Tensor) and value.dtype == torch.float32 else value


class Twins:
    """Tensors on meta that stand for real ones. A mask's values are read only if a formula asks for them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}

    def of_all(self, inputs: Sequence[Any], leaves: list[torch.Tensor]) -> list[Any]:
        """`leaves` gets the tensors that need a gradient."""
        return [self._of(each, leaves) if isinstance(each, torch.Tensor) else _plain(each) for each in inputs]

    def _of(self, real: torch.Tensor, leaves: list[torch.Tensor]) -> torch.Tensor:
        if hasattr(real, "__tensor_flatten__") or real.layout is not torch.strided:
            raise NotImplementedError(f"the graph takes a {type(real).__name__}")
        source, twin = self._known.get(id(real), (None, None))
        if source and twin is not None and source() is real:  # Each layer gets the same mask.
            return twin
        with dispatch.modes_off():
            twin = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=META)
        if real.requires_grad:
            leaves.append(twin.requires_grad_())
            return twin if real.is_leaf else _Computed.apply(twin)
        if not isinstance(real, torch.nn.Parameter) and not real.is_meta:
            source = weakref.ref(real)
            remember(twin, partial(_on_host, source), Certainty.EXACT)
            self._known[id(real)] = source, twin
        return twin


class _Computed(torch.autograd.Function):
    """No leaf, so the graph may write to it."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=META)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _plain(value: Any) -> Any:
    if not isinstance(value, int | float):
        raise NotImplementedError(f"the graph takes a {type(value).__name__}")
    return value


def _on_host(source: Callable[[], torch.Tensor | None]) -> torch.Tensor:
    if (real := source()) is None:
        raise RuntimeError("The tensor is gone.")
    copy = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cpu")
    distinct(copy).copy_(distinct(real))
    return copy
