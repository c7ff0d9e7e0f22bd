"""Triton launches that have no formula: those that multiply matrices must be listed, and the rest hold no work."""

import inspect
import re
from typing import Any

from runner.flops.work import Formula

LAUNCHERS = ("triton.runtime.jit:JITFunction.run", "triton.runtime.autotuner:Autotuner.run")
MULTIPLIES = re.compile(r"\bdot(_scaled)?\s*\(")


def innermost(kernel: Any) -> Any:
    """The Python function under `jit`, `autotune` and `heuristics`."""
    return kernel if inspect.isfunction(kernel) else innermost(kernel.fn)


def multiplies_matrices(kernel: Any, seen: set[int]) -> bool:
    """By its source and that of the kernels that it calls."""
    if not hasattr(kernel, "src"):
        return multiplies_matrices(kernel.fn, seen)
    seen.add(id(kernel))
    scope, names = kernel.fn.__globals__, kernel.fn.__code__.co_names
    found = [scope[name] for name in names if name in scope]
    found += [vars(module).get(name) for module in filter(inspect.ismodule, found) for name in names]
    helpers = [each for each in found if isinstance(each, type(kernel)) and id(each) not in seen]
    return bool(MULTIPLIES.search(kernel.src)) or any(multiplies_matrices(helper, seen) for helper in helpers)


def _launch(kernel: Any, *_: Any, **__: Any) -> int:
    if multiplies_matrices(kernel, set()):
        function = innermost(kernel)
        raise NotImplementedError(f"it has none. Name {function.__module__}:{function.__name__} in flops.hooks")
    return 0


FORMULAS: dict[str, Formula] = dict.fromkeys(LAUNCHERS, _launch)
