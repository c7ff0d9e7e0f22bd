"""Checks a case's candidate: unsharded, and smaller where the check does not fit."""

import logging
import time
from dataclasses import replace
from functools import partial

from runner.errors import RunError, is_out_of_memory
from runner.optimize.check import StepCheck
from runner.optimize.compile.graphs import Compiler
from runner.optimize.compile.model import CompiledModel
from runner.pipeline import Case, Run, Transform, UndoLog
from runner.results.records import Check, Compilation
from runner.stages.compile import CompileStage
from runner.workloads.instance import Instance, sum_of_floating_outputs

# Above this peak memory, the eager runs recompute each block instead of keeping its activations.
RECOMPUTE_ABOVE_BYTES = 2 * 2**30

log = logging.getLogger(__name__)


def applying(compiled: CompiledModel) -> Transform:
    def transform(instance: Instance, undo: UndoLog) -> None:
        step = {
            "decodes": instance.prompt is not None,
            "only_loss_trains": instance.loss is not sum_of_floating_outputs,
        }
        instance.call = compiled.apply(instance.module, instance.call, undo, **step)

    return transform


def check_case(case: Case, settings: CompileStage, run: Run, compiler: Compiler | None, timed: Compilation) -> Check:
    """A candidate with no `compiler` has no code to compile again."""

    def recompiled(case: Case) -> Case:
        if compiler is None:
            return case
        why_whole = timed.why if timed.strategy == "whole" else None
        compiled = CompiledModel(compiler, why_whole or "", case=case.name, for_check=True)
        kept = [(phase, transform) for phase, transform in case.transforms if phase not in ("shard", "compile")]
        return replace(case, transforms=[*kept, ("compile", applying(compiled))])

    run.progress(f"{case.name}: checking against eager")
    run.device.empty_cache()
    run.device.reset_peak_memory()
    start, phases = time.perf_counter(), {phase for phase, _ in case.transforms}
    differences = {"sharding": "unsharded"} if "shard" in phases else {}
    if differences:
        work, case = case.recipe.describe(), case.for_one_device()
        if case.recipe.describe().get("layers") != work.get("layers"):
            differences["size"] = "only the first layers, as no rank holds the whole model"
    while True:
        step = StepCheck(
            partial(case.open, run.device.torch_device, "reference"),
            # Quantising is meant to lose precision, so eager's own error is then that of the quantised model.
            partial(case.transformed, form="uncompiled" if "quantise" in phases else "reference"),
            settings.check_factor,
            settings.tolerances,
            recompute=(timed.peak_memory or 0) > RECOMPUTE_ABOVE_BYTES,
        )
        variants = (recompiled(case) if differences else case, recompiled(case))
        try:
            check = step.of(*(partial(variant.transformed, form="candidate") for variant in variants))
            break
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.debug("The check of %s does not fit", case.name, exc_info=True)
        run.device.empty_cache()
        if not (smaller := case.recipe.smaller()):
            return Check(reason="the check does not fit in memory, and the workload cannot shrink")
        case = replace(case, recipe=smaller)
        differences["size"] = "a smaller size, as the check does not fit in memory at the full one"
    check.differs_from_timed[:0], check.work = differences.values(), case.recipe.describe()
    return replace(check, seconds=time.perf_counter() - start, peak_memory=run.device.peak_memory())


def require_passed(check: Check, case: Case, run: Run) -> None:
    if check.passed is None:
        log.warning("%s is unchecked: %s.", case.name, check.reason)
    if 2 * len(check.noisy) > (check.tensors or 0):
        counts = (len(check.noisy), check.tensors, case.name)
        log.warning("Eager's own error hides a wrong result in %d of the %d tensors of %s.", *counts)
    if not run.agree(check.passed is False):
        return
    if not check.conclusive:
        raise RunError(
            f"The compiled result cannot be checked: in eager mode, {check.reason}. "
            "Fix the workload or its inputs, or use a wider dtype."
        )
    raise RunError(
        f"The compiled result is wrong: {check.reason or 'another rank found it so'}. "
        "compile.debug=true names the first piece that differs."
    )
