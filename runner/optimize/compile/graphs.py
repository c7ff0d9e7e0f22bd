"""Turns one captured graph or piece into code: through the back end, with the cache keyed and the timeline kept."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from runner.accuracy.calls import check_piece
from runner.accuracy.samples import Sample
from runner.devices.base import Device
from runner.errors import NoCompilerError, RunError, first_cause, unknown
from runner.optimize.compile import keys
from runner.optimize.compile.background import waiting_at_the_end
from runner.optimize.compile.cache import KEYING, Cache
from runner.optimize.compile.options import CompileOptions
from runner.optimize.compile.passes import GraphPass
from runner.optimize.compile.untraced import graph_hides_code
from runner.optimize.compile.watch import Watcher
from runner.targets import load_target
from runner.torch_private import compiler as internals
from runner.torch_private import optional, options
from runner.torch_private.intercept import Once
from runner.undo import UndoLog

Runnable = Callable[..., Any]


def load_backend(settings: CompileOptions, device: Device, cache: Cache) -> internals.Backend:
    """This changes the process as an import does: Dynamo's first use patches nn.Module and the optimizers for good."""
    try:
        device.load_compiler()
    except NoCompilerError:
        if settings.backend == "inductor":
            raise
    torch.compile(_nothing, backend="eager")()
    if ":" in settings.backend:
        backend: internals.Backend = load_target(settings.backend)
        return backend
    require_backend(settings.backend)
    if settings.backend == "inductor" and not device.is_accelerator:
        internals.require_cpp_compiler()
    with optional(KEYING):
        return internals.named_backend(settings.backend, settings.mode, settings.dynamic)

    def traced_again(graph: GraphModule, inputs: list[Any]) -> Runnable:
        # It compiles at the graph's first call, where no key of ours holds.
        cache.turn_off()
        return torch.compile(graph.forward, backend=settings.backend, mode=settings.mode, dynamic=settings.dynamic)

    return traced_again


def require_backend(name: str) -> None:
    # Listing them imports them all.
    if name != "inductor" and ":" not in name and name not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise unknown("compile.backend", name, known)


def require_working_inductor(device: Device) -> None:
    """After a compile has failed, this tells a fault of the installation from one of the model."""
    try:
        compiled = torch.compile(lambda x: x.relu() + 1, fullgraph=True, options={"fx_graph_cache": False})
        compiled(torch.ones(64, device=device.torch_device))
    except Exception as error:
        raise NoCompilerError(
            f"Inductor cannot compile even one line here ({first_cause(error)}). `python -m runner doctor` tells more."
        ) from error


def _nothing() -> None:
    return None


@dataclass
class Compiler:
    """Each model works with a copy, so its graphs count from 0."""

    settings: CompileOptions
    backend: internals.Backend
    watcher: Watcher
    cache: Cache
    save_piece: Callable[[int, GraphModule, Sample], Path | None] = lambda *_: None
    """Writes a script that reproduces a piece's difference from eager."""
    passes: tuple[GraphPass, ...] = ()

    def __post_init__(self) -> None:
        self.timeline = self.watcher.timeline
        self.operators: set[str] = set()
        """The custom operators in the graphs so far."""
        self._indexes: dict[object, int] = {}

    @cached_property
    def key(self) -> str:
        """Asked at the first graph: building a model may register decompositions."""
        return keys.digest(keys.installation_key(), self.cache.keyed_on())

    @cached_property
    def runs_users_passes(self) -> bool:
        """Inductor then runs code of the user's, and what that reads is in no key."""
        return bool(keys.override_files())

    def hides_code(self, graph: GraphModule, inputs: list[Any]) -> bool:
        with optional("AOTAutograd's cache"):
            return self.runs_users_passes or graph_hides_code(graph, inputs, self.cache.keyed_operators)
        return True

    def index_of(self, identity: str, piece: str = "") -> int:
        """The same when a graph is traced again, as it is at each build of a class defined inside a function."""
        return self._indexes.setdefault((identity, piece), len(self._indexes))

    @property
    def can_draft(self) -> bool:
        return bool(self.passes) and all(graph_pass.can_draft for graph_pass in self.passes)

    def draft(self, graph: GraphModule) -> list[object]:
        with self.timeline.phase("trace"):
            return [graph_pass.draft(graph) for graph_pass in self.passes]

    def rewrite(self, graph: GraphModule) -> list[object]:
        with self.timeline.phase("trace"):
            return [graph_pass(graph) for graph_pass in self.passes]

    def whole_graph(self, graph: GraphModule, inputs: list[Any]) -> Runnable:
        """A back end for torch.compile. The passes' checks need kernels, which are built while a draft is compiled."""
        if not self.can_draft:
            self.rewrite(graph)
            return self._as_it_is(graph, inputs)
        checked = copy.deepcopy(graph)
        drafted, compile_draft = self.draft(graph), Once(lambda: self._as_it_is(graph, inputs))
        with waiting_at_the_end():
            # A rewrite that does not compile may fail its check too, and is then left out.
            with suppress(Exception):
                compile_draft()
            is_right = self.rewrite(checked) == drafted
        compiled: Runnable = compile_draft() if is_right else self._as_it_is(checked, inputs)
        return compiled

    def _as_it_is(self, graph: GraphModule, inputs: list[Any]) -> Runnable:
        index = self.index_of(identity_of(graph))
        return self.as_configured(index, graph, lambda owned: self.compile(index, owned, inputs))

    def as_configured(self, index: int, graph: GraphModule, compile_it: Callable[[GraphModule], Runnable]) -> Runnable:
        """The compiled graph, unless the debugging settings ask for it to be left eager or to be checked."""
        if self.settings.eager_pieces == "all" or index in self.settings.eager_pieces:
            self.timeline.instant("fallback", graph_index=index, reason="listed in compile.eager_pieces")
            return graph.forward
        if not self.settings.debug:
            return compile_it(graph)
        # A back end may change the graph that it is given.
        compiled, chosen = compile_it(copy.deepcopy(graph)), list[Runnable]()

        def checked_at_first_call(*args: Any) -> Any:
            if not chosen:
                with self.timeline.phase("check"):
                    chosen.append(self._checked(index, graph, compiled, Sample.as_called(args)))
            return chosen[0](*args)

        return checked_at_first_call

    def _checked(self, index: int, graph: GraphModule, compiled: Runnable, sample: Sample) -> Runnable:
        check = check_piece(compiled, graph.forward, sample, self.settings.tolerances)
        if check.passed is not False:
            return compiled
        script = self.save_piece(index, graph, sample)
        relative = script and "/".join(script.parts[-3:])
        self.timeline.instant("piece_mismatch", graph_index=index, difference=check.reason, script=relative)
        if self.settings.on_mismatch == "fail":
            reproduce = f"`python {script}` reproduces it, and " if script else ""
            raise RunError(
                f"Piece {index} differs from eager: {check.reason}. {reproduce}"
                f"compile.eager_pieces=[{index}] or compile.on_mismatch=eager leaves it uncompiled."
            )
        self.timeline.instant("fallback", graph_index=index, reason=check.reason)
        return graph.forward

    def compile(self, index: int, graph: GraphModule, inputs: list[Any], runtime_shape: int | None = None) -> Runnable:
        about = {"graph_index": index, "runtime_shape": runtime_shape, "backend_name": self.settings.backend}
        with UndoLog() as undo:
            tag = self.cache.whole_key(lambda: self._prepare_caches(graph, inputs, undo))
            undo.enter(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
            # Random numbers can be compared only if they are drawn as eager draws them.
            options.write_where_present({"inductor.fallback_random": True} if self.settings.debug else {}, undo)
            with (
                self.timeline.phase("autograd"),
                self.timeline.span("compiler_manager_compile", graph=graph, inputs=inputs, **about) as call,
            ):
                call.result = compiled = self.backend(graph, inputs)
                self.watcher.note_skipped_store(call)
        return compiled

    def _prepare_caches(self, graph: GraphModule, inputs: list[Any], undo: UndoLog) -> list[object]:
        """Turns off those that cannot be keyed for this graph, and gives the parts of the key for the others."""
        self.operators.update(operators := keys.custom_operators(graph))
        # The backward is compiled now, so that it gets this key and the entry is whole when it is stored.
        options.write("functorch.force_non_lazy_backward_lowering", True, undo)
        if self.hides_code(graph, inputs):
            options.write("functorch.enable_autograd_cache", False, undo)
        if self.runs_users_passes:
            options.write("inductor.fx_graph_cache", False, undo)
        sources = keys.files_key(keys.operator_files(operators))
        return [
            torch.compiler.config.cache_key_tag,
            self.key,
            keys.process_state(),
            sources,
            keys.custom_results(graph),
        ]


def identity_of(graph: GraphModule) -> str:
    values = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    return keys.digest(graph.code, [(getattr(value, "shape", None), getattr(value, "dtype", None)) for value in values])
