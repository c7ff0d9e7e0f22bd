"""Runs our code around calls inside torch's compiler. If torch has changed such a call, it goes on as if unwatched."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any

from runner.torch_private import SIGNS_OF_CHANGE, UNAVAILABLE, MissingNameError, find, may_change, optional
from runner.undo import UndoLog

Arguments = dict[str, Any]
Proceed = Callable[[], Any]
Around = Callable[[Arguments, Proceed], Any]

# The path of each call, and the parameters that are read.
CALLS: dict[str, tuple[str, ...]] = {
    "frame": ("torch._dynamo.convert_frame:_compile", "code", "locals"),
    "recompile": ("torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons", "frame"),
    "graph_break": ("torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break", "exc"),
    # An older torch tells of a break in words, by one of the first two. The third is a break that it may not log.
    "break_in_words": ("torch._dynamo.symbolic_convert:log_graph_break", "reason", "user_stack"),
    "break_by_method": (
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break",
        "reason",
        "user_stack",
    ),
    "step_break": ("torch._dynamo.symbolic_convert:InstructionTranslatorBase.step_graph_break",),
    "autograd_load": ("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.try_load",),
    "autograd_store": ("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save", "key"),
    "inductor_load": ("torch._inductor.codecache:FxGraphCache.load_with_key", "key"),
    "inductor_store": ("torch._inductor.codecache:FxGraphCache._save_graph", "key"),
    "inductor_loaded": ("torch._inductor.codecache:FxGraphCache.cache_hit_post_compile", "graph"),
    "find_entry": ("torch._inductor.codecache:GuardedCache.find_guarded_entry", "cls", "key"),
    "inductor_run": ("torch._inductor.compile_fx:fx_codegen_and_compile", "gm"),
    "inductor_ready": ("torch._inductor.output_code:maybe_realign_inputs", "compiled_graph"),
    "graph_call": ("torch._inductor.output_code:CompiledFxGraph.__call__",),
    "kernel_load": ("torch._inductor.codecache:CppCodeCache._load_library", "path"),
    "kernel_wait": ("torch._inductor.async_compile:AsyncCompile.wait", "scope"),
    "triton_build": ("torch._inductor.async_compile:AsyncCompile.triton",),
    "cpp_build": ("torch._inductor.async_compile:AsyncCompile.cpp_pybinding",),
    "autotune": ("torch._inductor.runtime.triton_heuristics:CachingAutotuner.autotune_to_one_config",),
    "worker_start": ("torch._inductor.async_compile:_async_compile_initializer",),
}


def intercept(feature: str, arounds: Mapping[str, Around], undo: UndoLog) -> bool:
    """All of these calls or none. Each `around` gets its call's arguments by name, and lets the call proceed."""
    with optional(feature):
        for owner, attribute, wrapper in [_wrapped(feature, *pair) for pair in arounds.items()]:
            undo.set_attribute(owner, attribute, wrapper)
        return True
    return False


def can_intercept(name: str) -> bool:
    with suppress(MissingNameError):
        return bool(_wrapped("", name, lambda _, proceed: proceed()))
    return False


@may_change()
def _wrapped(feature: str, name: str, around: Around) -> tuple[Any, str, Any]:
    path, *parameters = CALLS[name]
    if missing := set(parameters) - inspect.signature(function := _function_at(path)).parameters.keys():
        raise MissingNameError(f"this torch's {path} does not take {missing.pop()}")
    signature = inspect.signature(function)

    @wraps(function)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        call = Once(lambda: function(*args, **kwargs))
        try:
            arguments = signature.bind(*args, **kwargs).arguments
            arguments.pop("self", None)
            return around(arguments, call)
        except (*SIGNS_OF_CHANGE, MissingNameError) as error:
            if error is call.error:
                raise
            UNAVAILABLE[feature] = f"this torch has changed {path}: {error}"
        return call()

    module, _, attributes = path.partition(":")
    inner, _, attribute = attributes.rpartition(".")
    owner = find(f"{module}:{inner}")
    kind = type(inspect.getattr_static(owner, attribute))
    return owner, attribute, kind(intercepted) if kind in (staticmethod, classmethod) else intercepted


def _function_at(path: str) -> Any:
    found = find(path)
    return getattr(found, "__func__", found)


class Once:
    """It is made once. Calling it again gives the same result, or the same error."""

    def __init__(self, function: Proceed) -> None:
        self._function, self._results = function, list[Any]()
        self.error: Exception | None = None

    def __call__(self) -> Any:
        if self.error:
            raise self.error
        if not self._results:
            try:
                self._results.append(self._function())
            except Exception as error:
                self.error = error
                raise
        return self._results[0]
