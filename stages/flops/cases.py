"""The stage's work: count each case, on meta where that gives the whole answer."""

import logging
import time
from collections import Counter
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

import torch

from runner.devices.precision import uses_tf32
from runner.errors import InputError, RunError, describe, is_out_of_memory
from runner.pipeline import Case, Facts, Run, UndoLog
from runner.pipeline.case import PHASES_OF_FORM
from runner.pipeline.instance import Instance, tensors_in
from runner.stages.flops import FlopsStage
from runner.stages.flops.catalog import BUILT_IN_HOOKS
from runner.stages.flops.composites import chunked_losses
from runner.stages.flops.counter import count, counting, on_meta
from runner.stages.flops.hooks import hooks_installed, why_absent
from runner.stages.flops.registry import names_an_operator, register_formula, with_backward
from runner.stages.flops.tally import RESULTS, Count, OperatorCount, format_name
from runner.stages.flops.work import GUESSES
from runner.targets import load_module, load_target

log = logging.getLogger(__name__)

MOST_FLOPS_TO_RECOUNT_ON_A_HOST = 10**11
MOST_CALLS, SECONDS_FOR_MORE_CALLS, STEADY_WITHIN = 12, 0.2, 0.01
OPTIMIZER = "(optimizer)"
# Fused AdamW reads a weight, its gradient and two moments, and writes all but the gradient. The step has read the
# weight already, and a gradient could be used as it is made.
OPTIMIZER_PASSES, UNAVOIDABLE_OPTIMIZER_PASSES = 7, 5


def warm_up() -> None:
    chunked_losses()
    for target in BUILT_IN_HOOKS:
        why_absent(target)


def count_cases(stage: FlopsStage, run: Run, folder: Path) -> Facts:
    with run.undo.scope() as undo:
        _register(stage, run, undo)
        hooks = undo.enter(hooks_installed())
        facts = {"hooks": {"installed": list(hooks.installed), "skipped": dict(hooks.skipped)}}
        with counting():
            run.for_each_case(lambda case: _count_case(stage, run, case), bound_only_too=True)
        if stage.ranges:
            run.for_each_case(lambda case: _profile(run, case, folder / f"ranges_{run.cases.index(case)}.json"))
    return facts


def _register(stage: FlopsStage, run: Run, undo: UndoLog) -> None:
    for module in stage.modules:
        with run.importing(module):
            load_module(module)
    for hook in stage.hooks:
        with run.importing(hook.target):
            formula = load_target(hook.formula_target)
            if not names_an_operator(hook.target):
                load_target(hook.target)
        if names_an_operator(hook.target):
            namespace, _, name = hook.target.partition("::")
            if not hasattr(getattr(torch.ops, namespace), name.partition(".")[0]):
                raise InputError(f"No operator {hook.target} is registered. Name its module in flops.modules.")
        register_formula(hook.target, formula if hook.backward is None else with_backward(formula, hook.backward), undo)


def _count_case(stage: FlopsStage, run: Run, case: Case) -> None:
    may_use_device = stage.where != "meta" and case.role != "bound_only"
    guessed: Facts | None = None
    if stage.where != "device" or not may_use_device:
        try:
            with on_meta():
                case.facts["flops"] = guessed = _count_on("meta", case, needs_both_forms=may_use_device)
        except InputError:
            raise
        except Exception as error:
            if not may_use_device:
                raise RunError(f"It cannot be counted on meta. {describe(error)}") from error
            log.info("%s cannot be counted on meta, so it is counted on the device", case.name, exc_info=True)
        if guessed and not (may_use_device and _is_worth_a_real_step(guessed, run)):
            return
    try:
        case.facts["flops"] = _count_on(run.device.torch_device, case, needs_both_forms=False)
    except Exception as error:
        # The uncompiled step may not fit where the compiled one does.
        if not guessed or not (is_out_of_memory(error) or isinstance(error, RunError)):
            raise
        log.info("%s could not be counted on the device, so the count on meta stands", case.name, exc_info=True)


def _is_worth_a_real_step(counted: Facts, run: Run) -> bool:
    is_quick = run.device.is_accelerator or counted["model"] <= MOST_FLOPS_TO_RECOUNT_ON_A_HOST
    return is_quick and any(note in GUESSES for note in counted["notes"])


def _count_on(device: str, case: Case, needs_both_forms: bool) -> Facts:
    # We build a transformers model or an operator so that each call does the same work. A user's code may keep state.
    may_keep_state = case.recipe.describe().get("kind") not in ("hf", "operator")
    with case.open(device, "reference") as reference:
        counts = _count_calls(reference) if may_keep_state else [_count_step(reference)]
        model = candidate = counts[-1]
        changing = {"by_call": [each.model for each in counts] if _keeps_changing(counts) else None}
        notes = list(model.notes)
        if any(phase in PHASES_OF_FORM["uncompiled"] for phase, _ in case.transforms):
            try:
                with case.transformed(reference, "uncompiled") as uncompiled:
                    candidate = _count_calls(uncompiled)[-1] if may_keep_state else _count_step(uncompiled)
            except Exception as error:
                if needs_both_forms or isinstance(error, InputError) or device != "meta":
                    raise
                notes.append(f"Only the reference runs on meta. {describe(error)}")
                return _facts(model, None, device, notes) | changing
    return _facts(model, candidate, device, notes) | changing


def _count_calls(instance: Instance) -> list[Count]:
    """The first call may fill a cache or merge weights, so the last of these is the steady step."""
    counts: list[Count] = []
    until = time.monotonic() + SECONDS_FOR_MORE_CALLS
    while len(counts) < MOST_CALLS:
        counts.append(_count_step(instance))
        is_settled = len(counts) > 2 or (len(counts) == 2 and counts[0].model == counts[1].model)
        if is_settled and time.monotonic() > until:
            break
    return counts


def _keeps_changing(counts: list[Count]) -> bool:
    """Random routing may move the work a little. A cache that grows moves it one way, however slowly."""
    later = [each.model for each in counts[len(counts) // 2 :]]
    is_growing = len(later) > 1 and all(first < second for first, second in pairwise(later))
    return is_growing or max(later) > (1 + STEADY_WITHIN) * min(later)


def _count_step(instance: Instance) -> Count:
    gradients: list[torch.Tensor] = []

    def step() -> object:
        result = instance.evaluate()
        if instance.kind == "backward":
            gradients.extend(leaf.grad for leaf in instance.leaves if leaf.grad is not None)
        return [*tensors_in(result), *gradients]

    counted = count(step)
    if instance.adds_optimizer:
        # It holds no matrix work, and meta lacks the fused form that is timed.
        trained = sum(leaf.grad.nbytes for leaf in instance.leaves if leaf.grad is not None)
        moved, least = OPTIMIZER_PASSES * trained, UNAVOIDABLE_OPTIMIZER_PASSES * trained
        counted.by_operator[OPTIMIZER] = OperatorCount(1, bytes=moved, unavoidable_bytes=least)
        counted.bytes += moved
        counted.unavoidable_bytes += least
    if instance.autocast is not None and instance.device == "meta":
        counted = _fp32_as(format_name(instance.autocast), counted)
        if RESULTS in counted.by_operator and not instance.needs_gradients:
            saved = counted.by_operator[RESULTS].unavoidable_bytes // 2
            counted.by_operator[RESULTS].unavoidable_bytes -= saved
            counted.unavoidable_bytes -= saved
    return _fp32_as("tf32", counted) if uses_tf32(instance.device) else counted


def _fp32_as(name: str, counted: Count) -> Count:
    """Torch has no autocast on meta, and a tensor does not show that it is multiplied in TF32."""

    def renamed(shares: dict[str, int]) -> dict[str, int]:
        rest = Counter(shares)
        return dict(Counter({name: rest.pop("fp32", 0)}) + rest)

    return replace(counted, by_dtype=renamed(counted.by_dtype), hardware_by_dtype=renamed(counted.hardware_by_dtype))


def _facts(reference: Count, candidate: Count | None, device: str, notes: list[str]) -> Facts:
    """The work is the reference's. How much is done twice, and in which formats, is the candidate's."""
    facts = asdict(reference) | {"counted_on": torch.device(device).type, "notes": notes}
    without_hardware = {"hardware": None, "unused": None, "hardware_by_dtype": None, "by_phase": None}
    if candidate is None:
        return facts | without_hardware
    if candidate is reference:
        return facts
    known = {entry["op"] for entry in reference.uncounted}
    hidden = [entry for entry in candidate.uncounted if entry["op"] not in known]
    if (hidden or candidate.saw_raw_memory) and candidate.hardware < reference.model:
        names = ", ".join(entry["op"] for entry in hidden) or "code that works on raw memory"
        notes.append(f"Hardware FLOPs are unknown: the form that is timed calls {names}, with no FLOP formula.")
        return facts | without_hardware | {"hardware_uncounted": hidden}
    if candidate.model < reference.model and not (hidden or candidate.saw_raw_memory):
        # A stage has frozen weights or dropped layers. Work that is no longer done earns no credit.
        return _facts(candidate, candidate, device, list(candidate.notes))
    if hidden:
        names = ", ".join(entry["op"] for entry in hidden)
        notes.append(f"Hardware FLOPs are a lower bound: the form that is timed calls {names}, with no FLOP formula.")
    return facts | {
        "hardware": candidate.hardware,
        "unused": candidate.unused,
        "hardware_uncounted": hidden,
        "hardware_by_dtype": candidate.hardware_by_dtype,
        "by_phase": candidate.by_phase,
        "by_dtype": _scaled(candidate.by_dtype, reference.model) if candidate.model else reference.by_dtype,
        # A quantised form may read fewer bytes, and a bound must hold for both.
        "unavoidable_bytes": _least_bytes(reference, candidate),
    }


def _least_bytes(reference: Count, candidate: Count) -> int:
    is_quantised = candidate.by_dtype.keys() - reference.by_dtype.keys()
    return (
        min(reference.unavoidable_bytes, candidate.unavoidable_bytes) if is_quantised else reference.unavoidable_bytes
    )


def _scaled(shares: dict[str, int], total: int) -> dict[str, int]:
    whole = sum(shares.values())
    scaled = {name: share * total // whole for name, share in shares.items()}
    scaled[max(scaled, key=scaled.__getitem__)] += total - sum(scaled.values())
    return scaled


def _profile(run: Run, case: Case, trace: Path) -> None:
    with case.open(run.device.torch_device, "uncompiled") as instance:
        run.device.record_kernels(lambda: count(instance.evaluate), trace)
    case.facts["flops"]["trace"] = trace.name
