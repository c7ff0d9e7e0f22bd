"""The recipe of a user's own module or function."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from runner.devices.precision import matmul_precision, precision_switches, set_matmul_precision
from runner.errors import ImpossibleError, InputError, RunError
from runner.pipeline import Case, Facts, Run, UndoLog
from runner.results.records import StepRecord
from runner.stages.workload.callable import CallableWorkload
from runner.targets import load_target
from runner.tensors import bytes_of, tensors_in
from runner.workloads.assembly import assemble, dtype_as_run
from runner.workloads.blocks import checkpoint_blocks
from runner.workloads.earlier import Earlier
from runner.workloads.holder import Held, find_held
from runner.workloads.instance import Instance
from runner.workloads.sizes import measure, require_room, size_outputs
from runner.workloads.trial import Trial, try_step

log = logging.getLogger(__name__)


def make_case(workload: CallableWorkload, run: Run) -> Case:
    with run.importing(workload.target):
        build = load_target(workload.target)
        run.record_imported_sources()
        if not callable(build):
            raise InputError(f"workload.target={workload.target} is not a function.")
    # A switch that the target's file sets on import yields to the run's dtype.
    set_matmul_precision(run.settings.dtype.matmul_precision)
    recipe = CallableRecipe(workload, run, build, {"tokens": workload.tokens, "size": None})
    try:
        recipe.study("meta", call_it=False)
    except InputError:
        raise
    except Exception:
        log.info("%s cannot be built on meta, so its size is not known yet", workload.target, exc_info=True)
    return Case(workload.target.rpartition("/")[2], recipe, record=recipe.record, facts=recipe.facts)


@dataclass
class CallableRecipe:
    workload: CallableWorkload
    run: Run
    user_build: Callable[..., Any]
    facts: Facts
    """The case's. Its size is filled in by the first build that works."""
    record: StepRecord = field(default_factory=StepRecord)
    trial: Trial | None = None
    dtype_name: str | None = None
    """As the workload runs, which may not be as asked."""
    own_precision: str | None = None
    """The matmul precision that the workload switches to."""
    built_on: set[str] = field(default_factory=set)

    def describe(self) -> Facts:
        workload, dtype = self.workload, self.dtype_name or self.run.settings.dtype.name
        if self.own_precision and dtype in ("fp32", "tf32"):
            dtype = "fp32" if self.own_precision == "highest" else "tf32"
        step = (self.trial and self.trial.own_step) or workload.step
        known = {"kind": "callable", "model": workload.target, "step": step, "dtype": dtype}
        return {**known, "arguments": workload.arguments} if workload.arguments else known

    def smaller(self) -> None:
        return None

    def build(self, device: str, undo: UndoLog) -> Instance:
        if device != "meta" and self.facts["size"]:
            require_room(self.facts["size"], self.run.device.free_memory())
        if self.trial is None:
            self.study(device, call_it=True)
            gc.collect()  # The trial's model must be gone before the next is built.
        with nullcontext() if device in self.built_on else self.run.importing(self.workload.target):
            function, inputs, held, preallocated = self._call_build(device, undo)
        instance = assemble(function, inputs, held, device, self.workload.step, self.trial or Trial())
        undo.defer("changes to the inputs", instance.rewind)
        dtype = self.run.settings.dtype
        instance.autocast = getattr(torch, dtype.autocast) if dtype.autocast else None
        instance.in_fp16 = self.dtype_name in ("fp16", "amp_fp16") or dtype.autocast == "float16"
        instance.seed, instance.preallocated_bytes = self.run.settings.seed, preallocated
        if self.workload.checkpointing:
            checkpoint_blocks(instance.module)
        if device == "meta" and self.facts["size"]:
            size_outputs(instance, self.facts["size"])
        return instance

    def study(self, device: str, *, call_it: bool) -> None:
        """Learn the step's kind, loss, dtype and size from a build of its own, which the trial may spoil."""
        # What a library changes in the process, when `build` imports it or sets it up, is no leak of a stage's.
        with self.run.importing(self.workload.target), self.run.undo.scope() as undo:
            function, inputs, held, _ = self._call_build(device, undo)
            instance = assemble(function, inputs, held, device, self.workload.step, Trial())
            undo.defer("changes to the inputs", instance.rewind)
            trial = self._try(function, instance) if call_it else None
            if trial is None and device != "meta":
                trial = Trial()  # The step itself will show what is wrong.
            if trial and trial.own_step:
                instance.rewind()
                instance = assemble(function, inputs, held, device, self.workload.step, trial)
            self._label(instance, trial)
            states = tensors_in([list(optimizer.state.values()) for optimizer in held.optimizers])
            if not any(map(torch.nn.parameter.is_lazy, instance.parameters())):
                self.facts["size"] = measure(instance, bytes_of(states) if instance.runs_own_backward else 0)
            self.trial = trial

    def _call_build(self, device: str, undo: UndoLog) -> tuple[Callable[..., Any], Any, Held, int]:
        """The function, its inputs, what they hold, and the bytes of that which were there before."""
        target, settings = self.workload.target, self.run.settings
        package = str(getattr(self.user_build, "__module__", "")).partition(".")[0]
        earlier = Earlier(self.user_build, package)
        if device == "meta" and earlier.has_weights:
            # `model.to(device)` would throw them away.
            raise RunError(f"{target} holds a model that was made at import, so it cannot be built on meta.")
        self.built_on.add(device)
        torch.manual_seed(settings.seed)
        with self._following_precision():
            dtype = getattr(torch, settings.dtype.weights)
            built = self.user_build(torch.device(device), dtype, **self.workload.arguments)
        if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
            raise InputError(f"{target} must return (module or function, tuple of inputs).")
        function, inputs = built
        held = find_held(function, inputs, package)
        preallocated = earlier.protect(held, device, undo)
        self._require_on(device, [*held.all_weights(), *tensors_in(inputs)])
        return function, inputs, held, preallocated

    @contextmanager
    def _following_precision(self) -> Iterator[None]:
        """Where the workload sets a switch of TF32, the rest are set to agree, in every build from then on."""
        before, counted_as = precision_switches(), self.describe()["dtype"]
        try:
            yield
        finally:
            if precision_switches() != before:
                self.own_precision = matmul_precision(self.run.device.kind)
            if self.own_precision:
                set_matmul_precision(self.own_precision)
        if self.record.flops and self.describe()["dtype"] != counted_as:
            raise InputError(
                f"{self.workload.target} switches TF32 on the device but not on meta, where it was counted. "
                f"Set dtype={self.describe()['dtype']}."
            )

    def _require_on(self, device: str, tensors: list[torch.Tensor]) -> None:
        """Else work done on the CPU would be credited to the accelerator."""
        kind = device.partition(":")[0]
        if tensors and all(tensor.device.type != kind for tensor in tensors):
            message = f"{self.workload.target} made its tensors on {tensors[0].device}. Use the `device` it is given."
            raise RunError(message) if kind == "meta" else InputError(message)

    def _try(self, function: Callable[..., Any], instance: Instance) -> Trial | None:
        def step() -> Any:
            instance.rewind()
            return function(*instance.args, **instance.kwargs)

        try:
            with self._following_precision():
                return try_step(step, instance.leaves, with_gradients=instance.needs_gradients)
        except Exception:
            log.info("The trial call of %s on %s failed", self.workload.target, instance.device, exc_info=True)
            return None

    def _label(self, instance: Instance, trial: Trial | None) -> None:
        target, asked = self.workload.target, self.run.settings.dtype
        self.dtype_name, uses_dtype = dtype_as_run(instance, trial or Trial(), asked)
        if trial and not uses_dtype and asked.explicit:
            raise ImpossibleError(
                f"{target} runs in {self.dtype_name}, though dtype={asked.name} was asked for. "
                f"Use the `dtype` that it is given, or set dtype={self.dtype_name}."
            )
        if trial and trial.has_hidden_weights and instance.adds_optimizer:
            raise InputError(
                f"The step of {target} uses weights that cannot be found before it runs, so we cannot train them. "
                "Make the model in `build`, and return it or use it in the function."
            )
