"""The events of the timeline, and the built-in resolvers: what each event says about its call."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SPANS = (
    "graph_split",
    "piecewise_compile",
    "compiler_manager_compile",
    "compiler_manager_load",
    "compiler_compile",
    "compiler_manager_cache_store",
    "aot_cache_load",
    "aot_compile",
    "aot_artifact_save",
)
INSTANTS = ("graph_break", "recompile", "eager_frame", "eager_caller", "piece_mismatch", "fallback")
EVENTS = SPANS + INSTANTS
KERNEL_DEFINITION = re.compile(r"^\w+ = async_compile\.\w+\(", re.MULTILINE)


@dataclass
class Call:
    """What a resolver gets. It returns attributes for the event's line, or None."""

    event: str
    phase: str
    """before, after, failed or instant."""
    arguments: dict[str, Any]
    result: Any = None
    error: BaseException | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """What was learnt during the call that its result does not tell."""
    attached: dict[str, str] = field(default_factory=dict)

    def attach(self, name: str, text: str) -> None:
        """Keep a text file with the event."""
        if Path(name).name != name or name in ("", ".."):
            raise ValueError(f"{name!r} is not a plain file name")
        self.attached[name] = text


Resolver = Callable[[Call], Mapping[str, Any] | None]
Attributes = dict[str, Any]

BUILT_IN: dict[str, list[Resolver]] = defaultdict(list)


def _resolves(*events: str) -> Callable[[Resolver], Resolver]:
    def register(resolver: Resolver) -> Resolver:
        for event in events:
            BUILT_IN[event].append(resolver)
        return resolver

    return register


@_resolves(*INSTANTS)
def _arguments(call: Call) -> Attributes:
    return call.arguments


@_resolves("compiler_manager_compile", "compiler_manager_load", "compiler_compile", "compiler_manager_cache_store")
def _which_graph(call: Call) -> Attributes:
    return {key: call.arguments.get(key) for key in ("graph_index", "runtime_shape")}


@_resolves("piecewise_compile", "compiler_manager_compile", "compiler_compile", "aot_compile")
def _outcome(call: Call) -> Attributes:
    return {} if call.phase == "before" else {"compile_result": "success" if call.phase == "after" else "failed"}


@_resolves("graph_split")
def _graph_split(call: Call) -> Attributes:
    if call.phase != "after":
        return {}
    call.attach("graph_module.py", call.result.code)
    return {"num_subgraphs": len(call.result.graph.find_nodes(op="call_module"))}


@_resolves("piecewise_compile")
def _piecewise_compile(call: Call) -> Attributes:
    return {"num_submods": len(call.arguments["pieces"]), **call.notes}


@_resolves("compiler_manager_compile")
def _graph_compile(call: Call) -> Attributes:
    if call.phase == "before":
        call.attach("graph_module.py", call.arguments["graph"].print_readable(print_output=False))
    return {"backend_name": call.arguments["backend_name"]}


@_resolves("compiler_manager_load")
def _cache_load(call: Call) -> Attributes:
    found = {"backend_name": call.arguments.get("backend_name"), "cache_level": call.arguments["cache_level"]}
    if call.phase != "after":
        return found
    has_entry = call.notes.get("cache_has_entry", False)
    hit = (call.result[0] if isinstance(call.result, tuple) else call.result) is not None
    found |= {
        "cache_has_entry": has_entry,
        "cache_key": call.notes.get("cache_key"),
        "load_result": "hit" if hit else "miss",
        "reason": "cache_hit" if hit else "cache_entry_load_miss" if has_entry else "entry_not_found",
        "detail": None if hit else call.notes.get("detail"),
    }
    if hit and (sources := call.notes.get("sources")):
        found |= _generated_code(call, sources)
    return found


@_resolves("compiler_compile")
def _inductor_run(call: Call) -> Attributes:
    key = call.arguments["key"]
    found = {"key": key, "is_backward": call.arguments.get("is_backward", False)}
    if call.phase == "before":
        call.attach("graph_module.py", call.arguments["gm"].code)
    elif call.phase == "after":
        found |= {"cache_handle_available": key is not None, **_generated_code(call, [call.result.source_code])}
    else:
        found |= {
            "restart_reason": getattr(call.error, "restart_reason", None),
            "restart_count": call.notes.get("restart_count", 0),
        }
    return found


@_resolves("compiler_manager_cache_store")
def _cache_store(call: Call) -> Attributes:
    found = {"key": call.arguments["key"], "cache_level": call.arguments["cache_level"]}
    if call.phase == "after":
        reason = call.notes.get("skipped")
        found |= {"store_result": "skipped" if reason else "stored", "reason": reason}
    return found


@_resolves("aot_cache_load", "aot_artifact_save")
def _artifact_path(call: Call) -> Attributes:
    return {"aot_path": str(call.arguments["path"])}


@_resolves("aot_cache_load")
def _artifact_load(call: Call) -> Attributes:
    if call.phase != "after":
        return {}
    if call.result is None:
        return {"load_result": "miss", "reason": call.notes["reason"], "detail": call.notes.get("detail")}
    return {"load_result": "hit", "reason": "cache_hit", **_generated_code(call, call.notes.get("sources", []))}


@_resolves("aot_compile")
def _artifact_compile(call: Call) -> Attributes:
    retries = call.notes.get("retry_count", 0)
    return {"max_retries": call.arguments["max_retries"], "retry_count": retries, "retried": retries > 0}


@_resolves("aot_artifact_save")
def _artifact_save(call: Call) -> Attributes:
    if call.phase == "before":
        return {}
    return {"save_result": "saved" if call.phase == "after" else "failed"}


def _generated_code(call: Call, sources: list[str]) -> Attributes:
    """A loaded training graph brings two sources: the forward's, then the backward's."""
    for name, source in zip(("inductor_output.py", "inductor_output_backward.py"), sources, strict=False):
        call.attach(name, source)
    return {"kernels": sum(len(KERNEL_DEFINITION.findall(source)) for source in sources)}
