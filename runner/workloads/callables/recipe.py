"""The recipe of a user's own module or function."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from runner.devices.precision import matmul_precision, precision_switches, set_matmul_precision
from runner.errors import ImpossibleError, InputError, RunError
from runner.formats import RUNNABLE
from runner.tensors import bytes_of, tensors_in
from runner.torch_private import MissingNameError, needed_for
from runner.undo import UndoLog
from runner.workloads.blocks import checkpoint_blocks
from runner.workloads.callables.assembly import assemble, dtype_as_run
from runner.workloads.callables.earlier import Earlier
from runner.workloads.callables.holder import Held, find_held
from runner.workloads.callables.trial import Trial, try_step
from runner.workloads.instance import Instance, autocast_of
from runner.workloads.quantised import quantise_weights, require_inference
from runner.workloads.recipe import BuildOptions, Recipe
from runner.workloads.sizes import measure, require_room, size_outputs
from runner.workloads.training import SELECTIVE, Training

log = logging.getLogger(__name__)


@dataclass
class CallableRecipe(Recipe):
    user_build: Callable[..., Any]
    """`build(device, dtype, **arguments)` returns (module or function, inputs)."""
    name: str
    step: str = "forward"
    options: BuildOptions = field(default_factory=BuildOptions)
    arguments: dict[str, Any] = field(default_factory=dict)
    training: Training = field(default_factory=Training)

    def __post_init__(self) -> None:
        """It calls no step: what that needs may not be loaded yet."""
        self._trial: Trial | None = None
        self._dtype_name = self.options.dtype.name
        """As the workload runs, which may not be as asked."""
        self._own_precision: str | None = None
        """The matmul precision that the workload switches to."""
        self._built_on: set[str] = set()
        self._ran_on_meta = False
        try:
            self._study("meta", call_it=False)
        except InputError:
            raise
        except Exception:
            log.info("%s cannot be built on meta, so its size is not known yet", self.name, exc_info=True)

    def describe(self) -> dict[str, Any]:
        dtype = self._dtype_name
        if self._own_precision and dtype in ("fp32", "tf32"):
            dtype = "fp32" if self._own_precision == "highest" else "tf32"
        step = (self._trial and self._trial.own_step) or self.step
        known = {"kind": "callable", "model": self.name, "step": step, "dtype": dtype}
        known |= self.training.added_work() | self.options.description()
        return {**known, "arguments": self.arguments} if self.arguments else known

    def build(self, device: str, undo: UndoLog) -> Instance:
        require_room(self.size, device, self.options)
        if self._trial is None:
            self._study(device, call_it=True)
            gc.collect()  # The trial's model must be gone before the next is built.
        with nullcontext() if device in self._built_on else self.options.importing(self.name):
            function, inputs, held, preallocated = self._call_build(device, undo)
        instance = assemble(function, inputs, held, device, self.step, self._trial or Trial())
        undo.defer("changes to the inputs", instance.rewind)
        instance.autocast = autocast_of(self.options.dtype)
        instance.in_fp16 = self._dtype_name in ("fp16", "amp_fp16") or instance.autocast == torch.float16
        instance.seed, instance.preallocated_bytes = self.options.seed, preallocated
        self._set_training(instance)
        size_outputs(instance, self.size)
        self._ran_on_meta |= device == "meta" and self._trial is not None
        return instance

    def _set_training(self, instance: Instance) -> None:
        training, master_weights = self.training, self.options.dtype.master_weights
        if instance.runs_own_backward and (training.added_work() or master_weights):
            raise InputError(
                f"{self.name} runs its own backward pass, so we cannot add accumulation, clipping or master weights. "
                "Return its loss instead."
            )
        instance.accumulation, instance.clip_norm = training.accumulation, training.clip_norm
        instance.master_weights = master_weights
        if training.checkpointing:
            checkpoint_blocks(instance.module, selective=training.checkpointing == SELECTIVE)

    def _study(self, device: str, *, call_it: bool) -> None:
        """Learn the step's kind, loss, dtype and size from a build of its own, which the trial may spoil."""
        # What a library changes in the process, when `build` imports it or sets it up, is no leak of a stage's.
        with self.options.importing(self.name), UndoLog() as undo:
            function, inputs, held, _ = self._call_build(device, undo)
            instance = assemble(function, inputs, held, device, self.step, Trial())
            undo.defer("changes to the inputs", instance.rewind)
            trial = self._try(function, instance) if call_it else None
            if trial is None and device != "meta":
                trial = Trial()  # The step itself will show what is wrong.
            if trial and trial.own_step:
                instance.rewind()
                instance = assemble(function, inputs, held, device, self.step, trial)
            self._label(instance, trial)
            instance.master_weights = self.options.dtype.master_weights
            states = tensors_in([list(optimizer.state.values()) for optimizer in held.optimizers])
            if not any(map(torch.nn.parameter.is_lazy, instance.parameters())):
                self.size = measure(instance, bytes_of(states) if instance.runs_own_backward else 0)
            self._trial = trial

    def _call_build(self, device: str, undo: UndoLog) -> tuple[Callable[..., Any], Any, Held, int]:
        """The function, its inputs, what they hold, and the bytes of that which were there before."""
        target, options = self.name, self.options
        package = str(getattr(self.user_build, "__module__", "")).partition(".")[0]
        earlier = Earlier(self.user_build, package)
        if device == "meta" and earlier.has_weights:
            # `model.to(device)` would throw them away.
            raise RunError(f"{target} holds a model that was made at import, so it cannot be built on meta.")
        self._built_on.add(device)
        torch.manual_seed(options.seed)
        with self._following_precision(device):
            dtype = getattr(torch, options.dtype.weights)
            built = self.user_build(torch.device(device), dtype, **self.arguments)
        if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
            raise InputError(f"{target} must return (module or function, tuple of inputs).")
        function, inputs = built
        held = find_held(function, inputs, package)
        if stored := RUNNABLE.get(options.dtype.name):
            require_inference(f"dtype={stored.name}", self.step, options, "dtype=bf16")
            if earlier.has_weights:
                raise InputError(f"dtype={stored.name} would permanently change a model that {target} made at import.")
            models = held.models[0][1] if len(held.models) == 1 else nn.ModuleList(each for _, each in held.models)
            self.quantisation = quantise_weights(models, stored, device, options.convert)
        preallocated = earlier.protect(held, device, undo)
        self._require_on(device, [*held.all_weights(), *tensors_in(inputs)])
        return function, inputs, held, preallocated

    @contextmanager
    def _following_precision(self, device: str) -> Iterator[None]:
        """Where the workload sets a switch of TF32, the rest are set to agree, in every build from then on."""
        before, counted_as = precision_switches(), self.describe()["dtype"]
        try:
            yield
        finally:
            if precision_switches() != before:
                self._own_precision = matmul_precision(self.options.device.kind if self.options.device else device)
            if self._own_precision:
                set_matmul_precision(self._own_precision)
        if self._ran_on_meta and self.describe()["dtype"] != counted_as:
            raise InputError(
                f"{self.name} switches TF32 on the device but not on meta, where it was counted. "
                f"Set dtype={self.describe()['dtype']}."
            )

    def _require_on(self, device: str, tensors: list[torch.Tensor]) -> None:
        """Else work done on the CPU would be credited to the accelerator."""
        kind = device.partition(":")[0]
        if tensors and all(tensor.device.type != kind for tensor in tensors):
            message = f"{self.name} made its tensors on {tensors[0].device}. Use the `device` it is given."
            raise RunError(message) if kind == "meta" else InputError(message)

    def _try(self, function: Callable[..., Any], instance: Instance) -> Trial | None:
        def step() -> Any:
            instance.rewind()
            return function(*instance.args, **instance.kwargs)

        try:
            with needed_for("the trial call of a function"), self._following_precision(instance.device):
                return try_step(step, instance.leaves, with_gradients=instance.needs_gradients)
        except MissingNameError:
            raise  # A guess would give the step a wrong loss or label.
        except Exception:
            log.info("The trial call of %s on %s failed", self.name, instance.device, exc_info=True)
            return None

    def _label(self, instance: Instance, trial: Trial | None) -> None:
        target, asked = self.name, self.options.dtype
        self._dtype_name, uses_dtype = dtype_as_run(instance, trial or Trial(), asked)
        if trial and not uses_dtype and asked.explicit:
            raise ImpossibleError(
                f"{target} runs in {self._dtype_name}, though dtype={asked.name} was asked for. "
                f"Use the `dtype` that it is given, or set dtype={self._dtype_name}."
            )
        if trial and trial.has_hidden_weights and instance.adds_optimizer:
            raise InputError(
                f"The step of {target} uses weights that cannot be found before it runs, so we cannot train them. "
                "Make the model in `build`, and return it or use it in the function."
            )
