"""The aot strategy: compile once, save the artifact, and load it in later processes without tracing."""

import builtins
import copy
import hashlib
import importlib
import inspect
import io
import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from runner.errors import RunError, describe
from runner.optimize.compile import keys, reads
from runner.optimize.compile.graphs import Compiler, Runnable
from runner.optimize.compile.untraced import changes_to_torch
from runner.optimize.ops.entries import ENTRIES
from runner.results.store import write_json
from runner.torch_private import caches, needed_for, options
from runner.torch_private import compiler as internals
from runner.undo import UndoLog

SAVING = "saving and loading aot artifacts"

log = logging.getLogger(__name__)


class _SavedGraph(caches.SerializableGraph):
    """The traced graph, compiled on use: for another back end than Inductor, and for a graph that hides code."""

    backend: Callable[[GraphModule, tuple[Any, ...]], Runnable]

    def __call__(self, *args: Any) -> Any:
        by_sizes = self.__dict__.setdefault("by_sizes", {})
        sizes = tuple(arg for arg in args if isinstance(arg, int))
        if sizes not in by_sizes:
            by_sizes[sizes] = self.backend(self.graph_module, args)
        return by_sizes[sizes](*args)


class Artifact:
    """Calls as `entry` does. It is loaded or compiled at the first call, under that call's grad mode and autocast."""

    def __init__(self, entry: FunctionType, compiler: Compiler) -> None:
        # torch 2.11 looks for the builtins that an artifact uses among the globals alone.
        self._entry = FunctionType(entry.__code__, vars(builtins) | entry.__globals__)
        self._compiler, self._timeline = compiler, compiler.timeline
        self._compiled: Runnable | None = None
        self._reads = reads.Reads(self._entry.__globals__)

    def __call__(self, *inputs: Any) -> Any:
        if self._compiled is None:
            key = self._compiler.cache.whole_key(lambda: self._key_parts(inputs))
            path = Path(str(self._compiler.cache.folder), "aot", f"{key}.bin")
            self._compiled = self._load(path, inputs) or self._compile(inputs, path)
            if isinstance(graph := caches.code_in(self._compiled), _SavedGraph):
                graph.backend = self._compile_for
        return self._compiled(*inputs)

    def _compile_for(self, graph: GraphModule, args: tuple[Any, ...]) -> Runnable:
        fakes = internals.static_fakes(args)
        with internals.tracing_with(fakes):
            return self._compiler.whole_graph(copy.deepcopy(graph), fakes)

    def _key_parts(self, inputs: tuple[Any, ...]) -> list[object]:
        """Workloads that differ in these have artifacts side by side. `_read` checks the rest."""
        settings = self._compiler.settings
        state = list(keys.state_of(inputs))
        if settings.dynamic:
            # The guards on the sizes decide whether it fits other ones.
            state = [*keys.state_of(inputs[0]), *keys.state_of(inputs[1:], sizes=False)]
        process = (caches.compiler_state(), keys.process_state(), changes_to_torch())
        return [self._compiler.key, settings.backend, settings.mode, settings.dynamic, process, state]

    def _load(self, path: Path, inputs: tuple[Any, ...]) -> Runnable | None:
        with self._timeline.phase("cache"), self._timeline.span("aot_cache_load", path=path) as call:
            if not path.exists():
                call.notes["reason"] = "file_not_found"
            elif not path.with_suffix(".json").exists():
                call.notes["reason"] = "source_meta_missing"
            else:
                try:
                    with needed_for(SAVING):
                        call.result = self._read(path, inputs)
                except Exception as error:
                    call.notes |= {"reason": "cache_entry_load_miss", "detail": describe(error)}
        loaded: Runnable | None = call.result
        return loaded

    def _read(self, path: Path, inputs: tuple[Any, ...]) -> Runnable:
        saved = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
        data = path.read_bytes()
        for name, value in _dependencies(saved["modules"], saved["operators"], data).items():
            if saved["digests"].get(name) != value:
                raise RunError(f"{name} has changed")
        for expression, value in self._digests_of(saved["reads"], inputs).items():
            if saved["reads"][expression] != value:
                raise RunError(f"{expression} has changed")
        names = self._entry.__globals__ | {alias: importlib.import_module(n) for alias, n in saved["aliases"].items()}
        loaded: Any = torch.compiler.load_compiled_function(io.BytesIO(data), f_globals=names)
        if not loaded.guard_check(*inputs):
            raise RunError("its guards do not hold for these inputs")
        # It holds the swaps that were traced into it, though nothing traces them now.
        ENTRIES.update(saved["entries"])
        artifact: Runnable = loaded
        return artifact

    def _digests_of(self, expressions: Iterable[str], inputs: tuple[Any, ...]) -> dict[str, str]:
        arguments = inspect.signature(self._entry).bind(*inputs).arguments
        return reads.digests_of(expressions, arguments, self._entry.__globals__)

    def _compile(self, inputs: tuple[Any, ...], path: Path) -> Runnable:
        settings, entries_before = self._compiler.settings, ENTRIES.copy()
        with (
            self._timeline.phase("trace"),
            self._timeline.span("aot_compile", max_retries=settings.aot_retries) as call,
            UndoLog() as undo,
            self._reads.watching_the_environment(),
        ):
            options.write("dynamo.enable_aot_compile", True, undo)
            compiled = torch.compile(
                self._entry,
                backend=self._serializable,
                fullgraph=True,
                dynamic=settings.dynamic,
                options={"guard_filter_fn": self._reads.filter_guards},
            )
            call.result = _with_retries(lambda: compiled.aot_compile((inputs, {})), settings.aot_retries, call.notes)  # type: ignore[attr-defined]
        try:
            with self._timeline.phase("cache"), self._timeline.span("aot_artifact_save", path=path), needed_for(SAVING):
                self._save(call.result, inputs, ENTRIES - entries_before, path)
        except Exception as error:
            log.warning("The aot artifact runs, but could not be saved: %s", describe(error))
        artifact: Runnable = call.result
        return artifact

    def _serializable(self, graph: GraphModule, inputs: list[Any]) -> Runnable:
        if self._compiler.settings.backend == "inductor" and not self._compiler.hides_code(graph, inputs):
            code: Runnable = caches.SerializableCode(self._compiler.whole_graph(graph, inputs))
            return code
        self._compiler.operators.update(keys.custom_operators(graph))
        return _SavedGraph(graph)

    def _save(self, artifact: Any, inputs: tuple[Any, ...], entries: Counter[str], path: Path) -> None:
        read = self._digests_of(self._reads.expressions(), inputs)
        path.parent.mkdir(exist_ok=True)
        data = artifact.save_compiled_function(str(path)).serialized_data
        modules = sorted({source.module for source in artifact.source_info().inlined_sources})
        operators = sorted(self._compiler.operators)
        digests = _dependencies(modules, operators, data)
        # Dynamo names some modules among the entry's globals, and the artifact uses those names but does not save them.
        # Those that earlier compiles left there may be absent in a later process.
        names = self._entry.__globals__.items()
        used = ((alias, value) for alias, value in names if isinstance(value, ModuleType) and alias.encode() in data)
        aliases = {alias: module.__name__ for alias, module in used}
        meta = {"modules": modules, "operators": operators, "aliases": aliases, "digests": digests, "reads": read}
        write_json(path.with_suffix(".json"), meta | {"entries": entries})


def _dependencies(modules: list[str], operators: list[str], data: bytes) -> dict[str, str]:
    """A digest of each thing that a saved artifact rests on. torch checks none of them."""
    found = {"the artifact's file": hashlib.sha256(data).hexdigest()}
    for name in modules:
        module = sys.modules.get(name) or importlib.import_module(name)
        files = keys.source_files([module]) | {module.__file__ or ""}
        found[f"the source of {name}"] = keys.digest(keys.files_key(files))
    for name in operators:
        found[f"the operator {name}"] = keys.digest(keys.files_key(keys.operator_files([name])))
    return found


def _with_retries(attempt: Callable[[], object], most: int, notes: dict[str, Any]) -> object:
    while True:
        try:
            return attempt()
        except internals.RestartAnalysis as restart:
            if notes.setdefault("retry_count", 0) == most:
                raise RunError(
                    f"Dynamo restarted its analysis more than {most} times ({restart.restart_reason}). "
                    "Raise compile.aot_retries, or choose another compile.strategy."
                ) from restart
            notes["retry_count"] += 1
        except internals.Unsupported as error:
            raise RunError(
                f"compile.strategy=aot needs a single graph, but Dynamo stopped: {str(error).partition(chr(10))[0]}. "
                "compile.strategy=whole shows where."
            ) from error
