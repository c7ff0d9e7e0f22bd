"""The state that torch keeps for the whole process. Importing this module does not import torch."""

import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from runner.torch_private import dispatch, find, may_change, on_first_use, optional, serves

PATHS = {
    "fp32_precision": "torch._C:_get_fp32_precision_getter",
    "set_fp32_precision": "torch._C:_set_fp32_precision_setter",
    "operator_names": "torch._C:_dispatch_get_all_op_names",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "function_modes": "torch._C:_len_torch_function_stack",
    "forward_hooks": "torch.nn.modules.module:_global_forward_hooks",
    "forward_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
    "dynamo_counters": "torch._dynamo.utils:counters",
}
__getattr__ = on_first_use(globals(), PATHS)

CONFIG_MODULES = ("torch._inductor.config", "torch._dynamo.config", "torch._functorch.config", "torch.compiler.config")
COUNTS: dict[str, Callable[[], int]] = {
    "dispatch modes": lambda: find(PATHS["dispatch_modes"])(),
    "function modes": lambda: find(PATHS["function_modes"])(),
    "global module hooks": lambda: len(find(PATHS["forward_hooks"])) + len(find(PATHS["forward_pre_hooks"])),
}
# Dynamo counts this among its graph breaks, under a message that has had both spellings.
LIMIT_HIT = re.compile("recompile[ _]limit")


def patch_modules_as_compiling_would() -> None:
    """The first call of torch.compile patches nn.Module for good, and a workload may make that call itself."""
    with optional("telling torch.compile's own patch from a leak"):
        find("torch._inductor.config:")
        find("torch._dynamo.mutation_guard:install_generation_tagging_init")()


@may_change()
def config_of(module: str) -> dict[str, Any] | None:
    """None while its package is not imported."""
    return find(f"{module}:get_config_copy")() if module.rpartition(".")[0] in sys.modules else None


def defines(value: Any, op: str) -> bool:
    """Whether this object is the definition of the operator."""
    import torch

    with may_change():
        return (
            (type(value) is torch.library.CustomOpDef and value._qualname == op)
            or (type(value) is dispatch.OpOverload and value.name() == op)
            or (type(value) is torch.library.Library and op in value._op_defs)
        )


class CompileCounts(NamedTuple):
    compiles: int = 0
    limits_hit: int = 0


@serves("the check for compiling during timing", otherwise=CompileCounts())
def compile_counts() -> CompileCounts:
    """They only grow. Code that has not imported Dynamo has compiled nothing."""
    counters = find(PATHS["dynamo_counters"]) if "torch._dynamo" in sys.modules else {}
    groups = ("frames", "stats", "aot_autograd", "unimplemented")
    frames, stats, autograd, breaks = (counters.get(group, Counter()) for group in groups)
    limits = sum(count for message, count in breaks.items() if LIMIT_HIT.search(message))
    return CompileCounts(frames["total"] + stats["unique_graphs"] + autograd["total"], limits)
