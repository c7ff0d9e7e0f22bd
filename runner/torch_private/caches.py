"""torch's compile caches and aot artifacts: their entries, and all that shapes the code in them."""

import builtins
import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from runner.contents import closure_of
from runner.torch_private import compiler, dispatch, find, may_change, on_first_use, options

PATHS = {
    "autograd": "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache",
    "inductor": "torch._inductor.codecache:FxGraphCache",
    "entry_name": "torch._inductor.codecache:sha256_hash",
    "SerializableCode": "torch._dynamo.aot_compile_types:BundledAOTAutogradSerializableCallable",
    "SerializableGraph": "torch._dynamo.aot_compile_types:GraphModuleSerializableCallable",
}
__getattr__ = on_first_use(globals(), PATHS)


def entries_of(cache: Any, key: str) -> list[Path]:
    # A name with a leading dot is another process's write in progress.
    return list(Path(cache._get_tmp_dir_for_key(key)).glob("[!.]*"))


@may_change()
def compiler_state() -> list[object]:
    """The process's settings that Dynamo would guard on or Inductor would key on."""
    plain = [
        (name, value)
        for section in ("inductor", "functorch", "dynamo")
        for name, value in sorted(find(f"torch._{section}.config:save_config_portable")().items())
        # Dynamo raises its limits with the number of cases so far.
        if _is_plain(value) and not name.endswith("_limit")
    ]
    modes = [torch.is_grad_enabled(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()]
    source = find("torch._inductor.codecache:torch_key")()
    return [plain, modes, torch.get_default_dtype(), dispatch.is_any_autocast_enabled(), source]


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


@may_change()
def dispatch_switches() -> list[object]:
    """They choose the kernel of attention, a convolution or an einsum while AOTAutograd traces."""
    backends, cuda = torch.backends, torch.backends.cuda
    attention = (
        cuda.flash_sdp_enabled,
        cuda.mem_efficient_sdp_enabled,
        cuda.cudnn_sdp_enabled,
        cuda.math_sdp_enabled,
        cuda.fp16_bf16_reduction_math_sdp_allowed,
        find("torch._C:_get_overrideable_sdp_enabled"),
        find("torch._C:_get_sdp_priority_order"),
        backends.mha.get_fastpath_enabled,
    )
    libraries = (backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled)
    einsum = (backends.opt_einsum.enabled, backends.opt_einsum.strategy)
    return [[read() for read in attention], libraries, einsum, backends.cpu.get_cpu_capability()]


@may_change()
def is_torchs_own_call(node: torch.fx.Node) -> bool:
    """torch asks this before it caches a graph, but not of the nodes in subgraphs, nor for an aot artifact."""
    # Dynamo has traced both halves of such an autograd.Function into subgraphs.
    if getattr(node.target, "__name__", None) in ("autograd_function_apply", "FunctionCtx"):
        return True
    refusal = find("torch._functorch._aot_autograd.autograd_cache:BypassAOTAutogradCache")
    try:
        find("torch._functorch._aot_autograd.autograd_cache:check_node_safe")(node)
    except refusal:
        return False
    return True


@may_change()
def aten_kernels_that_tracing_runs() -> list[str]:
    """Of those registered from Python. torch has none of its own."""
    return [name for name in find("torch.library:_impls") if re.match(r"aten/.*/(Autograd|Autocast|CompositeI)", name)]


@may_change()
def operator_registration(name: str) -> tuple[str, list[object]]:
    """The dispatcher's record of where an operator was registered, and its functions where torch keeps them."""
    definition = find("torch._library.custom_ops:OPDEFS").get(name)
    fields = ("_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn") if definition else ()
    return find("torch._C:_dispatch_dump")(name), [getattr(definition, field) for field in fields]


@may_change()
def code_generation_tables() -> list[tuple[str, object, object]]:
    """The functions that decide what Inductor generates and that torch's own cache keys leave out.

    Each comes after its table, and its operator or name there.
    """
    passes = [
        *find("torch._inductor.fx_passes.post_grad:pass_patterns"),
        *find("torch._inductor.fx_passes.joint_graph:pass_patterns"),
        find("torch._inductor.fx_passes.joint_graph:patterns"),
    ]
    patterns = (entry for each in passes for entries in each.patterns.values() for entry in entries)
    decompositions = find("torch._inductor.decomposition:select_decomp_table")()
    return [
        *(("decomposition", op, function) for op, function in decompositions.items()),
        *(("lowering", op, function) for op, function in find("torch._inductor.lowering:lowerings").items()),
        *(("pattern", "", getattr(entry, "handler", None) or _replacement_in(entry.extra_check)) for entry in patterns),
        *(("option", name, value) for name, value in options.values_in("inductor").items() if callable(value)),
    ]


def _replacement_in(check: object) -> object:
    """`register_replacement` keeps the user's function only in the closure of its check."""
    return closure_of(check).get("replace_fn") if inspect.isfunction(check) else None


@may_change()
def require_artifacts() -> None:
    """All that an aot artifact needs before it has run once. Anything else only keeps it from being saved."""
    find("torch.compiler:load_compiled_function")
    for path in (PATHS["SerializableCode"], PATHS["SerializableGraph"], *compiler.ERRORS.values()):
        find(path)
    options.read("dynamo.enable_aot_compile")
    find("torch._dynamo.aot_compile:AOTCompiledFunction").__annotations__["_artifacts"]


def code_in(artifact: Any) -> object:
    """What the back end gave for an aot artifact's graph."""
    return artifact._artifacts.compiled_fn


def is_run_while_tracing(function: object) -> bool:
    """Marked with `assume_constant_result`."""
    return bool(getattr(function, "_dynamo_marked_constant", False))


@may_change()
def source_of(guard: Any, names: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The expression that a guard watches, and the guard's own arguments. `names` are the traced function's globals."""

    def in_any_process(found: re.Match[str]) -> str:
        # Dynamo adds globals as it traces, some named by an address.
        value = names.get(found[1])
        if value is vars(builtins):
            return "vars(__load_module('builtins'))"
        return f"__load_module({value.__name__!r})" if inspect.ismodule(value) else found[0]

    source: Any = guard.orig_guard.originating_source
    arguments = getattr(guard.orig_guard.create_fn, "keywords", {})
    if guard.guard_type == "HASATTR" and not arguments:
        # torch 2.11 has the attribute in the source.
        source = source.base if isinstance(source, find("torch._dynamo.source:NNModuleSource")) else source
        source, arguments = source.base, {"attr": getattr(source, "member", "__code__")}
    return re.sub(r"\bG\['(\w+)'\]", in_any_process, source.name), arguments


@may_change()
def guard_scope(arguments: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {**find("torch._dynamo.guards:_get_closure_vars")(), "L": arguments, "G": names}


def is_environment(value: object) -> bool:
    """The dict behind `os.environ`, which is what Dynamo reads."""
    return value is vars(os.environ)["_data"]
