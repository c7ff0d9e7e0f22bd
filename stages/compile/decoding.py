"""A prefill, decode or generate step takes a decoder in place of torch.compile, where its model and settings allow."""

import logging
import time
from dataclasses import replace
from functools import partial

from runner.errors import first_cause, is_out_of_memory, is_too_large
from runner.optimize.compile.options import CompileOptions
from runner.pipeline import Case, Run, UndoLog
from runner.results.records import DECODER, Compilation, Decoding
from runner.stages.compile import CompileStage
from runner.stages.compile.check import check_case, require_passed
from runner.workloads.instance import Instance

# Each of these says how torch.compile is to work, so a user who sets one wants it.
ASK_FOR_COMPILER = ("strategy", "backend", "mode", "fullgraph", "shapes", "debug", "eager_pieces")
CHANGED_BY = {
    "swap": "it would not run the case's swaps",
    "quantise": "dtype=fp8 needs torch.compile to fuse its casts",
    "shard": "it runs on one device only",
}

log = logging.getLogger(__name__)


def choose_path(case: Case, settings: CompileStage, run: Run) -> None:
    """Leaves `compile` unset in the record of a case that is still to be compiled."""
    if not case.record.decoding:
        return
    generates = case.recipe.describe().get("step") == "generate"
    if reason := _why_not(case, settings, run, generates) or _why_it_fails(case, run):
        case.record.decoding = Decoding(reason=reason)
        if not generates:
            return
        case.record.compile = Compilation(compiled=False, reason="each token of a growing cache has a new shape")
        if not (case.record.quantisation and settings.decoder and run.device.kind == "cuda"):
            return
        case.add_transform("compile", partial(_use_quantised_kernels, run))
    if settings.check and (record := case.record.compile):
        # Sampling parts two requests at the first rounding, so a request is checked by its last token.
        record.check = check_case(replace(case, recipe=case.recipe.parts()[-1][0]), settings, run, None, record)
        require_passed(record.check, case, run)


def _use_quantised_kernels(run: Run, instance: Instance, undo: UndoLog) -> None:
    with run.importing("the decoders"):
        from runner.optimize.decoding.decoder import use_quantised_kernels

        use_quantised_kernels(instance.module, undo)


def _why_not(case: Case, settings: CompileStage, run: Run, generates: bool) -> str | None:
    if not settings.decoder:
        return "compile.decoder is false"
    usual = CompileOptions()
    asked = [name for name in ASK_FOR_COMPILER if getattr(settings, name) != getattr(usual, name)]
    if asked and not generates:
        return f"compile.{asked[0]} asks for torch.compile"
    if changes := [CHANGED_BY[phase] for phase, _ in case.transforms if phase in CHANGED_BY]:
        return f"no decoder, since {changes[0]}"
    if run.settings.dtype.autocast:
        return "a decoder computes in the dtype of the weights, and has no autocast"
    with run.importing("the decoders"):
        import runner.optimize.inference  # noqa: F401
        from runner.optimize.decoding.decoder import why_no_decoder
    with replace(case, has_decoder=True).open("meta", "candidate") as instance:
        return why_no_decoder(instance.module)


def _why_it_fails(case: Case, run: Run) -> str | None:
    """Takes the first step, and keeps the decoder in the case if that works."""
    from runner.optimize.inference import use_decoder

    record = Compilation(strategy=DECODER, why="a static cache and our own kernels need no torch.compile")
    started: list[float] = []

    def transform(instance: Instance, undo: UndoLog) -> None:
        run.device.synchronize()
        started.append(time.perf_counter())
        # The benchmark opens it last, so the record is of the decoder that was timed.
        case.record.decoding = use_decoder(instance, undo)

    tried = replace(case, transforms=[*case.transforms, ("compile", transform)], has_decoder=True)
    try:
        # Its kernels are imported and built as they are first used.
        with run.importing("the decoder's kernels"), tried.open(run.device.torch_device, "candidate") as instance:
            instance.step()
            run.device.synchronize()
            record.first_step_seconds = time.perf_counter() - started[0]
    except Exception as error:
        if is_out_of_memory(error) or is_too_large(str(error)):
            raise
        log.info("%s has no decoder", case.name, exc_info=True)
        return f"its decoder failed ({first_cause(error)})"
    case.transforms, case.has_decoder = tried.transforms, True
    case.record.compile = record
    return None
