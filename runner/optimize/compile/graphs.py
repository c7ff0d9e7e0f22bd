"""Turns one captured graph or piece into code: through the back end, with the cache keyed and the timeline kept."""

import copy
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from runner.optimize.compile import keys
from runner.optimize.compile.debugging import CheckedPiece
from runner.optimize.compile.timeline import Timeline
from runner.optimize.compile.untraced import graph_hides_code
from runner.stages.compile import CompileStage
from runner.torch_private import compiler as internals

Runnable = Callable[..., Any]


@dataclass
class GraphCompiler:
    """Each case has its own, so its graphs count from 0."""

    settings: CompileStage
    backend: internals.Backend
    timeline: Timeline
    run_key: Callable[[], str]
    cache_folder: Path
    keyed_operators: Container[str] = ()
    """The custom operators that read nothing but what `run_key` holds."""
    operators: set[str] = field(default_factory=set)
    """The custom operators in the graphs so far."""
    _indexes: dict[object, int] = field(default_factory=dict)

    @cached_property
    def runs_users_passes(self) -> bool:
        """Inductor then runs code of the user's, and what that reads is in no key."""
        return bool(keys.override_files())

    def hides_code(self, graph: GraphModule, inputs: list[Any]) -> bool:
        return self.runs_users_passes or graph_hides_code(graph, inputs, self.keyed_operators)

    def index_of(self, identity: str, piece: str = "") -> int:
        """The same when a graph is traced again, as it is at each build of a class defined inside a function."""
        return self._indexes.setdefault((identity, piece), len(self._indexes))

    def whole_graph(self, graph: GraphModule, inputs: list[Any]) -> Runnable:
        """A back end for torch.compile."""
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
        return CheckedPiece(index, graph, compile_it(copy.deepcopy(graph)), self.settings, self.timeline)

    def compile(self, index: int, graph: GraphModule, inputs: list[Any], runtime_shape: int | None = None) -> Runnable:
        operators = keys.custom_operators(graph)
        self.operators.update(operators)
        tag = keys.digest(
            torch.compiler.config.cache_key_tag,
            self.run_key(),
            keys.process_state(),
            keys.files_key(keys.operator_files(operators)),
            keys.custom_results(graph),
        )
        hides_code = self.hides_code(graph, inputs)
        about = {"graph_index": index, "runtime_shape": runtime_shape, "backend_name": self.settings.backend}
        with (
            self.timeline.phase("autograd"),
            self.timeline.span("compiler_manager_compile", graph=graph, inputs=inputs, **about) as call,
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
            # The backward is compiled now, so that it gets this key and the entry is whole when it is stored.
            internals.functorch_config.patch(force_non_lazy_backward_lowering=True),
            internals.functorch_config.patch({"enable_autograd_cache": False} if hides_code else {}),
            internals.inductor_config.patch({"fx_graph_cache": False} if self.runs_users_passes else {}),
            # Random numbers can be compared only if they are drawn as eager draws them.
            internals.inductor_config.patch({"fallback_random": True} if self.settings.debug else {}),
        ):
            call.result = compiled = self.backend(graph, inputs)
            if call.notes.get("unstored"):
                with self.timeline.span("compiler_manager_cache_store", key=None, cache_level="inductor") as store:
                    is_off = internals.caches_are_off()
                    store.notes["skipped"] = "cache_disabled" if is_off else "compiler_returned_no_cache_handle"
        return compiled


def identity_of(graph: GraphModule) -> str:
    values = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    return keys.digest(graph.code, [(getattr(value, "shape", None), getattr(value, "dtype", None)) for value in values])
