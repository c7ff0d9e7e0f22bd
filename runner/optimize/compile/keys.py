"""Cache keys for what changes the generated code unseen by torch."""

import hashlib
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType, ModuleType

import torch

import runner
from runner.contents import walk
from runner.devices.precision import precision_switches
from runner.tensors import tensors_in
from runner.torch_private import caches as internals
from runner.torch_private.operators import operator_name

TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
TORCH_NAMESPACES = ("aten", "prims", "inductor", "profiler", "c10d", "_c10d_functional")
PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, Enum, range, slice)
# Those that name a folder or the number of workers change no code.
COMPILER_VARIABLE = re.compile(r"(TRITON|TORCHINDUCTOR)_\w+(?<!_DIR)(?<!_HOME)(?<!_THREADS)")
# transformers keeps a `hash()` of a generation config, which differs in each process. The fields are keyed already.
HASH_OF_THIS_PROCESS = "._original_object_hash"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def file_digest(path: str) -> str | None:
    try:
        status = Path(path).stat()
        return _file_digest(path, status.st_mtime_ns, status.st_size)
    except OSError:
        return None


@lru_cache(maxsize=4096)
def _file_digest(path: str, modified: int, size: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]


def folder_key(model: object) -> str:
    """Runs of one model share a folder of the cache, and it is evicted as one. Other models share little code."""
    return digest(model, torch.__version__)[:16]


def installation_key() -> str:
    """torch keys on the graph, on Inductor's settings and on its own source. This adds the code around it."""
    tables = _TABLES.read()
    overrides = sorted((name, _function_key(function)) for name, function in tables.overrides)
    return digest(overrides, tables.decomposed, runner.__version__, sys.version, _installed_versions())


class _Tables:
    """Inductor's have thousands of entries. Each case of a suite reads them, and they seldom change."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, object, object]] = []
        self.overrides: list[tuple[str, object]] = []
        self.decomposed = ""

    def read(self) -> "_Tables":
        if (entries := internals.code_generation_tables()) != self._entries:
            self.overrides = [(f"{table} {op}", function) for table, op, function in entries if is_foreign(function)]
            self.decomposed = digest(sorted(str(op) for table, op, _ in entries if table == "decomposition"))
            self._entries = entries
        return self


_TABLES = _Tables()


@cache
def _installed(search_path: tuple[str, ...]) -> list[Path]:
    """Each names a package and its version."""
    return [record for folder in search_path for record in Path(folder).absolute().glob("*.dist-info")]


def _installed_versions() -> list[str]:
    """Of torch, Triton and every package that extends them."""
    names = {record.name for record in _installed(tuple(sys.path))}
    return sorted(name for name in names if re.search("torch|triton|transformers", name))


@cache
def _library_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    folders = {
        sysconfig.get_path("stdlib"),
        *runner.__path__,
        *(str(record.parent) for record in _installed(search_path)),
    }
    return tuple(f"{folder}/" for folder in folders)


def process_state() -> list[object]:
    """Switches and variables that decide which kernels a graph gets, and that torch's keys leave out."""
    variables = [(name, value) for name, value in os.environ.items() if COMPILER_VARIABLE.fullmatch(name)]
    return [internals.dispatch_switches(), sorted(precision_switches().items()), sorted(variables)]


def nodes_of(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """With those of its subgraphs, such as a checkpoint's."""
    return [node for each in graph.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]


def custom_operators(graph: torch.fx.GraphModule) -> list[str]:
    return sorted({name for node in nodes_of(graph) if (name := custom_operator(node.target))})


def custom_results(graph: torch.fx.GraphModule) -> list[object]:
    """What the fake kernels say. Inductor builds on it, but leaves it out of its key."""
    values = [node.meta.get("example_value") for node in nodes_of(graph) if custom_operator(node.target)]
    return [layout_of(tensor) for tensor in tensors_in(values)]


def layout_of(tensor: torch.Tensor, sizes: bool = True) -> tuple[object, ...]:
    shape = (tensor.shape, tensor.stride() if tensor.layout == torch.strided else None) if sizes else tensor.ndim
    return type(tensor), shape, tensor.dtype, tensor.device, tensor.requires_grad


def custom_operator(target: object) -> str | None:
    name = operator_name(target)
    return name if name and name.partition("::")[0] not in TORCH_NAMESPACES else None


def operator_files(names: Iterable[str]) -> list[str]:
    """The source of these operators: their kernels, fake kernels and backwards."""
    files: set[str] = set()
    for name in names:
        record, functions = internals.operator_registration(name)
        registered_in = set(re.findall(r"registered at (\S+\.py):\d+", record))
        modules = [module for module in list(sys.modules.values()) if _file_of(module) in registered_in]
        files |= {file for file in registered_in if not file.startswith(TORCH_FOLDER)}
        files |= source_files([*functions, *modules])
    return sorted(files)


def override_files() -> list[str]:
    """The user's files that hold decompositions, lowerings or passes."""
    functions = [function for _, function in _TABLES.read().overrides]
    return sorted(file for file in source_files(functions) if is_users(file))


def files_key(files: Iterable[str]) -> list[str | None]:
    return [file_digest(file) for file in sorted(files)]


def source_files(objects: Iterable[object]) -> set[str]:
    """The files that define these, and the user's files that those import in turn."""
    files: set[str] = set()
    pending = list(objects)
    while pending:
        item = _unwrapped(pending.pop())
        file = _file_of(item)
        if file is None or file in files or file.startswith(TORCH_FOLDER):
            continue
        files.add(file)
        if is_users(file):
            names = item.__globals__ if isinstance(item, FunctionType) else vars(inspect.getmodule(item) or item)
            pending += [value for value in list(names.values()) if is_users(_file_of(_unwrapped(value)))]
    return files


def is_users(file: str | None) -> bool:
    """As against an installed library's, whose imports change only with its version."""
    return file is not None and not f"{file}/".startswith((*_library_folders(tuple(sys.path)), "<"))


def state_of(value: object, sizes: bool = True) -> Iterator[tuple[str, object]]:
    """All that tracing may have read from an object, short of the numbers in its tensors."""
    for path, item in walk(value):
        if path.endswith(HASH_OF_THIS_PROCESS):
            continue
        if isinstance(item, torch.Tensor):
            yield path, layout_of(item, sizes)
        elif isinstance(item, (*PLAIN, type)):
            yield path, item
        elif isinstance(item, set | frozenset):
            yield path, sorted(repr(member) for member in item if isinstance(member, PLAIN))
        else:
            name = getattr(item, "__qualname__", None) or getattr(item, "__name__", None)
            line = item.__code__.co_firstlineno if isinstance(item, FunctionType) else None
            yield path, (type(item), str(name), _file_of(item), line)


def _unwrapped(item: object) -> object:
    item = getattr(item, "func", item) if type(item).__name__ == "partial" else item
    return inspect.unwrap(item) if isinstance(item, FunctionType) else item


def _file_of(item: object) -> str | None:
    if isinstance(item, FunctionType):
        return item.__code__.co_filename
    if not isinstance(item, ModuleType):
        item = sys.modules.get((item if isinstance(item, type) else type(item)).__module__)
    file = vars(item).get("__file__") if isinstance(item, ModuleType) else None
    return file if isinstance(file, str) else None


def is_foreign(function: object) -> bool:
    file = _file_of(_unwrapped(function))
    return file is not None and not file.startswith(TORCH_FOLDER)


def _function_key(function: object) -> str:
    function = _unwrapped(function)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return digest(name, files_key(source_files([function])))
