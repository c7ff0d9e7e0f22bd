"""Every private name of torch that this stage uses. tests/stages/compile/test_internals.py fails when one moves."""

import builtins
import importlib
import inspect
import os
import re
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, guards
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as SerializableCode
from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable as SerializableGraph
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.debug_utils import NNModuleToString
from torch._dynamo.exc import RestartAnalysis, Unsupported
from torch._dynamo.source import NNModuleSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache, check_node_safe
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import async_compile, codecache, compile_fx, cpu_vec_isa, lowering
from torch._inductor import config as inductor_config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CodeCacheFuture
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch._inductor.utils import clear_caches
from torch._library.custom_ops import OPDEFS
from torch._logging import structured
from torch._logging._internal import TorchLogsFormatter, structured_logging_overhead, trace_log
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from runner.contents import closure_of
from runner.devices.detect import find_kind
from runner.errors import RunError
from runner.undo import UndoLog

__all__ = [
    "AsyncCompile",
    "CodeCacheFuture",
    "NNModuleToString",
    "RestartAnalysis",
    "SerializableCode",
    "SerializableGraph",
    "Unsupported",
    "clear_caches",
    "dynamo_config",
    "functorch_config",
    "inductor_config",
    "select_decomp_table",
    "trace_log",
]

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

# The calls that are watched: the owner, the attribute, and the parameters that are read.
WATCHED: dict[str, tuple[Any, str, tuple[str, ...]]] = {
    "frame": (convert_frame, "_compile", ("code", "locals")),
    "recompile": (convert_frame, "get_and_maybe_log_recompilation_reasons", ("frame",)),
    "graph_break": (InstructionTranslatorBase, "log_graph_break", ("exc",)),
    "autograd_load": (AOTAutogradCache, "try_load", ()),
    "autograd_store": (AOTAutogradCache, "save", ("key",)),
    "inductor_load": (codecache.FxGraphCache, "load_with_key", ("key",)),
    "inductor_store": (codecache.FxGraphCache, "_save_graph", ("key",)),
    "inductor_loaded": (codecache.FxGraphCache, "cache_hit_post_compile", ("graph",)),
    "find_entry": (codecache.GuardedCache, "find_guarded_entry", ("cls", "key")),
    "inductor_run": (compile_fx, "fx_codegen_and_compile", ("gm",)),
    "kernel_load": (codecache.CppCodeCache, "_load_library", ("path",)),
    "kernel_wait": (AsyncCompile, "wait", ("scope",)),
    "kernel_build": (AsyncCompile, "triton", ()),
}
CACHES = {"autograd": AOTAutogradCache, "inductor": codecache.FxGraphCache}
entry_name = codecache.sha256_hash

# What a first compile would import. Inductor's passes are left out: importing them freezes the decomposition table.
LAZY_MODULES = (
    "sympy.physics.units",
    "torch._dynamo.aot_compile",
    "torch._dynamo.package",
    "torch._dynamo.repro.after_aot",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.choices",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.cpp_wrapper_cpu_array_ref",
    "torch._inductor.codegen.cpp_wrapper_mps",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.codegen.halide",
    "torch._inductor.codegen.pallas",
    "torch._inductor.codegen.triton",
    "torch._inductor.codegen.wrapper_fxir",
    "torch._inductor.compiler_bisector",
    "torch._inductor.scheduler",
    "torch.export._trace",
)


def prepare_process(backend: str) -> None:
    """The part of a first compile that no model affects. It touches no device."""
    for name in LAZY_MODULES:
        importlib.import_module(name)
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    if backend != "inductor":
        return
    codecache.torch_key()
    _set_triton_ptxas_path()
    if torch.utils._triton.has_triton_package():
        importlib.import_module("torch._inductor.runtime.triton_compat").triton_key()
    if _only_a_cpu_is_here():
        with suppress(InvalidCxxCompiler):  # `require_cpp_compiler` says so once the stage runs
            cpu_vec_isa.pick_vec_isa()


def require_cpp_compiler() -> None:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        raise RunError(
            "Inductor needs a C++ compiler for the CPU, and found none that works. Install g++ or set CXX; "
            "or use compile.backend=aot_eager; or leave compile out of the pipeline."
        ) from None


def start_dynamo() -> None:
    """Its first use patches nn.Module and the optimizers for good. It also initialises the accelerator."""
    torch.compile(_nothing, backend="eager")()


def fork_kernel_workers(most: int, undo: UndoLog) -> None:
    """Inductor's own pool must first import torch, and is ready only when a regional compile is nearly over."""
    initialise = async_compile._async_compile_initializer

    def initialise_forked(parent: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        initialise(parent)

    undo.set_attribute(async_compile, "_async_compile_initializer", initialise_forked)
    threads = min(most, async_compile.get_compile_threads())
    undo.enter(inductor_config.patch(worker_start_method="fork", compile_threads=threads))
    # They hold this process's files open, the device's among them.
    undo.defer("the kernel workers", async_compile.shutdown_compile_workers)


def needs_kernels_at_once() -> bool:
    """Autotuning must not time beside a compiler, and a failed build can be suppressed only while Dynamo compiles."""
    tunes = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "benchmark_fusion")
    return bool(dynamo_config.suppress_errors or any(getattr(inductor_config, name) for name in tunes))


def skip_guard_timing(undo: UndoLog) -> None:
    """Dynamo flushes the CPU's caches to time each frame's guards, only for a line of its log."""
    undo.set_attribute(guards, "profile_guard_manager", lambda *_: 0.0)


def _nothing() -> None:
    return None


def _only_a_cpu_is_here() -> bool:
    try:
        return not find_kind("auto").is_accelerator
    except RunError:
        return False


def named_backend(name: str, mode: str, dynamic: bool | None) -> Backend:
    """What torch.compile itself would call."""
    backend: Backend = (
        torch._TorchCompileInductorWrapper(mode, None, dynamic) if name == "inductor" else lookup_backend(name)
    )
    return backend


def forget_compiled_code() -> None:
    torch._dynamo.reset()
    clear_caches()


def has_compiled_kernels() -> bool:
    return bool(torch._dynamo.utils.counters["inductor"])


def caches_are_off() -> bool:
    return bool(inductor_config.force_disable_caches or not inductor_config.fx_graph_cache)


def compiler_state() -> list[object]:
    """The process's settings that Dynamo would guard on or Inductor would key on."""
    configs = (inductor_config, functorch_config, dynamo_config)
    plain = [
        (name, value)
        for config in configs
        for name, value in sorted(config.save_config_portable().items())
        # Dynamo raises its limits with the number of cases so far.
        if _is_plain(value) and not name.endswith("_limit")
    ]
    modes = [torch.is_grad_enabled(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()]
    return [plain, modes, torch.get_default_dtype(), torch._C._is_any_autocast_enabled(), codecache.torch_key()]


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


def dispatch_switches() -> list[object]:
    """They choose the kernel of attention, a convolution or an einsum while AOTAutograd traces."""
    backends, cuda = torch.backends, torch.backends.cuda
    attention = (
        cuda.flash_sdp_enabled,
        cuda.mem_efficient_sdp_enabled,
        cuda.cudnn_sdp_enabled,
        cuda.math_sdp_enabled,
        cuda.fp16_bf16_reduction_math_sdp_allowed,
        torch._C._get_overrideable_sdp_enabled,
        torch._C._get_sdp_priority_order,
        backends.mha.get_fastpath_enabled,
    )
    libraries = (backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled)
    einsum = (backends.opt_einsum.enabled, backends.opt_einsum.strategy)
    return [[read() for read in attention], libraries, einsum, backends.cpu.get_cpu_capability()]


def is_torchs_own_call(node: torch.fx.Node) -> bool:
    """torch asks this before it caches a graph, but not of the nodes in subgraphs, nor for an aot artifact."""
    # Dynamo has traced both halves of such an autograd.Function into subgraphs.
    if getattr(node.target, "__name__", None) in ("autograd_function_apply", "FunctionCtx"):
        return True
    try:
        check_node_safe(node)
    except BypassAOTAutogradCache:
        return False
    return True


def aten_kernels_that_tracing_runs() -> list[str]:
    """Of those registered from Python. torch has none of its own."""
    return [name for name in torch.library._impls if re.fullmatch(r"aten/.*/(Autograd|Autocast|CompositeI).*", name)]


def is_run_while_tracing(function: object) -> bool:
    """Marked with `assume_constant_result`."""
    return bool(getattr(function, "_dynamo_marked_constant", False))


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
        source = source.base if isinstance(source, NNModuleSource) else source
        source, arguments = source.base, {"attr": getattr(source, "member", "__code__")}
    return re.sub(r"\bG\['(\w+)'\]", in_any_process, source.name), arguments


def guard_scope(arguments: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {**guards._get_closure_vars(), "L": arguments, "G": names}


def is_environment(value: object) -> bool:
    """The dict behind `os.environ`, which is what Dynamo reads."""
    return value is vars(os.environ)["_data"]


def code_in(artifact: Any) -> object:
    """What the back end gave for an aot artifact's graph."""
    return artifact._artifacts.compiled_fn


def is_inside_checkpoint(graph_break: Exception) -> bool:
    return "checkpoint" in getattr(graph_break, "_hop_name", "")


def ends_at_a_break(graph: Any) -> bool:
    return bool(graph.compile_subgraph_reason.graph_break)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def entry_folder(cache: Any, key: str) -> str:
    return str(cache._get_tmp_dir_for_key(key))


@contextmanager
def structured_trace_format() -> Iterator[TorchLogsFormatter]:
    """torch writes each file name once a process, so a new trace must start with none known."""
    structured.INTERN_TABLE.clear()
    structured.DUMPED_FILES.clear()
    yield TorchLogsFormatter(trace=True)
    structured.INTERN_TABLE.clear()


def structured_trace_seconds() -> float:
    return float(sum(structured_logging_overhead.values()))


def tracing_with(fakes: list[Any]) -> AbstractContextManager[object]:
    """Compile against these fake tensors, so that new guards join those of the graph they came from."""
    with tracing(None):
        mode = detect_fake_mode(fakes)
    return tracing(TracingContext(mode or FakeTensorMode(shape_env=ShapeEnv())))


def static_fakes(values: tuple[Any, ...]) -> list[Any]:
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return [mode.from_tensor(item, static_shapes=True) if isinstance(item, torch.Tensor) else item for item in values]


def operator_name(target: object) -> str | None:
    """`namespace::name`, if this is a registered operator."""
    packet = target.overloadpacket if isinstance(target, OpOverload) else target
    return str(packet._qualified_op_name) if isinstance(packet, OpOverloadPacket) else None


def operator_registration(name: str) -> tuple[str, list[object]]:
    """The dispatcher's record of where an operator was registered, and its functions where torch keeps them."""
    definition = OPDEFS.get(name)
    fields = ("_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn")
    return torch._C._dispatch_dump(name), [getattr(definition, field, None) for field in fields]


def code_generation_tables() -> Iterator[tuple[str, object]]:
    """The functions that decide what Inductor generates and that torch's own cache keys leave out."""
    from torch._inductor.fx_passes import joint_graph, post_grad

    yield from ((f"decomposition {op}", function) for op, function in select_decomp_table().items())
    yield from ((f"lowering {op}", function) for op, function in lowering.lowerings.items())
    for patterns in (*post_grad.pass_patterns, *joint_graph.pass_patterns, joint_graph.patterns):
        for entries in patterns.patterns.values():
            for entry in entries:
                yield "pattern", getattr(entry, "handler", None) or _replacement_in(entry.extra_check)
    for name, value in inductor_config.get_config_copy().items():
        if callable(value):
            yield name, value


def _replacement_in(check: object) -> object:
    """`register_replacement` keeps the user's function only in the closure of its check."""
    return closure_of(check).get("replace_fn") if inspect.isfunction(check) else None
