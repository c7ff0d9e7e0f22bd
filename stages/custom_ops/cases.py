"""Loads the ops, and adds the swaps to each case."""

import logging
from dataclasses import replace
from functools import partial
from importlib import import_module

import msgspec

from runner.errors import InputError, is_out_of_memory, unknown
from runner.optimize.ops.probe import first_calls
from runner.optimize.ops.registry import Registry, own_source_key
from runner.optimize.ops.swaps import Swap
from runner.optimize.ops.targets import resolve
from runner.optimize.ops.witness import USER, Witness
from runner.optimize.providers import Workload
from runner.optimize.providers.fused import why_no_kernels
from runner.pipeline import Case, Facts, Run
from runner.stages.custom_ops import CustomOpsStage, ops

log = logging.getLogger(__name__)


def prepare_cases(settings: CustomOpsStage, run: Run) -> Facts:
    factor = settings.check_factor if settings.check else None
    registry = Registry(run.device, run.settings.dtype, run.undo, factor, run.importing, run.code_keys, ops)
    for request in settings.module_requests():
        registry.load(request)
    for swap in settings.swap_requests():
        if swap.op not in registry.loaded:
            raise InputError(f"{unknown('op', swap.op, registry.loaded)} Ops come from custom_ops.modules.")
    chosen = (settings.swaps, settings.providers, settings.fuse_from, settings.graphs)
    run.code_keys["custom_ops"] = repr((*chosen, own_source_key()))
    run.for_each_case(partial(_prepare_case, settings, registry, registry.check_examples()))
    is_one_chip = run.device.is_accelerator and run.settings.distributed.strategy == "none"
    if settings.shrink_without_triton and is_one_chip and (reason := why_no_kernels(registry)):
        run.for_each_case(partial(_shrink_to_fit, run, reason))
    listed = [{"name": op.name, "module": op.module, "check": registry.check_of(op)} for op in registry.loaded.values()]
    return {"ops": msgspec.to_builtins(listed), "modules": registry.modules}


def _prepare_case(settings: CustomOpsStage, registry: Registry, ops_to_check: list[str], case: Case) -> None:
    witness, swaps = Witness(case.record.swaps, case.record.not_swapped), []
    if requests := settings.swap_requests():
        where = "meta" if case.recipe.is_never_whole else registry.device.torch_device
        with case.open(where, "reference") as instance, registry.importing("swap targets"):
            swaps = [resolve(request, registry.loaded[request.op].call, instance.module) for request in requests]
    for swap in swaps:
        witness.expect(swap.target, swap.op, USER, swap.entries)
        case.add_transform("swap", swap.install)
    _check_in_step(case, registry, ops_to_check, swaps)
    workload = Workload(
        case.name,
        open=lambda device: (case if device == "meta" else case.for_one_device()).open(device, "uncompiled"),
        add=partial(case.add_transform, "swap"),
        check_in_step=partial(_check_in_step, case, registry, []),
        witness=witness,
        requested=swaps,
        fuse_from=settings.fuse_from,
        why_no_layers=_why_no_layers(case),
        splits_matrices=bool(case.record.layout and case.record.layout.tensor > 1),
        graphs=settings.graphs and not case.record.layout,
    )
    for name in settings.providers:
        import_module(f"runner.optimize.providers.{name}").provide(registry, workload)
    if witness.swaps:
        # Only the candidate has this phase, and it is the form that is timed.
        case.add_transform("compile", lambda instance, _: instance.around_step.insert(0, witness.step))


def _check_in_step(case: Case, registry: Registry, op_names: list[str], swaps: list[Swap]) -> None:
    """On the arguments that the case's step gives them, at a smaller size if need be."""
    case = case.for_one_device() if op_names or swaps else case
    while registry.factor and (op_names or swaps):
        try:
            with case.open(registry.device.torch_device, "reference") as instance:
                calls = first_calls(instance, op_names, swaps)
        except Exception as error:
            if not (is_out_of_memory(error) and (smaller := case.recipe.smaller())):
                raise
            case = replace(case, recipe=smaller)
        else:
            return registry.check_calls(calls)
    return None


def _shrink_to_fit(run: Run, reason: str, case: Case) -> None:
    """The batch alone, so that the model stays what it is. The case's `work` and `tokens` follow."""
    asked = case.recipe.describe().get("batch", 1)
    while case.recipe.describe().get("batch", 1) > 1 and not _fits(case, run) and (smaller := case.recipe.smaller()):
        case.recipe, case.record.tokens = smaller, smaller.tokens
        run.device.empty_cache()
    if (batch := case.recipe.describe().get("batch", 1)) != asked:
        log.warning(
            "%s has a batch of %d, since %d does not fit without fused kernels: %s.", case.name, batch, asked, reason
        )


def _fits(case: Case, run: Run) -> bool:
    try:
        with case.open(run.device.torch_device, "uncompiled") as instance:
            for _ in range(2):  # The second step holds the optimizer's state too.
                instance.step()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def _why_no_layers(case: Case) -> str | None:
    if case.recipe.describe().get("step") == "decode":
        return "a decode step is too small for these kernels, and reads a cache"
    if case.record.decoding:
        return "these kernels keep no KV cache"
    if case.record.quantisation:
        return "its weights are quantised"
    return None if case.needs.fused_layers else "it is a single operator"
