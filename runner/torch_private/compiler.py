"""Starting torch's compiler, and what compiling by region or by piece needs of it."""

import importlib
import inspect
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from logging import Handler
from typing import Any

import torch

from runner.errors import NoCompilerError
from runner.torch_private import dispatch, find, find_either, may_change, on_first_use, options, process, serves
from runner.torch_private.intercept import Arguments, Proceed, intercept
from runner.undo import UndoLog

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

ERRORS = {"RestartAnalysis": "torch._dynamo.exc:RestartAnalysis", "Unsupported": "torch._dynamo.exc:Unsupported"}
PATHS = {**ERRORS, "CodeCacheFuture": "torch._inductor.codecache:CodeCacheFuture"}
__getattr__ = on_first_use(globals(), PATHS)

WARM_UP = "warming the compiler up"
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
    "torch._inductor.compile_fx",
    "torch._inductor.compiler_bisector",
    "torch._inductor.scheduler",
    "torch.export._trace",
)


@serves(WARM_UP)
def warm_up(backend: str, is_for_cpu: bool) -> None:
    """The part of a first compile that no model affects. It touches no device."""
    for name in LAZY_MODULES:
        with suppress(ImportError):  # A torch that lacks it does not import it later either.
            importlib.import_module(name)
    find("torch._dynamo.trace_rules:get_torch_obj_rule_map")()
    if backend != "inductor":
        return
    find("torch._inductor.codecache:torch_key")()
    if is_for_cpu:
        with suppress(find("torch._inductor.exc:InvalidCxxCompiler")):  # `require_cpp_compiler` says so later
            find("torch._inductor.cpu_vec_isa:pick_vec_isa")()
    find("torch._inductor.runtime.compile_tasks:_set_triton_ptxas_path")()
    if find("torch.utils._triton:has_triton_package")():
        find_either("torch._inductor.runtime.triton_compat:triton_key", "triton.compiler.compiler:triton_key")()


@serves("looking for a C++ compiler before compiling")
def require_cpp_compiler() -> None:
    none_works = find("torch._inductor.exc:InvalidCxxCompiler")
    try:
        find("torch._inductor.cpp_builder:get_cpp_compiler")()
    except none_works:
        raise NoCompilerError(
            "Inductor needs a C++ compiler for the CPU, and found none that works. Install g++ or set CXX."
        ) from None


@serves("forked kernel workers")
def fork_kernel_workers(most: int, undo: UndoLog) -> None:
    """Inductor's own pool must first import torch, and is ready only when a regional compile is nearly over."""

    def start_forked(arguments: Arguments, proceed: Proceed) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        proceed()

    threads = min(most, find("torch._inductor.async_compile:get_compile_threads")())
    shut_down = find("torch._inductor.async_compile:shutdown_compile_workers")
    inspect.signature(shut_down).bind()
    if intercept("forked kernel workers", {"worker_start": start_forked}, undo):
        options.write("inductor.worker_start_method", "fork", undo)
        options.write("inductor.compile_threads", threads, undo)
        # They hold this process's files open, the device's among them.
        undo.defer("the kernel workers", shut_down)


def autotune_unwatched(undo: UndoLog) -> None:
    """AOTAutograd watches a graph's first run with a dispatch mode, which autotuning would call thousands of times."""

    def unwatched(arguments: Arguments, proceed: Proceed) -> Any:
        with dispatch.modes_off():
            return proceed()

    intercept("autotuning quickly", {"autotune": unwatched}, undo)


@serves("compiling without timing the guards")
def skip_guard_timing(undo: UndoLog) -> None:
    """Dynamo flushes the CPU's caches to time each frame's guards, only for a line of its log."""
    find("torch._dynamo.guards:profile_guard_manager")
    undo.set_attribute(find("torch._dynamo.guards:"), "profile_guard_manager", lambda *_: 0.0)


@serves("going on uncompiled after a compile has failed", otherwise=())
def compile_errors() -> tuple[type[Exception], ...]:
    return (find("torch._dynamo.exc:TorchDynamoException"),)


@serves("a second backward pass through compiled code")
def keep_saved_tensors(undo: UndoLog) -> None:
    """A backward pass that is compiled now overwrites none. The option for that would have to hold at each run too."""
    home = find_either(
        "torch._functorch._aot_autograd.graph_compile:", "torch._functorch._aot_autograd.jit_compile_runtime_wrappers:"
    )
    find(f"{home.__name__}:collect_bw_donated_buffer_idxs")
    undo.set_attribute(home, "collect_bw_donated_buffer_idxs", lambda *_: [])


@serves("building C++ kernels in the background", otherwise=True)
def needs_kernels_at_once() -> bool:
    """Autotuning must not time beside a compiler, and a failed build can be suppressed only while Dynamo compiles."""
    tunes = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "benchmark_fusion")
    return any(map(options.read, ["dynamo.suppress_errors", *(f"inductor.{name}" for name in tunes)]))


@may_change()
def named_backend(name: str, mode: str, dynamic: bool | None) -> Backend:
    """What torch.compile itself would call."""
    if name == "inductor":
        backend: Backend = find("torch:_TorchCompileInductorWrapper")(mode, None, dynamic)
    else:
        backend = find("torch._dynamo.backends.registry:lookup_backend")(name)
    return backend


@serves("dropping the kernels that the process holds")
def clear_caches() -> None:
    find_either("torch._inductor.utils:clear_caches", "torch._inductor.utils:clear_inductor_caches")()


@serves("telling whether the process has compiled before")
def is_fresh() -> bool | None:
    return not process.dynamo_counters["inductor"]


@may_change()
def stack_being_traced() -> list[Any]:
    return list(find("torch._guards:TracingContext.extract_stack")())


def is_inside_checkpoint(graph_break: Exception) -> bool:
    return "checkpoint" in getattr(graph_break, "_hop_name", "")


@serves("sparing the backward pass the gradients of logits", otherwise=True)
def ends_at_a_break(graph: Any) -> bool:
    return bool(graph.compile_subgraph_reason.graph_break)


@serves("torch's structured trace")
def send_structured_trace_to(handler: Handler, undo: UndoLog) -> None:
    handler.setFormatter(find("torch._logging._internal:TorchLogsFormatter")(trace=True))
    # torch writes each file name once a process, so a new trace must start with none known.
    for table in (find("torch._logging.structured:INTERN_TABLE"), find("torch._logging.structured:DUMPED_FILES")):
        table.clear()
        undo.defer("the names in torch's trace", table.clear)
    undo.add_log_handler(find("torch._logging._internal:trace_log"), handler)


@serves("the time that torch's structured trace takes", otherwise=0.0)
def structured_trace_seconds() -> float:
    return float(sum(find("torch._logging._internal:structured_logging_overhead").values()))


@may_change()
def tracing_with(fakes: list[Any]) -> AbstractContextManager[object]:
    """Compile against these fake tensors, so that new guards join those of the graph they came from."""
    tracing = find("torch._guards:tracing")
    with tracing(None):
        mode = find("torch._guards:detect_fake_mode")(fakes)
    context: AbstractContextManager[object] = tracing(find("torch._guards:TracingContext")(mode or _new_fake_mode()))
    return context


@may_change()
def static_fakes(values: tuple[Any, ...]) -> list[Any]:
    mode = _new_fake_mode()
    return [mode.from_tensor(item, static_shapes=True) if isinstance(item, torch.Tensor) else item for item in values]


@serves("asking whether attention can be traced", otherwise=True)
def traces_causal_attention(device: str) -> bool:
    """Some releases of torch_npu make its mask a real tensor, even among fake ones."""
    with _new_fake_mode():
        heads = torch.empty(1, 1, 16, 64, dtype=torch.float16, device=device, requires_grad=True)
        try:
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        except AssertionError:
            return False
    return True


def _new_fake_mode() -> Any:
    shapes = find("torch.fx.experimental.symbolic_shapes:ShapeEnv")()
    return find("torch._subclasses:FakeTensorMode")(shape_env=shapes)


@may_change()
def as_source(graph: torch.fx.GraphModule) -> str:
    """Python that sets Inductor's options as they are now, and defines the graph as the class `Repro`."""
    settings = find("torch._inductor.config:codegen_config")()
    module = find("torch._dynamo.debug_utils:NNModuleToString.convert")(graph)
    return f"import torch._inductor.config\n\n{settings}\n\n{module}"
