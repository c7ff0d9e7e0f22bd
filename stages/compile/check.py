"""The check of a compiled case against eager: one set of weights, one form at a time, and no optimizer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from runner.accuracy.sketch import Sketch
from runner.accuracy.verdict import GRADIENT, ROUNDING, Results, is_sound, judge
from runner.contents import tensors_by_path
from runner.devices.dtypes import short_name
from runner.errors import describe, is_out_of_memory
from runner.optimize.compile.debugging import coarsest_precision
from runner.optimize.compile.regions import plan_regions
from runner.pipeline import Case, Facts, Run, Transform, UndoLog
from runner.pipeline.case import Form
from runner.stages.compile import CompileStage
from runner.torch_private import compiler as internals
from runner.workloads.instance import Instance

# Above this peak, the eager runs recompute each block in the backward pass instead of keeping its activations.
RECOMPUTE_ABOVE_BYTES = 2 * 2**30
JITTERED_RUNS = 4
MANTISSA_BITS = {"bf16": 7, "fp16": 10, "tf32": 10, "fp32": 23, "fp64": 52}
DISCRETE_CHOICES = ("topk", "argmax", "argmin", "argsort", "sort")

log = logging.getLogger(__name__)


class _DrawsRandomNumbersError(Exception):
    pass


class Check:
    def __init__(self, settings: CompileStage, run: Run, another_compile: Callable[[], Transform]) -> None:
        self._settings, self._run, self._another_compile = settings, run, another_compile
        self._device = run.device.torch_device
        self._recompute = False

    def __call__(self, case: Case, peak: int | None) -> Facts:
        """`peak` is the memory that the compiled step took."""
        self._recompute = (peak or 0) > RECOMPUTE_ABOVE_BYTES
        differences: dict[str, str] = {}
        if any(phase == "shard" for phase, _ in case.transforms):
            case = _without(case, "shard")
            differences["sharding"] = "unsharded"
        while True:
            try:
                verdict = self._check_variant(case, differences)
                return verdict | {"differs_from_timed": list(differences.values()), "work": case.recipe.describe()}
            except _DrawsRandomNumbersError:
                differences["random"] = "dropout off, and random numbers drawn as eager draws them"
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                log.debug("The check of %s does not fit", case.name, exc_info=True)
            self._run.device.empty_cache()
            smaller = case.recipe.smaller()
            if smaller is None:
                return {"passed": None, "reason": "the check does not fit in memory, and the workload cannot shrink"}
            case = replace(case, recipe=smaller)
            differences["size"] = "a smaller size, as the check does not fit in memory at the full one"

    def _check_variant(self, case: Case, differences: dict[str, str]) -> Facts:
        if not differences:
            return self._check(case, fix_randomness=False)
        fix_randomness = "random" in differences
        variant = _without(case, "compile")
        variant.add_transform("compile", self._another_compile())
        with internals.inductor_config.patch({"fallback_random": True} if fix_randomness else {}):
            return self._check(variant, fix_randomness)

    def _check(self, case: Case, fix_randomness: bool) -> Facts:
        # Quantising is meant to lose precision, so eager's own error is then that of the quantised model.
        eager_form: Form = "uncompiled" if any(phase == "quantise" for phase, _ in case.transforms) else "reference"
        with self._opened(case, fix_randomness) as (reference, observe):
            before = _random_state(reference)
            eager = observe(eager_form)
            is_random = before != _random_state(reference, reseed=False)
            if is_random and not fix_randomness:
                raise _DrawsRandomNumbersError
            compiled = observe("candidate")
            precision = coarsest_precision(list(_state(reference).values()), reference.autocast)
            # Random numbers differ from one precision to another.
            truth, against = (None, "eager") if is_random else _in_higher_precision(reference, observe, precision)
        if truth and not is_sound(truth, eager):
            truth, against = None, f"eager, as {against} gives NaN or masks other elements"
        floor = ROUNDING[precision] if truth else self._settings.tolerances[precision].rtol
        verdict = judge(compiled, [eager], truth or eager, self._settings.check_factor, floor)
        if verdict["passed"] is False and verdict["conclusive"] and truth:
            with self._opened(case, fix_randomness) as (reference, observe):
                jittered = list(_jittered_runs(reference, partial(observe, eager_form), precision))
            if jittered:
                verdict = judge(compiled, [eager, *jittered], truth, self._settings.check_factor, floor)
                verdict["jittered_runs"] = len(jittered)
        return verdict | {"against": against}

    @contextmanager
    def _opened(self, case: Case, evaluating: bool) -> Iterator[tuple[Instance, Callable[[Form], Results]]]:
        with case.open(self._device, "reference") as reference:
            if evaluating and isinstance(reference.module, nn.Module):
                reference.module.eval()
            restore = _remember_inputs(reference)

            def observe(form: Form) -> Results:
                restore()
                with case.transformed(reference, form) as instance, case.undo.scope() as undo:
                    if self._recompute and form != "candidate" and instance.needs_gradients:
                        _recompute_blocks(instance, undo)
                    return _observe(instance, undo)

            yield reference, observe


def _without(case: Case, unwanted: str) -> Case:
    return replace(case, transforms=[(phase, transform) for phase, transform in case.transforms if phase != unwanted])


def _observe(instance: Instance, undo: UndoLog) -> Results:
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


def _remember_inputs(instance: Instance) -> Callable[[], None]:
    """A step may change its inputs and buffers in place, and every form must start from the same ones."""
    # A step with its own optimizer changes its weights too, and a fused one leaves their versions alone.
    trains = instance.runs_own_backward and instance.kind == "train"
    tensors = [tensor for tensor in _state(instance).values() if trains or not isinstance(tensor, nn.Parameter)]
    saved = [(tensor, tensor.detach().to("cpu", copy=True), internals.version_of(tensor)) for tensor in tensors]

    def restore() -> None:
        with torch.no_grad():
            for tensor, original, version in saved:
                if internals.version_of(tensor) != version or (trains and tensor.requires_grad):
                    tensor.copy_(original)

    return restore


def _recompute_blocks(instance: Instance, undo: UndoLog) -> None:
    def recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    plan = plan_regions(instance.module)
    if plan and isinstance(instance.module, nn.Module):
        for block in (instance.module.get_submodule(path) for paths in plan.regions for path in paths):
            undo.set_attribute(block, "forward", partial(recomputed, block.forward))


def _random_state(instance: Instance, reseed: bool = True) -> list[bytes]:
    if reseed:
        instance.reset()
    device = torch.device(instance.device)
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)]


def _in_higher_precision(
    reference: Instance, observe: Callable[[Form], Results], precision: str
) -> tuple[Results | None, str]:
    """Widens the instance's own tensors, so nothing can use it afterwards."""
    if precision == "fp64":
        return None, "eager"
    name, dtype = ("fp32", torch.float32) if precision in ("bf16", "fp16") else ("fp64", torch.float64)
    reference.autocast = None
    try:
        for tensor in _state(reference).values():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, dtype))
        return observe("reference"), name
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None, f"eager, as the workload does not run in {name} ({describe(error).partition(chr(10))[0]})"


class _ChoiceWatch(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", None) in DISCRETE_CHOICES
        return func(*args, **(kwargs or {}))


def _jittered_runs(reference: Instance, observe: Callable[[], Results], precision: str) -> Iterator[Results]:
    """More samples of eager's error, for a model that makes discrete choices, as an expert router does.

    One rounding can send a token another way, and a single eager run may have been spared that. Each run here has the
    last bit of some weights flipped.
    """
    with _ChoiceWatch() as watch:
        observe()
    for seed in range(JITTERED_RUNS if watch.seen else 0):
        _flip_last_bits(reference, precision, seed)
        yield observe()
        _flip_last_bits(reference, precision, seed)


def _flip_last_bits(instance: Instance, precision: str, seed: int) -> None:
    generator = torch.Generator(instance.device).manual_seed(seed)
    for weight in instance.parameters():
        if weight.is_floating_point():
            bits = weight.data.view(getattr(torch, f"int{8 * weight.element_size()}"))
            spare_bits = max(0, MANTISSA_BITS[short_name(weight.dtype)] - MANTISSA_BITS[precision])
            bits ^= torch.empty_like(bits).bernoulli_(0.125, generator=generator) << spare_bits
