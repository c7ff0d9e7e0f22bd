"""The stage's work: count each case, on meta where that gives the whole answer."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from runner.errors import InputError, RunError, describe, is_out_of_memory
from runner.flops.catalog import BUILT_IN_HOOKS
from runner.flops.counter import count, counting, on_meta
from runner.flops.forms import combined, without_hardware
from runner.flops.hooks import hooks_installed, why_absent
from runner.flops.registry import names_an_operator, register_formula, with_backward
from runner.flops.work import GUESSES
from runner.pipeline import Case, Facts, Run, UndoLog
from runner.pipeline.case import PHASES_OF_FORM
from runner.profiles.recording import record_kernels
from runner.results.records import Count
from runner.stages.flops import FlopsStage
from runner.targets import load_module, load_target
from runner.workloads.counting import count_steady_step
from runner.workloads.inference import count_of_request

log = logging.getLogger(__name__)

MOST_FLOPS_TO_RECOUNT_ON_A_HOST = 10**11


def warm_up() -> None:
    for target in BUILT_IN_HOOKS:
        why_absent(target)


def count_cases(stage: FlopsStage, run: Run, folder: Path) -> Facts:
    with run.undo.scope() as undo:
        register_formulas(stage, run, undo)
        hooks = undo.enter(hooks_installed())
        facts = {"hooks": {"installed": list(hooks.installed), "skipped": dict(hooks.skipped)}}
        with counting():
            run.for_each_case(lambda case: _count_case(stage, run, case), bound_only_too=True)
        if stage.ranges:
            run.for_each_case(lambda case: _profile(run, case, folder / f"ranges_{run.cases.index(case)}.json"))
    return facts


def register_formulas(stage: FlopsStage, run: Run, undo: UndoLog) -> None:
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
    counts = [(_count(stage, run, replace(case, recipe=recipe)), times) for recipe, times in case.recipe.parts()]
    case.record.flops = count_of_request(counts) if len(counts) > 1 else counts[0][0]


def _count(stage: FlopsStage, run: Run, case: Case) -> Count:
    may_use_device = stage.where != "meta" and case.role != "bound_only"
    guessed: Count | None = None
    if stage.where != "device" or not may_use_device:
        try:
            with on_meta():
                guessed = _count_on("meta", case, needs_both_forms=may_use_device)
        except InputError:
            raise
        except Exception as error:
            if not may_use_device:
                raise RunError(f"It cannot be counted on meta. {describe(error)}") from error
            log.info("%s cannot be counted on meta, so it is counted on the device", case.name, exc_info=True)
        # On a device, a quantised model has the format that is timed, and may dequantise weights that it never uses.
        is_final = case.recipe.is_never_whole or case.recipe.quantisation or not may_use_device
        if guessed and (is_final or not _is_worth_a_real_step(guessed, case, run)):
            return guessed
    try:
        return _count_on(run.device.torch_device, case, needs_both_forms=False)
    except Exception as error:
        # The uncompiled step may not fit where the compiled one does.
        if not guessed or not (is_out_of_memory(error) or isinstance(error, RunError)):
            raise
        log.info("%s could not be counted on the device, so the count on meta stands", case.name, exc_info=True)
        return guessed


def _is_worth_a_real_step(counted: Count, case: Case, run: Run) -> bool:
    work = case.recipe.describe()
    # A decode step is built by filling its cache, token by token.
    steps = work.get("seq") or 1 if work.get("step") == "decode" else 1
    is_quick = run.device.is_accelerator or steps * counted.model <= MOST_FLOPS_TO_RECOUNT_ON_A_HOST
    return is_quick and any(note in GUESSES for note in counted.notes)


def _count_on(device: str, case: Case, needs_both_forms: bool) -> Count:
    with case.open(device, "reference") as reference:
        counted = count_steady_step(reference)
        if not any(phase in PHASES_OF_FORM["uncompiled"] for phase, _ in case.transforms):
            return counted
        try:
            with case.transformed(reference, "uncompiled") as uncompiled:
                return combined(counted, count_steady_step(uncompiled))
        except Exception as error:
            if needs_both_forms or isinstance(error, InputError) or device != "meta":
                raise
            return without_hardware(counted, f"only the reference runs on meta. {describe(error)}")


def _profile(run: Run, case: Case, trace: Path) -> None:
    with case.open(run.device.torch_device, "uncompiled") as instance:
        record_kernels(run.device, lambda: count(instance.evaluate), trace)
    if case.record.flops:
        case.record.flops.trace = trace.name
