"""One run of the stage: load, register, check, and add the swaps to every case."""

import hashlib
import inspect
import json
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import runner
from runner.accuracy.calls import Sample, check
from runner.caches import keep_newest_files, users_cache_folder
from runner.errors import InputError, describe, unknown
from runner.optimize.declaration import NAMESPACE, Declaration, Example, register
from runner.optimize.swaps import AtenSwap, Swap, modules_of
from runner.pipeline import Case, Facts, Run
from runner.results.provenance import digest_of_all
from runner.results.store import write_json
from runner.stages.custom_ops import CustomOpsStage, loading, targets
from runner.stages.custom_ops.loading import LoadedOp
from runner.stages.custom_ops.namespace import ops
from runner.stages.custom_ops.probe import first_calls
from runner.stages.custom_ops.providers import Provider
from runner.stages.custom_ops.requests import ModuleRequest
from runner.stages.custom_ops.witness import USER, Witness
from runner.torch_private import operators as internals

MOST_REMEMBERED_CHECKS = 1_000


class Session:
    def __init__(self, settings: CustomOpsStage, run: Run) -> None:
        self.settings, self.run = settings, run
        self._ops: dict[str, LoadedOp] = {}
        self._users_ops: list[LoadedOp] = []
        self._checks: dict[str, Facts] = {}
        self._registered: list[Declaration] = []
        self._modules: list[Facts] = []

    def prepare(self) -> Facts:
        settings = self.settings
        for request in settings.module_requests():
            self.load(request)
        for swap in settings.swap_requests():
            if swap.op not in self._ops:
                raise InputError(f"{unknown('op', swap.op, self._ops)} Ops come from custom_ops.modules.")
        for name, op in self._ops.items():
            if op.declaration and op.declaration.example and op.declaration.kernel_for(self.run.device.kind):
                self.check_on(name, op.declaration.example)
        self._users_ops = list(self._ops.values())
        providers = [import_module(f"{__package__}.providers.{name}").provide(self) for name in settings.providers]
        self.run.code_keys["custom_ops"] = repr(
            (settings.swaps, settings.providers, settings.fuse_from, _own_source_key())
        )
        self.run.for_each_case(partial(self._prepare_case, providers))
        listed = [{"name": name, "module": op.module, "check": self._verdict(op)} for name, op in self._ops.items()]
        return {"ops": listed, "modules": self._modules}

    def load(self, request: ModuleRequest) -> None:
        try:
            with self.run.importing(request.name):
                module = loading.import_request(request)
        except InputError as error:
            if not request.optional:
                raise
            self._modules.append({"name": request.name, "loaded": False, "error": describe(error)})
            return
        self._modules.append({"name": request.name, "loaded": True, "error": None})
        declarations = loading.declarations_in(module)
        for declared in declarations:
            if declared not in self._registered:
                register(declared, self.run.undo)
                self._registered.append(declared)
        for op in loading.ops_of(module, request):
            if (other := self._ops.get(op.name)) and other.call is not op.call:
                raise InputError(
                    f"Both {other.module} and {op.module} have an op named '{op.name}'. Rename one in "
                    f"custom_ops.modules: {{name: {op.module}, rename: {{{op.name}: another_name}}}}."
                )
            self._ops[op.name] = op
            self.run.undo.set_attribute(ops, op.name, op.call)
        source_key = self.run.code_keys[f"custom_ops {request.name}"] = _source_key(module, declarations)
        if request.name.startswith((f"{__package__}.", "runner.optimize.")):
            # Our own ops read only their arguments. Keyed by name, an op may have its traced backward cached.
            self.run.code_keys |= {f"{NAMESPACE}::{declared.name}": source_key for declared in declarations}

    def check_on(self, name: str, example: Example, remember: bool = False) -> None:
        """`remember` is for our own ops, all of whose source is known: one pass serves every later run like this."""
        if not self.settings.check or name in self._checks:
            return
        record = self._record_of(name) if remember else None
        if record:
            with suppress(OSError, ValueError, TypeError):
                self._checks[name] = json.loads(record.read_text()) | {"remembered": True}
                record.touch()
                return
        dtype = self.run.settings.dtype
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            arguments = example(self.run.device.torch_device, getattr(torch, dtype.autocast or dtype.weights))
        self._check_op(self._ops[name], Sample(arguments))
        if record:
            with suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                write_json(record, self._checks[name])
                keep_newest_files(record.parent, MOST_REMEMBERED_CHECKS)

    def _record_of(self, name: str) -> Path:
        run, versions = self.run, (runner.__version__, torch.__version__, import_module("triton").__version__)
        key = repr((name, _own_source_key(), run.settings.dtype, run.device.name, self.settings.check_factor, versions))
        return users_cache_folder() / "checked_ops" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

    def _check_op(self, op: LoadedOp, sample: Sample) -> None:
        factor, what = self.settings.check_factor, f"Op {op.name}"
        if op.reference:
            self._checks[op.name] = check(what, op.call, op.reference, sample, factor, "its reference")
        if op.graph_form:
            against = "its reference" if op.reference else "its direct form"
            baseline = op.reference or op.call
            verdict = check(f"The graph form of op {op.name}", op.graph_form, baseline, sample, factor, against)
            self._checks[op.name] = verdict

    def _verdict(self, op: LoadedOp) -> Facts:
        declared = op.declaration
        if not self.settings.check:
            reason = "custom_ops.check is off"
        elif not (op.reference or op.graph_form):
            reason = "it has no reference and only one form"
        elif declared and not declared.kernel_for(self.run.device.kind):
            reason = f"it has no kernel for {self.run.device.kind}, where its reference runs"
        else:
            reason = "the step does not call it"
        return self._checks.get(op.name, {"passed": None, "reason": f"unchecked: {reason}"})

    def _prepare_case(self, providers: list[Provider], case: Case) -> None:
        witness = Witness(case)
        swaps = self._requested_swaps(case)
        for swap in swaps:
            witness.expect(swap.target, swap.op, USER, swap.entries)
            case.add_transform("swap", swap.install)
        unchecked = [op.name for op in self._users_ops if self._needs_a_call(op)]
        if swaps or unchecked:
            self.check_in_step(case, witness, swaps, unchecked)
        active = [provider.prepare(case, witness, swaps) for provider in providers]
        if swaps or any(active):
            case.add_transform("compile", witness.watch)

    def _needs_a_call(self, op: LoadedOp) -> bool:
        declared = op.declaration
        runs_here = declared is None or (declared.kernel_for(self.run.device.kind) and not declared.example)
        return bool(self.settings.check and runs_here and (op.reference or op.graph_form))

    def _requested_swaps(self, case: Case) -> list[Swap]:
        requests = self.settings.swap_requests()
        if not requests:
            return []
        with case.open(self.run.device.torch_device, "reference") as instance, self.run.importing("swap targets"):
            swaps = [targets.resolve(each, self._ops[each.op].call, modules_of(instance)) for each in requests]
            if any(isinstance(swap, AtenSwap) for swap in swaps):
                internals.inductor_tables()
        return swaps

    def check_in_step(self, case: Case, witness: Witness, swaps: list[Swap], op_names: list[str]) -> None:
        """Check ops, and swaps against their targets, on the arguments that the case's step gives them."""
        calls = first_calls(case, self.run.device.torch_device, op_names, swaps)
        for key, (original, sample) in calls.items():
            if isinstance(key, str):
                self._check_op(self._ops[key], sample)
                continue
            witness.reached_in_eager.add(key.target)
            if self.settings.check:
                replacement = partial(_call_in_force, key)
                verdict = check(f"Op {key.op}", replacement, original, sample, self.settings.check_factor, key.target)
                self._checks.setdefault(key.op, verdict)


def _call_in_force(swap: Swap, *args: Any, **kwargs: Any) -> Any:
    with swap.in_force():
        return swap.replacement(*args, **kwargs)


def _source_key(module: ModuleType, declarations: list[Declaration]) -> str:
    """torch's caches know an op by its name alone, and would go on serving its old gradient."""
    parts = [part for declared in declarations for part in declared.parts if inspect.isfunction(part)]
    files = {getattr(module, "__file__", None), *(part.__code__.co_filename for part in parts)}
    return digest_of_all(Path(file) for file in files if file)


def _own_source_key() -> str:
    return digest_of_all(Path(runner.__file__).with_name("optimize").rglob("*.py"))
