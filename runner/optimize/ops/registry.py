"""The ops that are loaded: registered with torch, keyed for its caches, and checked."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import torch

import runner
from runner.accuracy.calls import check_op
from runner.accuracy.samples import Sample
from runner.accuracy.tolerances import CHECK_FACTOR
from runner.caches import keep_newest_files, users_cache_folder
from runner.devices.base import Device
from runner.dtypes import DType
from runner.errors import InputError
from runner.optimize.compile.keys import digest
from runner.optimize.first_use import rehearse
from runner.optimize.kernels.ahead import awaiting_builds, builds_ahead
from runner.optimize.ops import loading
from runner.optimize.ops.declaration import NAMESPACE, Example, register
from runner.optimize.ops.loading import LoadedOp
from runner.optimize.ops.namespace import Namespace
from runner.optimize.ops.probe import Calls
from runner.optimize.ops.requests import ModuleRequest
from runner.optimize.ops.swaps import Swap
from runner.results.provenance import digest_of_all
from runner.results.records import Check
from runner.results.store import write_json
from runner.undo import UndoLog

MOST_REMEMBERED_CHECKS = 1_000
OWN_PACKAGES = ("optimize", "accuracy", "torch_private")


@dataclass
class Registry:
    device: Device
    dtype: DType
    undo: UndoLog
    factor: float | None = CHECK_FACTOR
    """How many times the reference's own error an op may have. None checks nothing."""
    importing: Callable[[str], AbstractContextManager[object]] = nullcontext
    code_keys: dict[str, str] = field(default_factory=dict)
    """Gets digests of the ops' source. torch's caches know an op by name alone, and would serve an old gradient."""
    namespace: Namespace = field(default_factory=Namespace)
    """Gets each op by its name."""
    loaded: dict[str, LoadedOp] = field(default_factory=dict)
    checks: dict[str, Check] = field(default_factory=dict)
    modules: list[dict[str, object]] = field(default_factory=list)

    def load(self, request: ModuleRequest) -> None:
        try:
            with self.importing(request.name):
                module = loading.import_request(request)
        except InputError as error:
            if not request.optional:
                raise
            self.modules.append({"name": request.name, "loaded": False, "error": str(error)})
            return
        self.modules.append({"name": request.name, "loaded": True, "error": None})
        declarations = loading.declarations_in(module)
        for declared in declarations:
            register(declared, self.undo)
        for op in loading.ops_of(module, request):
            if (other := self.loaded.get(op.name)) and other.call is not op.call:
                raise InputError(
                    f"Both {other.module} and {op.module} have an op named '{op.name}'. Rename one in "
                    f"custom_ops.modules: {{name: {op.module}, rename: {{{op.name}: another_name}}}}."
                )
            self.loaded[op.name] = op
            self.undo.set_attribute(self.namespace, op.name, op.call)
        parts = [part for declared in declarations for part in declared.parts if inspect.isfunction(part)]
        files = {getattr(module, "__file__", None), *(part.__code__.co_filename for part in parts)}
        key = self.code_keys[f"custom_ops {request.name}"] = digest_of_all(Path(file) for file in files if file)
        if request.name.startswith("runner.optimize."):
            # Our own ops read only their arguments. Keyed by name, an op may have its traced backward cached.
            self.code_keys |= {f"{NAMESPACE}::{declared.name}": key for declared in declarations}

    def load_own(self, module: str) -> None:
        if not any(entry["name"] == module for entry in self.modules):
            self.load(ModuleRequest(module))

    def check_examples(self) -> list[str]:
        """Gives the names of the other ops that can be checked. They need a call from the step."""
        here = [op for op in self.loaded.values() if self.factor and not self._why_unchecked(op)]
        examples = {op.name: op.declaration.example for op in here if op.declaration and op.declaration.example}
        for name, example in examples.items():
            self.check_on(name, example)
        return [op.name for op in here if op.name not in examples]

    def check_own(self, examples: Mapping[str, Example]) -> None:
        """Of our own ops, whose kernels can be built side by side."""
        examples = {name: example for name, example in examples.items() if self.factor and name not in self.checks}
        for name, example in examples.items() if builds_ahead(torch.device(self.device.torch_device)) else ():
            with torch.enable_grad():
                rehearse(self.loaded[name].call, self._sample_of(example))
        with awaiting_builds():
            for name, example in examples.items():
                self.check_on(name, example, remember=True)

    def check_on(self, name: str, example: Example, remember: bool = False) -> None:
        """`remember` is for our own ops, all of whose source is known: one pass serves every later run like this."""
        if not self.factor or name in self.checks:
            return
        record, call = self._record_of(name) if remember else None, self.loaded[name].call
        if record:
            with suppress(OSError, msgspec.DecodeError):
                self.checks[name] = replace(msgspec.json.decode(record.read_bytes(), type=Check), remembered=True)
                record.touch()
        if name in self.checks:
            if self.device.is_accelerator:
                # Load the kernels from the cache in which the check left them. The compile stage uses another.
                with torch.enable_grad():
                    self._sample_of(example).copied().observe(call, torch.Tensor.detach)
            return
        self.check_calls({name: (call, self._sample_of(example))})
        if record:
            with suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                write_json(record, msgspec.to_builtins(self.checks[name]))
                keep_newest_files(record.parent, MOST_REMEMBERED_CHECKS)

    def _sample_of(self, example: Example) -> Sample:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return Sample(example(self.device.torch_device, getattr(torch, self.dtype.autocast or self.dtype.weights)))

    def check_calls(self, calls: Calls) -> None:
        """Ops against their references, and swaps against their targets. A wrong one raises `RunError`."""
        assert self.factor
        for key, (original, sample) in calls.items():
            check = partial(check_op, sample=sample, factor=self.factor)
            if isinstance(key, Swap):
                found = check(f"Op {key.op}", partial(_call_in_force, key), original, against=key.target)
                self.checks.setdefault(key.op, found)
                continue
            op = self.loaded[key]
            if op.reference:
                self.checks[key] = check(f"Op {key}", op.call, op.reference, against="its reference")
            if op.graph_form:
                what, against = f"The graph form of op {key}", "its reference" if op.reference else "its direct form"
                self.checks[key] = check(what, op.graph_form, op.reference or op.call, against=against)

    def check_of(self, op: LoadedOp) -> Check:
        reason = self._why_unchecked(op) if self.factor else "custom_ops.check is off"
        return self.checks.get(op.name) or Check(reason=f"unchecked: {reason or 'the step does not call it'}")

    def _why_unchecked(self, op: LoadedOp) -> str | None:
        if not (op.reference or op.graph_form):
            return "it has no reference and only one form"
        if op.declaration and not op.declaration.kernel_for(self.device.kind):
            return f"it has no kernel for {self.device.kind}, where its reference runs"
        return None

    def _record_of(self, name: str) -> Path:
        versions = (runner.__version__, torch.__version__, import_module("triton").__version__)
        key = digest(name, own_source_key(), self.dtype, self.device.name, self.factor, versions)
        return users_cache_folder() / "checked_ops" / f"{key}.json"


def _call_in_force(swap: Swap, *args: Any, **kwargs: Any) -> Any:
    with swap.in_force():
        return swap.replacement(*args, **kwargs)


def own_source_key() -> str:
    """Of our kernels, and of all that installs and checks them."""
    return digest_of_all(file for name in OWN_PACKAGES for file in Path(runner.__file__).with_name(name).rglob("*.py"))
