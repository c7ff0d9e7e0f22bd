"""Places at which a user's running job can be watched, with no change to what it computes or what Dynamo compiles."""

import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from itertools import filterfalse
from types import CodeType
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from runner.torch_private import MissingNameError, find, may_change, on_first_use, serves
from runner.undo import UndoLog

Function = TypeVar("Function", bound=Callable[..., Any])

PATHS = {
    "set_eval_frame": "torch._C._dynamo.eval_frame:set_eval_frame",
    "include_key": "torch._C:_dispatch_tls_set_dispatch_key_included",
    "is_key_included": "torch._C:_dispatch_tls_is_dispatch_key_included",
    "functions_off": "torch._C:DisableTorchFunction",
    "current_stream": "torch._C:_accelerator_getStream",
    "is_profiling": "torch.autograd:_profiler_enabled",
}
__getattr__ = on_first_use(globals(), PATHS)

EVAL_FRAME, OUTPUT_GRAPH, CONVERT_FRAME = (
    f"torch._dynamo.{name}" for name in ("eval_frame", "output_graph", "convert_frame")
)
BACKWARD = "torch.autograd:_engine_run_backward"
NEXT_BATCH = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
SAVE = "torch.serialization:_save"
DYNAMO = "torch._dynamo"
PROFILER_STARTS = tuple(f"torch.autograd.profiler:{name}" for name in ("_prepare_profiler", "_enable_profiler"))
PROFILER_STARTS += ("torch_npu.profiler.profiler_interface:_ProfInterface.init_trace",)
SLOT = "_compiled_call_impl"
SPARE_KEY = "Fake"
"""It lies between autograd and the kernels, as the key of dispatch modes does, and nothing in torch answers to it."""


_found = cache(find)


def never_compiled(function: Function) -> Function:
    """Dynamo lets its frame run as it is. What it calls is compiled as ever."""
    _skip(function.__code__)
    return function


@cache
@may_change()
def _skip(code: CodeType) -> None:
    frames = find("torch._C._dynamo:eval_frame")
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(code, strategy)


def unseen_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Neither it nor anything that it calls is compiled, even when a compiled function calls it."""
    set_eval_frame = _found(PATHS["set_eval_frame"])

    def call(*args: Any, **kwargs: Any) -> Any:
        prior = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(prior)

    return never_compiled(call)


class ModuleCalls:
    """Stands in `nn.Module` where a compiled call would, and reads as None to everybody but an outermost call.

    A global hook would be traced by Dynamo, and would send every module down the slow path of `_call_impl`.
    """

    def __init__(self, gate: Any, tapped: Callable[..., Any]) -> None:
        self.gate, self.tapped = gate, tapped
        self.caller = torch.nn.Module.__call__.__code__

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if is_compiling() or self.gate.is_shut or sys._getframe(1).f_code is not self.caller:
            return None
        return partial(self.tapped, module, module._call_impl)


@may_change()
def tap_module_calls(gate: Any, tapped: Callable[..., Any], undo: UndoLog) -> None:
    """Unless `gate.is_shut`, `module(*args)` becomes `tapped(module, call, *args)`."""
    find(f"torch.nn:Module.{SLOT}")
    never_compiled(ModuleCalls.__get__)
    # Changing what a guard reads would make its code compile again, now or when the tap is taken away.
    owner = find(f"{EVAL_FRAME}:OptimizedModule") if _guards_read_the_slot() else torch.nn.Module
    if isinstance(left := vars(torch.nn.Module).get(SLOT), ModuleCalls):
        left.gate, left.tapped = gate, tapped
        return
    setattr(owner, SLOT, ModuleCalls(gate, tapped))

    def take_away() -> None:
        if owner is not torch.nn.Module or not _guards_read_the_slot():
            setattr(owner, SLOT, None)

    undo.defer("the tap of modules", take_away)


def _guards_read_the_slot() -> bool:
    if CONVERT_FRAME not in sys.modules:
        return False
    entries_of = find(f"{EVAL_FRAME}:_debug_get_cache_entry_list")
    codes = (seen() for seen in find(f"{CONVERT_FRAME}:input_codes").seen)
    return any(SLOT in str(entry.guard_manager) for code in codes if code for entry in entries_of(code))


def untap_leaves(model: torch.nn.Module) -> None:
    """Most calls are theirs, and then cost nothing more. Copies and pickles of a module leave this entry out."""
    for path, module in model.named_modules():
        if "." in path and next(module.children(), None) is None:
            vars(module).setdefault(SLOT, None)


def owner_of(path: str) -> tuple[Any, str]:
    """What holds the attribute at `module:attr.path`, and its name there."""
    find(path)
    module, _, attributes = path.partition(":")
    inner, _, name = attributes.rpartition(".")
    return find(f"{module}:{inner}"), name


def inputs_of(graph: Any) -> list[tuple[str, Any]]:
    """The name of each, and the fake value that Dynamo traced with."""
    return [(node.name, node.meta.get("example_value")) for node in graph.graph.find_nodes(op="placeholder")]


def unwrapped(module: Any) -> Any:
    """The model inside the wrappers of torch.compile, DDP and FSDP."""
    children = dict(module.named_children())
    inner = next((children[name] for name in ("_orig_mod", "module", "_fsdp_wrapped_module") if name in children), None)
    return module if inner is None or len(children) > 1 else unwrapped(inner)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` or `Module.compile` was applied to it or to a part."""
    return any("_orig_mod" in each._modules or vars(each).get(SLOT) is not None for each in module.modules())


@cache
def spare_key() -> Any:
    key = find("torch._C:_parse_dispatch_key")(SPARE_KEY)
    if key is None or find("torch._C:_dispatch_has_backend_fallback")(key):
        raise MissingNameError(f"this torch has no free dispatch key {SPARE_KEY}")
    return key


@serves("counting a job's step", otherwise=lambda: False)
def spare_key_watcher() -> Callable[[], bool]:
    """Gives the function that tells whether this thread's operators are being counted."""
    return partial(find(PATHS["is_key_included"]), spare_key())


class SpareKernels:
    """On a thread that includes the key, `kernel` gets each operator but those that `passes`. Keep the instance.

    A dispatch mode would see the same. But while one is on, torch takes other paths through some operators, such as
    the gradient of `prod`, and they round differently.
    """

    @may_change()
    def __init__(self, kernel: Callable[..., Any], passes: Callable[[str], bool]) -> None:
        self.kernel, self.passes, self._names = kernel, passes, set[str]()
        key = spare_key()
        self._libraries: dict[str, Any] = {"_": torch.library.Library("_", "IMPL")}
        # Before torch 2.13, a fallback written in Python fails under a dispatch mode and on a subclass.
        self._libraries["_"].fallback(torch.library.fallthrough_kernel, SPARE_KEY)
        # Higher-order operators find their kernels in Python, where the key has none.
        ops, keys_of = find("torch._ops:"), find("torch._ops:_compute_keyset")
        ops._compute_keyset = lambda *args, **kwargs: keys_of(*args, **kwargs).remove(key)

    @may_change()
    def cover_new_operators(self) -> None:
        new = set(find("torch._C:_dispatch_get_all_op_names")()) - self._names
        self._names |= new
        for name in filterfalse(self.passes, new):
            namespace, _, op = name.partition("::")
            if namespace not in self._libraries:
                self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
            packet, _, overload = op.partition(".")
            kernel = unseen_by_dynamo(partial(self._call, namespace, packet, overload or "default"))
            self._libraries[namespace].m.impl(op, SPARE_KEY, kernel, False)

    def _call(self, namespace: str, packet: str, overload: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(getattr(getattr(getattr(torch.ops, namespace), packet), overload), *args, **kwargs)


def kernel_of(op: Any, key: str) -> Callable[..., Any] | None:
    """To be called with a key set, even once the key has another kernel. None where it has none."""
    get_kernel = find("torch.library:get_kernel")
    has_kernel = find("torch._C:_dispatch_has_computed_kernel_for_dispatch_key")(op.name(), key)
    return get_kernel(op, key).call_boxed if has_kernel else None


class Region(threading.local):
    is_compiled = False
    """Whether this thread is inside a compiled function, but in none of its graphs."""
    entries = 0


REGION = Region()


@may_change()
def tap_compiled_regions(wants_key: Callable[[], bool], undo: UndoLog) -> None:
    """Guards compare the thread's dispatch keys, so the spare key must be off wherever they are checked."""
    frames, key, include = find(f"{EVAL_FRAME}:"), spare_key(), find(PATHS["include_key"])
    set_frames, set_frames_at_last = frames.set_eval_frame, frames._maybe_set_eval_frame

    @never_compiled
    def crossing(callback: Any) -> Any:
        include(key, False)
        return set_frames(callback)

    @never_compiled
    def arriving(callback: Any) -> Any:
        prior = set_frames_at_last(callback)
        REGION.is_compiled = callback is not None
        REGION.entries += bool(callback)
        include(key, callback is None and wants_key())
        return prior

    undo.set_attribute(frames, "set_eval_frame", crossing)
    undo.set_attribute(frames, "_maybe_set_eval_frame", arriving)


@may_change()
def tap_graphs(wrapper_for: Callable[[Any, Any], Callable[[Any], Any]], undo: UndoLog) -> None:
    """`wrapper_for(graph, owner)` is called before the back end, and what it returns wraps the back end's result.

    The owner is the optimizer whose step the graph is, or None.
    """
    owner = find(f"{OUTPUT_GRAPH}:OutputGraph")
    compile_graph = owner.call_user_compiler

    def compile_tapped(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        # Graphs that are exported or stored must stay what the back end made.
        if getattr(output, "export", False) or getattr(output, "package", None):
            return compile_graph(output, graph, *args, **kwargs)
        wrap = wrapper_for(graph, _optimizer_of(output, graph))
        return wrap(compile_graph(output, graph, *args, **kwargs))

    undo.set_attribute(owner, "call_user_compiler", compile_tapped)


@serves("finding the steps of a compiled optimizer")
def _optimizer_of(output: Any, graph: Any) -> torch.optim.Optimizer | CodeType | None:
    """Dynamo traces an optimizer's hooks away. Where the frame does not name the optimizer, its code stands in."""
    if not any("param_groups" in node.name for node in graph.graph.find_nodes(op="placeholder")):
        return None
    named = (value for value in output.root_tx.f_locals.values() if isinstance(value, torch.optim.Optimizer))
    return next(named, output.root_tx.f_code)


def checkpoint_options(target: Any, graph: Any) -> dict[str, Any] | None:
    """For `torch.utils.checkpoint`, if a call of `target` on that subgraph stands for one."""
    if getattr(target, "__name__", "") not in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
        return None
    selective = {"context_fn": graph.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in graph.meta else {}
    return {"use_reentrant": False, "preserve_rng_state": False, **selective}


def triton_kernel_of(target: Any, kwargs: dict[str, Any]) -> Any:
    """None unless this call of a graph launches one."""
    if getattr(target, "__name__", "") != "triton_kernel_wrapper_mutation":
        return None
    return find("torch._higher_order_ops.triton_kernel_wrap:kernel_side_table").get_kernel(kwargs["kernel_idx"])


def changes_only_this_thread(target: Any) -> bool:
    """Of the calls in a graph that give no tensor, those that its later nodes may depend on."""
    module, name = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
    return name == "_set_grad_enabled" or module == "_operator" or "functorch" in module
