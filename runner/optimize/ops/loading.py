"""Finds the public ops of a module, a file or a compiled library."""

import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from runner.errors import InputError, describe, unknown
from runner.optimize.ops.declaration import Declaration, Function, declaration_of
from runner.optimize.ops.requests import LIBRARY_SUFFIXES, ModuleRequest
from runner.targets import load_module
from runner.torch_private import needed_for, process
from runner.torch_private import operators as internals

GRAPH_PREFIX, REFERENCE_PREFIX = "static_op_", "reference_"


@dataclass(frozen=True)
class LoadedOp:
    name: str
    module: str
    call: Function
    reference: Function | None = None
    graph_form: Function | None = None
    """Set where `call` takes another path under torch.compile."""

    @property
    def declaration(self) -> Declaration | None:
        return declaration_of(self.call)


@cache
def _load_library(path: Path) -> ModuleType:
    """A library registers its operators only the first time, so what it added is remembered."""
    with needed_for("loading ops from a compiled library"):
        name, before = path.name.partition(".")[0], set(process.operator_names())
    spec = importlib.util.spec_from_file_location(name, path)
    if spec and spec.loader and f"PyInit_{name}".encode() in path.read_bytes():
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        module = ModuleType(name)
        torch.ops.load_library(str(path))
    module.__file__ = str(path)
    for qualified in sorted(set(process.operator_names()) - before):
        namespace, _, op = qualified.partition(".")[0].partition("::")
        vars(module).setdefault(op, getattr(getattr(torch.ops, namespace), op))
    return module


def import_request(request: ModuleRequest) -> ModuleType:
    name = request.name
    try:
        if not name.endswith(".py"):
            spec = None if name.endswith(LIBRARY_SUFFIXES) else importlib.util.find_spec(name)
            file = spec.origin or "" if spec else name
            if file.endswith(LIBRARY_SUFFIXES):
                return _load_library(Path(file).expanduser().resolve())
    except Exception as error:
        raise InputError(f"Cannot load {name}: {describe(error)}") from error
    return load_module(name)


def ops_of(module: ModuleType, request: ModuleRequest) -> list[LoadedOp]:
    members = _public_members(module)
    found: dict[str, LoadedOp] = {}
    for name in dict.fromkeys(name.removeprefix(GRAPH_PREFIX) for name in members):
        direct, graph = members.get(name), vars(module).get(GRAPH_PREFIX + name)
        op = LoadedOp(name, request.name, direct) if graph is None and direct else _paired(name, request, direct, graph)
        declared = op.declaration or declaration_of(graph)
        reference = vars(module).get(REFERENCE_PREFIX + name) or (declared.reference if declared else None)
        found[name] = replace(op, reference=reference)
    for name in request.rename:
        if name not in found:
            raise unknown(f"op to rename in {request.name}:", name, found)
    return [replace(op, name=request.rename.get(name, name)) for name, op in found.items()]


def declarations_in(module: ModuleType) -> list[Declaration]:
    """The private ones too, and those that a declared backward calls from its own module."""
    found: list[Declaration] = []
    scopes = [vars(module)]
    for scope in scopes:
        for value in list(scope.values()):
            declared = declaration_of(value)
            if declared and declared not in found:
                found.append(declared)
            user = declared.backward if declared else value if _is_own(value, module) else None
            if inspect.isfunction(user) and not any(user.__globals__ is known for known in scopes):
                scopes.append(user.__globals__)
    return found


def _is_own(value: object, module: ModuleType) -> bool:
    home = getattr(value, "__module__", None) or ""
    return inspect.isroutine(value) and home.partition(".")[0] == module.__name__.partition(".")[0]


def _public_members(module: ModuleType) -> dict[str, Function]:
    if hasattr(module, "__all__"):
        if missing := [name for name in module.__all__ if not hasattr(module, name)]:
            raise InputError(f"{module.__name__}.__all__ lists {missing[0]}, which the module does not have.")
        members = {name: getattr(module, name) for name in module.__all__}
    else:
        parts = [part for declared in declarations_in(module) for part in declared.parts]
        members = {
            name: value
            for name, value in vars(module).items()
            if not name.startswith("_")
            and (declaration_of(value) or internals.is_operator(value) or _is_own(value, module))
            and value not in parts
        }
    references = {REFERENCE_PREFIX + name.removeprefix(GRAPH_PREFIX) for name in members}
    return {
        name: value
        for name, value in members.items()
        if callable(value) and not inspect.isclass(value) and name not in references
    }


def _unwrapped(result: Any) -> Any:
    return result[0] if isinstance(result, list) and len(result) == 1 else result


def _paired(name: str, request: ModuleRequest, direct: Function | None, graph: Any) -> LoadedOp:
    count_modes = internals.mode_counter()

    def graph_form(*args: Any, **kwargs: Any) -> Any:
        return _unwrapped(graph(*args, **kwargs))

    def either(*args: Any, **kwargs: Any) -> Any:
        # A dispatch mode, such as the FLOP counter, cannot see the direct form.
        if direct is None or torch.compiler.is_compiling() or count_modes():
            return graph_form(*args, **kwargs)
        return _unwrapped(direct(*args, **kwargs))

    call: Callable[..., Any] = wraps(direct or graph, assigned=("__doc__", "__module__"), updated=())(either)
    call.__name__ = call.__qualname__ = name
    return LoadedOp(name, request.name, call, graph_form=graph_form if direct else None)
