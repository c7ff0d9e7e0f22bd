"""The piecewise strategy: cut a graph at named ops, and compile each distinct piece once."""

import copy
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from runner.optimize.compile import keys
from runner.optimize.compile.graphs import Compiler, Runnable, identity_of
from runner.torch_private import compiler as internals
from runner.torch_private.operators import operator_name


def compile_in_pieces(compiler: Compiler, graph: GraphModule, inputs: list[Any]) -> Runnable:
    """A back end for torch.compile. The ops that it cuts at are single kernels already, and run as they are."""
    if compiler.can_draft:
        compiler.draft(copy.deepcopy(graph))
    compiler.rewrite(graph)
    with compiler.timeline.phase("split"), compiler.timeline.span("graph_split", graph=graph) as call:
        call.result, names = split(graph, compiler.settings.split_ops)
    stitched: GraphModule = call.result
    identity = identity_of(graph)
    pieces = {name: _canonical(stitched, name) for name in names}
    # Sharing stops at the edge of this graph: lowering adds guards to its symbols, which another graph would lack.
    distinct: dict[str, Runnable] = {}

    def compile_once(index: int, fakes: list[Any], piece: GraphModule) -> Runnable:
        signature = _signature(piece, fakes)
        if signature not in distinct:
            distinct[signature] = _compile_piece(compiler, index, piece, fakes)
        return distinct[signature]

    with compiler.timeline.span("piecewise_compile", pieces=pieces) as call:
        for name, piece in pieces.items():
            index = compiler.index_of(identity, name)
            fakes = [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")]
            runnable = compiler.as_configured(index, piece, partial(compile_once, index, fakes))
            delattr(stitched, name)
            vars(stitched)[name] = runnable if _returns_many(piece) else partial(_only_output, runnable)
        call.notes["num_distinct"] = len(distinct)
    return stitched.forward


def split(graph: GraphModule, split_ops: list[str]) -> tuple[GraphModule, list[str]]:
    """A graph that calls submodules in turn, and the names of those between the cuts."""
    part_of: dict[Node, int] = {}
    between = 0
    for node in graph.graph.nodes:
        if node.target is operator.getitem and not _is_one_value(node.args[0]) and node.args[0].op != "placeholder":
            # Pieces pass only tensors and numbers, so a tuple is unpacked where it is made.
            part_of[node] = part_of[node.args[0]]
        elif _is_cut(node, split_ops):
            part_of[node] = between + 1
            between += 2
        else:
            part_of[node] = between
    stitched = split_module(graph, graph, part_of.__getitem__, keep_original_order=True)
    names = [str(node.target) for node in stitched.graph.find_nodes(op="call_module", sort=True)]
    return stitched, [name for name in names if int(name.removeprefix("submod_")) % 2 == 0]


def _is_one_value(node: Node) -> bool:
    return not isinstance(node.meta.get("example_value"), tuple | list)


def _is_cut(node: Node, split_ops: list[str]) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    qualified = operator_name(node.target) or getattr(node.target, "__name__", str(node.target))
    name = qualified.rpartition("::")[2]
    # flex_attention is no kernel until Inductor has compiled it.
    kinds = {"attention": "attention" in name and name != "flex_attention", "custom": keys.custom_operator(node.target)}
    return any(kinds.get(op, op.replace(".", "::") in (name, qualified, f"aten::{name}")) for op in split_ops)


def _canonical(stitched: GraphModule, name: str) -> GraphModule:
    """The piece with its values named by position and a tuple as its result, so that equal layers read alike."""
    piece = stitched.get_submodule(name)
    assert isinstance(piece, GraphModule)
    graph = Graph()
    copies: dict[Node, Node] = {}
    many = False
    for position, node in enumerate(piece.graph.nodes):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            many = isinstance(args[0], tuple | list)
            graph.output(tuple(args[0]) if many else () if args[0] is None else (args[0],))
            continue
        label = f"v{position}"
        copies[node] = graph.create_node(
            node.op, label if node.op == "placeholder" else node.target, args, kwargs, label
        )
        # Dynamo's record of where an input came from belongs to the whole graph.
        copies[node].meta = {key: value for key, value in node.meta.items() if key != "grapharg"}
    canonical = GraphModule(piece, graph)
    canonical.meta["returns_many"] = many
    return canonical


def _returns_many(piece: GraphModule) -> bool:
    return bool(piece.meta["returns_many"])


def _only_output(piece: Runnable, *args: Any) -> Any:
    return next(iter(piece(*args)), None)


def _signature(piece: GraphModule, fakes: list[Any]) -> str:
    code = [module.code if isinstance(module, GraphModule) else id(module) for module in piece.modules()]
    constants = [id(tensor) for tensor in (*piece.parameters(), *piece.buffers())]
    storages: dict[object, int] = {}
    described = [
        (
            (type(fake), fake.shape, fake.stride(), fake.storage_offset(), fake.dtype, fake.device, fake.requires_grad),
            storages.setdefault(fake.untyped_storage(), len(storages)),
        )
        if isinstance(fake, torch.Tensor)
        else fake
        for fake in fakes
    ]
    return keys.digest(code, constants, described)


def _compile_piece(compiler: Compiler, index: int, piece: GraphModule, fakes: list[Any]) -> Runnable:
    symbolic = [position for position, fake in enumerate(fakes) if isinstance(fake, torch.SymInt)]
    pristine = copy.deepcopy(piece) if compiler.settings.shapes and symbolic else None
    with internals.tracing_with(fakes):
        general = compiler.compile(index, piece, fakes)
    if pristine is None:
        return general

    def specialise(shape: int, args: tuple[Any, ...]) -> Runnable:
        static = internals.static_fakes(args)
        with internals.tracing_with(static):
            return compiler.compile(index, copy.deepcopy(pristine), static, runtime_shape=shape)

    return _ByShape(general, specialise, symbolic, compiler.settings.shapes)


class _ByShape:
    """Runs code made for these very sizes when one of them is listed, and the symbolic code otherwise."""

    def __init__(
        self, general: Runnable, specialise: Callable[[int, Any], Runnable], positions: list[int], listed: list[int]
    ) -> None:
        self._general, self._specialise, self._positions, self._listed = general, specialise, positions, listed
        self._by_sizes: dict[tuple[int, ...], Runnable] = {}

    def __call__(self, *args: Any) -> Any:
        sizes = tuple(args[position] for position in self._positions)
        if sizes not in self._by_sizes:
            shape = next((size for size in self._listed if size in sizes), None)
            self._by_sizes[sizes] = self._general if shape is None else self._specialise(shape, args)
        return self._by_sizes[sizes](*args)
