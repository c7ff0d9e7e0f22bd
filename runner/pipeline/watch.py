"""The teardown check: is the process as the run found it?"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runner.results.provenance import is_installed
from runner.torch_private import optional, process
from runner.undo import ABSENT

PATCHED_MODULES = ("torch", "torch.nn", "torch.nn.functional", "torch.linalg", "torch.autograd")
MOST_CHANGES_RECORDED = 50
OPS, OPS_CHECK = "registered op", "the teardown check of registered operators"
KERNEL_LOADER_VARIABLE = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"
"""Inductor sets it each time it loads a C++ kernel, for whoever compiles."""

Snapshot = dict[str, dict[str, Any]]
"""Sections of named values. One that is new, such as a class imported later, has nothing to be compared with."""


class Watch:
    def __init__(self) -> None:
        self._baseline = _snapshot()
        self._imported: dict[tuple[str, str], list[object]] = {}
        self._modules = set(sys.modules)
        self.imports: list[dict[str, Any]] = []

    @contextmanager
    def importing(self, name: str) -> Iterator[None]:
        """Imports and compiled extensions cannot be undone, so what changes inside moves the baseline."""
        before = _snapshot()
        try:
            yield
        finally:
            after = _snapshot()
            for section in after.keys() - before.keys():
                self._baseline[section] = after[section]
            self._accept(name, list(_differences(before, after)), after)

    def _accept(self, name: str, changes: list[tuple[str, str]], now: Snapshot) -> None:
        for section, key in changes:
            # The old value stays right too: an undo logged before the import restores that one.
            self._imported.setdefault((section, key), []).append(now[section].get(key, ABSENT))
        if changes:
            listed = [f"{section} {key}" for section, key in changes[:MOST_CHANGES_RECORDED]]
            self.imports.append({"name": name, "count": len(changes), "changes": listed})

    def leaks(self) -> list[str]:
        """Names alone: an environment variable's value may be a secret."""
        now = _snapshot()
        if new_ops := {key for section, key in self._unexplained(now) if section == OPS}:
            # Torch and its libraries import parts of themselves on first use, out of any stage's sight.
            ops = now.pop(OPS)
            with optional(OPS_CHECK):
                for name in sorted(sys.modules.keys() - self._modules):
                    defined = [(OPS, op) for op in sorted(new_ops) if _defines(sys.modules[name], op)]
                    self._accept(name, defined, {OPS: ops})
                now[OPS] = ops
        return [f"{section} {key}" for section, key in self._unexplained(now)]

    def _unexplained(self, now: Snapshot) -> list[tuple[str, str]]:
        return [
            (section, key)
            for section, key in _differences(self._baseline, now)
            if not any(_same(value, now[section].get(key, ABSENT)) for value in self._imported.get((section, key), ()))
        ]


def _defines(module: object, op: str) -> bool:
    """Whether an installed module holds the op's definition in a global, as one does that defines it on import."""
    names = getattr(module, "__dict__", {})
    return is_installed(names.get("__file__") or "") and any(process.defines(v, op) for v in list(names.values()))


def _same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, str) and one == other)


def _differences(before: Snapshot, after: Snapshot) -> Iterator[tuple[str, str]]:
    for section, new in after.items():
        old = before.get(section, new)
        if old.keys() != new.keys() or not all(map(_same, old.values(), new.values())):
            for key in sorted(old.keys() | new.keys()):
                if not _same(old.get(key, ABSENT), new.get(key, ABSENT)):
                    yield section, key


def _snapshot() -> Snapshot:
    variables = {name: value for name, value in os.environ.items() if name != KERNEL_LOADER_VARIABLE}
    snapshot: Snapshot = {"environment variable": variables}
    if "torch" not in sys.modules:
        return snapshot
    import torch

    for name in process.CONFIG_MODULES:
        with optional(f"the teardown check of {name}"):
            if config := process.config_of(name):
                snapshot[name] = {key: _content(value) for key, value in config.items()}
    snapshot["torch's"] = {name: repr(value) for name, value in _global_state().items()}
    for name in PATCHED_MODULES:
        snapshot[f"attribute of {name}:"] = _callables(sys.modules[name])
    for owner in (torch.Tensor, *_with_subclasses(torch.nn.Module)):
        # Classes made on the fly, as for a parametrised or traced module, come and go under one name.
        if getattr(sys.modules.get(owner.__module__), "__dict__", {}).get(owner.__qualname__) is owner:
            snapshot[f"attribute of {owner.__module__}.{owner.__qualname__}:"] = _callables(owner)
    with optional(OPS_CHECK):
        snapshot[OPS] = dict.fromkeys(process.operator_names(), True)
    return snapshot


def _content(value: object) -> str:
    """The config is a deep copy, so an object's address and a set's order mean nothing."""
    text = repr(sorted(value, key=repr) if isinstance(value, set) else value)
    return re.sub(r" at 0x\w+", "", text) if " at 0x" in text else text


def _global_state() -> dict[str, object]:
    import torch

    from runner.devices.precision import precision_switches

    switches = precision_switches()
    state = {
        "matmul precision": [value for (_, op), value in switches.items() if op == "matmul"],
        "convolution precision": [value for (_, op), value in switches.items() if op in ("conv", "rnn")],
        "default dtype": torch.get_default_dtype(),
        "grad mode": torch.is_grad_enabled(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "thread count": torch.get_num_threads(),
    }
    for name, count in process.COUNTS.items():
        with optional(f"the teardown check of {name}"):
            state[name] = count()
    return state


def _callables(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if callable(value) or isinstance(value, classmethod)}


def _with_subclasses(root: type) -> list[type]:
    found = [root]
    for known in found:
        found.extend(type.__subclasses__(known))
    return found
