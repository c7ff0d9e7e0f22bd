"""The check of a changed model against the model as it was: one set of weights, one form at a time, no optimizer."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from runner.accuracy.check import GRADIENT, Sketches, compare_sketches, is_sound
from runner.accuracy.fp64 import has_fp64
from runner.accuracy.samples import Sample, coarsest_format, device_of
from runner.accuracy.sketch import Sketch
from runner.accuracy.tolerances import CHECK_FACTOR, ROUNDING, Tolerance, default_tolerances
from runner.contents import tensors_by_path
from runner.dtypes import short_name
from runner.errors import describe, is_out_of_memory
from runner.optimize.recompute import recompute
from runner.results.records import Check
from runner.torch_private import options
from runner.undo import UndoLog
from runner.workloads.instance import Instance, named_loss_or_sum
from runner.workloads.saved_inputs import SavedInputs

JITTERED_RUNS = 4
MANTISSA_BITS = {"bf16": 7, "fp16": 10, "tf32": 10, "fp32": 23, "fp64": 52}
DISCRETE_CHOICES = ("topk", "argmax", "argmin", "argsort", "sort")

Form = Callable[[Instance], AbstractContextManager[Instance]]
"""Opens another form of an instance, on the same weights and inputs."""


def check_model(model: nn.Module, change: Callable[[Any, UndoLog], object], /, *args: Any, **kwargs: Any) -> Check:
    """Whether `change(model, undo)` keeps the outputs and gradients of this call. It is tried on a copy."""
    device = device_of([*model.parameters(), *Sample(args, kwargs).tensors().values()])
    trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
    autocast = Sample.as_called(args, kwargs).autocast

    def build() -> AbstractContextManager[Instance]:
        module, own_args, own_kwargs = copy.deepcopy((model, args, kwargs))
        instance = Instance(module, module, str(device), "backward" if trains else "forward", own_args, own_kwargs)
        return nullcontext(replace(instance, loss=named_loss_or_sum, autocast=autocast))

    @contextmanager
    def changed(instance: Instance) -> Iterator[Instance]:
        with UndoLog() as undo:
            change(instance.module, undo)
            yield instance

    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.autocast(device.type, enabled=False),
    ):
        return StepCheck(build).of(changed, changed)


@dataclass
class StepCheck:
    build: Callable[[], AbstractContextManager[Instance]]
    """Opens the reference afresh. The check spoils its tensors."""
    eager: Form = nullcontext
    """The form whose own error sets what is allowed."""
    factor: float = CHECK_FACTOR
    tolerances: Mapping[str, Tolerance] = field(default_factory=default_tolerances)
    recompute: bool = False
    """Whether the eager runs recompute each block, and a large loss, in the backward pass, to save memory."""

    def of(self, candidate: Form, recompiled: Form) -> Check:
        """`recompiled` stands in where the step draws random numbers. It must not have been compiled yet."""
        if check := self._of(candidate, fix_randomness=False):
            return check
        with UndoLog() as undo:
            options.write_where_present({"inductor.fallback_random": True}, undo)
            check = self._of(recompiled, fix_randomness=True)
        assert check
        check.differs_from_timed.append("dropout off, and random numbers drawn as eager draws them")
        return check

    def _of(self, candidate: Form, fix_randomness: bool) -> Check | None:
        with self._opened(candidate, fix_randomness) as (reference, observe):
            before = _random_state(reference)
            eager = observe(self.eager)
            is_random = before != _random_state(reference, reseed=False)
            if is_random and not fix_randomness:
                return None
            actual = observe(candidate)
            precision = coarsest_format(list(_state(reference).values()), reference.autocast)
            if precision in ("fp32", "tf32") and not has_fp64(reference.device):
                # A whole step is too large for the host. How far eager moves with the last bits stands for its error.
                moved = list(_jittered_runs(reference, partial(observe, self.eager), precision))
                check = compare_sketches(actual, moved, eager, self.factor, self.tolerances[precision].rtol)
                return replace(check, against="eager, as the device has no fp64", jittered_runs=len(moved))
            # Random numbers differ from one precision to another.
            truth, against = (None, "eager") if is_random else _in_higher_precision(reference, observe, precision)
        if truth and not is_sound(truth, eager):
            truth, against = None, f"eager, as {against} gives NaN or masks other elements"
        rtol = ROUNDING[precision] if truth else self.tolerances[precision].rtol
        check = compare_sketches(actual, [eager], truth or eager, self.factor, rtol)
        if check.passed is False and check.conclusive and truth:
            with self._opened(candidate, fix_randomness) as (reference, observe):
                run_eager = partial(observe, self.eager)
                jittered = list(_jittered_runs(reference, run_eager, precision)) if _chooses(run_eager) else []
            check = compare_sketches(actual, [eager, *jittered], truth, self.factor, rtol)
            check.jittered_runs = len(jittered)
        check.against = against
        return check

    @contextmanager
    def _opened(self, candidate: Form, evaluating: bool) -> Iterator[tuple[Instance, Callable[[Form], Sketches]]]:
        with self.build() as reference:
            if evaluating and isinstance(reference.module, nn.Module):
                reference.module.eval()
            # A step may change its inputs and buffers in place, and one with its own optimizer its weights too.
            trains = reference.runs_own_backward and reference.kind == "train"
            changing = [each for each in _state(reference).values() if trains or not isinstance(each, nn.Parameter)]
            saved = SavedInputs(changing, on_host=True)

            def observe(form: Form) -> Sketches:
                with form(reference) as instance, UndoLog() as undo:
                    undo.defer("the inputs", saved.restore)
                    if self.recompute and form is not candidate and instance.needs_gradients:
                        recompute(instance.module, undo)
                    return _observe(instance, undo)

            yield reference, observe


def _observe(instance: Instance, undo: UndoLog) -> Sketches:
    """Sketches of the outputs and gradients. Each gradient is dropped as soon as it is sketched."""
    found: dict[str, Sketch] = {}

    def keep_outputs(outputs: object) -> None:
        found.update({name: Sketch.of(tensor) for name, tensor in tensors_by_path(outputs, "output").items()})

    def keep_gradient(name: str, leaf: torch.Tensor) -> None:
        if leaf.grad is not None:
            found[name] += Sketch.of(leaf.grad)
            leaf.grad = None

    def copy_gradient(name: str, gradient: torch.Tensor) -> None:
        found[name] += Sketch.of(gradient)

    if instance.needs_gradients:
        names = {id(tensor): path for path, tensor in _state(instance).items()}
        for leaf in instance.leaves:
            name = GRADIENT + names[id(leaf)]
            found[name] = Sketch.zeros_like(leaf)
            if instance.runs_own_backward:  # Its optimizer needs them.
                hook = leaf.register_hook(partial(copy_gradient, name))
            else:
                hook = leaf.register_post_accumulate_grad_hook(partial(keep_gradient, name))
            undo.defer("a gradient hook", hook.remove)
    instance.reset()
    instance.evaluate(keep_outputs)
    return found


def _state(instance: Instance) -> dict[str, torch.Tensor]:
    parameters = dict(instance.module.named_parameters()) if isinstance(instance.module, nn.Module) else {}
    given = {"held": instance.held_inputs, "module": instance.module, "args": instance.args, **instance.kwargs}
    return tensors_by_path(given) | parameters


def _random_state(instance: Instance, reseed: bool = True) -> list[bytes]:
    if reseed:
        instance.reset()
    device = torch.device(instance.device)
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)]


def _in_higher_precision(
    reference: Instance, observe: Callable[[Form], Sketches], precision: str
) -> tuple[Sketches | None, str]:
    """Widens the instance's own tensors, so nothing can use it afterwards."""
    if precision == "fp64":
        return None, "eager"
    name, dtype = ("fp32", torch.float32) if precision in ("bf16", "fp16") else ("fp64", torch.float64)
    reference.autocast = None
    try:
        for tensor in _state(reference).values():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, dtype))
        return observe(nullcontext), name
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None, f"eager, as the workload does not run in {name} ({describe(error).partition(chr(10))[0]})"


class _ChoiceWatch(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", None) in DISCRETE_CHOICES
        return func(*args, **(kwargs or {}))


def _chooses(observe: Callable[[], Sketches]) -> bool:
    """As an expert router does. One rounding can send a token another way, and one eager run may be spared that."""
    watch = _ChoiceWatch()
    with watch:
        observe()
    return watch.seen


def _jittered_runs(reference: Instance, observe: Callable[[], Sketches], precision: str) -> Iterator[Sketches]:
    """Samples of eager's error. Each run has the last bit of some weights flipped, or with no weights, of inputs."""
    for seed in range(JITTERED_RUNS):
        _flip_last_bits(reference, precision, seed)
        yield observe()
        _flip_last_bits(reference, precision, seed)


def _flip_last_bits(instance: Instance, precision: str, seed: int) -> None:
    generator = torch.Generator(instance.device).manual_seed(seed)
    weights = instance.parameters()
    for tensor in weights or _state(instance).values():
        if (mantissa := MANTISSA_BITS.get(short_name(tensor.dtype))) and _is_plain(tensor):
            bits = tensor.data.view(getattr(torch, f"int{8 * tensor.element_size()}"))
            last_bit = 1 << max(0, mantissa - MANTISSA_BITS[precision])
            flips = torch.empty_like(bits).bernoulli_(0.125, generator=generator) * last_bit
            # An input may be a mask. Its 0, 1 and infinity have no bit of the mantissa set, and stay as they are.
            bits ^= flips if weights else flips * (bits & ((1 << mantissa) - 2 * last_bit) != 0)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether each element has memory of its own."""
    return tensor.layout == torch.strided and 0 not in tensor.stride()
