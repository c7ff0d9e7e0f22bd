"""Load the user's code from its name in a config."""

import hashlib
import importlib
import importlib.util
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.errors import InputError, describe, unknown
from runner.results.provenance import user_sources


def load_module(name: str) -> ModuleType:
    """By dotted name, or by the path of a .py file."""
    is_file = name.lower().endswith(".py") or "/" in name
    try:
        loaded = len(sys.modules)
        module = _load_file(Path(name).expanduser()) if is_file else importlib.import_module(name)
    except InputError:
        raise
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
        way_out = " Run from the folder that holds it, or add that folder to PYTHONPATH." if is_absent else ""
        if isinstance(error, ModuleNotFoundError) and is_file and _lies_beside(name, error.name):
            way_out = f" That module is in {Path(name).parent}: run from that folder, or add it to PYTHONPATH."
        raise InputError(f"Cannot import {name}: {describe(error)}.{way_out}") from error
    if len(sys.modules) != loaded and not name.startswith("runner."):
        user_sources()
    return module


def _lies_beside(file: str, module: str | None) -> bool:
    return bool(module and PathFinder.find_spec(module, [str(Path(file).expanduser().parent)]))


def load_target(target: str) -> Any:
    """`pkg.mod:attr.path`, `path/to/file.py:attr`, or Hydra's `pkg.mod.attr`."""
    module, _, path = target.rpartition(":" if ":" in target else ".")
    if not module or not path or (path == "py" and Path(target).exists()):
        raise InputError(
            f"'{target}' lacks the name of a function or class. Write it as pkg.module:name or file.py:name."
        )
    found: Any = load_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            raise unknown(f"name in {module}:", name, (known for known in dir(found) if not known.startswith("_")))
        found = getattr(found, name)
    return found


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    path = path.resolve()
    # Two files of one name must not share a module, and Dynamo imports a function's module by its name.
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
