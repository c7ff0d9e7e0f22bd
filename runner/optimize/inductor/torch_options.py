"""torch's own compiler options, checked against the installed torch."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import torch

from runner.errors import InputError, unknown
from runner.optimize.inductor.changes import ENVIRONMENT, USER, Change, as_data
from runner.targets import load_target
from runner.torch_private import optional, options
from runner.undo import UndoLog

SECTIONS = {"options": "inductor", "dynamo": "dynamo", "functorch": "functorch"}
"""As a user types each, and as `torch_private.options` names it."""
SCALARS = (bool, int, float, str, NoneType)


def _own(key: str) -> str:
    section, _, name = key.partition(".")
    return f"{SECTIONS[section]}.{name}"


def known_keys() -> set[str]:
    return {f"{section}.{name}" for section, own in SECTIONS.items() for name in options.names_in(own)}


def read(key: str) -> Any:
    return options.read(_own(key))


def write(key: str, value: object, undo: UndoLog) -> None:
    options.write(_own(key), value, undo)


def inductor_values() -> dict[str, Any]:
    with optional(options.TABLES):
        return {f"options.{name}": as_data(value) for name, value in options.values_in("inductor").items()}
    return {}


def flatten(prefix: str, values: Mapping[str, Any], known: set[str]) -> Iterator[tuple[str, Any]]:
    """A mapping is a section unless torch has an option of that name, whose value it then is."""
    for name, value in values.items():
        key = f"{prefix}.{name}"
        if isinstance(value, dict) and key not in known:
            yield from flatten(key, value, known)
        else:
            yield key, value


def refuse(change: Change, known: set[str]) -> None:
    """For an option that this torch lacks."""
    if change.why == USER:
        raise unknown(
            f"option of torch {torch.__version__}", f"inductor.{change.key}", map("inductor.{}".format, known)
        )
    change.pass_over(f"torch {torch.__version__} has no such option")


def convert(key: str, value: object) -> Any:
    """YAML's value as the type that torch declares for the option."""
    declared, default = options.type_and_default(_own(key))
    # Some options declare no type, or one that their own default does not have.
    if declared is NoneType or repr(value) == repr(default):
        return value
    kinds = get_args(declared) if get_origin(declared) in (Union, UnionType) else (declared,)
    for kind in kinds:
        base = get_origin(kind) or kind
        if kind is Any or type(value) is base or (base is Literal and value in get_args(kind)):
            return value
        if (base is float and type(value) is int) or (base in (set, tuple) and isinstance(value, list)):
            return base(value)
    if int in kinds and type(value) is float and value.is_integer():
        return int(value)
    takes_objects = any((get_origin(kind) or kind) not in (*SCALARS, Literal, list, dict, set, tuple) for kind in kinds)
    if takes_objects and isinstance(value, str) and ":" in value:
        return load_target(value)
    expected = getattr(declared, "__name__", "") if declared in SCALARS else str(declared).replace("typing.", "")
    way_out = " Name an object as module:attribute." if takes_objects else ""
    raise InputError(f"inductor.{key} takes {expected}, not {value!r}.{way_out}")


def from_environment(exported: Mapping[str, str]) -> Iterator[Change]:
    """The options that torch took from the user's variables when it was imported."""
    for section, module in SECTIONS.items():
        # Parsing takes tens of milliseconds, and most users export none.
        if not options.names_in(module) or not any(f'"{name}"' in _source(module) for name in exported):
            continue
        for name, texts in _texts_by_option(module).items():
            if variables := sorted(texts & exported.keys()):
                note = ", ".join(f"{variable}={exported[variable]}" for variable in variables)
                with optional(f"the compiler option {section}.{name}"):
                    yield Change(f"{section}.{name}", read(f"{section}.{name}"), ENVIRONMENT, note)


@cache
def _source(module: str) -> str:
    return inspect.getsource(options.module_of(module))


@cache
def _texts_by_option(module: str) -> dict[str, set[str]]:
    """torch keeps no table of its variables, so take the strings in each option's definition and in what it calls."""
    tree = ast.parse(_source(module))
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}

    def texts(node: ast.AST) -> set[str]:
        called = [functions[part.id] for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in functions]
        parts = (part for root in (node, *called) for part in ast.walk(root))
        return {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}

    def defined_in(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, set[str]]]:
        for node in body:
            if isinstance(node, ast.ClassDef):
                yield from defined_in(node.body, f"{prefix}{node.name}.")
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                yield prefix + ast.unparse(target), set(filter(str.isupper, texts(node.value)))

    known = options.names_in(module)
    return {name: found for name, found in defined_in(tree.body, "") if name in known}
