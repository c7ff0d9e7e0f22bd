"""The predict stage: each case's step time and memory on the chip of `soc`, from a trace that takes no memory."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from runner.errors import ImpossibleError, InputError, RunError, describe, require_range
from runner.isolation.launchers import launched_rank
from runner.layout import Layout
from runner.optimize.compile.options import GRAPH_MODES
from runner.optimize.fused import NAME as FUSED
from runner.pipeline import Case, Facts, Run, Stage, UndoLog
from runner.pipeline.case import PHASES_OF_FORM
from runner.pipeline.settings import Distributed
from runner.predict.job import Job
from runner.results.mappings import lookup
from runner.results.presets import Preset
from runner.results.records import INFERENCE_STEPS, is_operator

if TYPE_CHECKING:
    from runner.pipeline.plan import Plan
    from runner.predict.tracer import Transform
    from runner.workloads.instance import Instance

MOST_CHIPS = 2**17
NEED_NO_DEVICE = {"inductor", "workload", "custom_ops", "flops", "predict"}
PROVIDERS = "runner.optimize.providers"

log = logging.getLogger(__name__)


@dataclass
class PredictStage(Stage):
    needs: ClassVar[tuple[str, ...]] = ("workload",)
    after: ClassVar[tuple[str, ...]] = ("custom_ops", "flops", "compile", "benchmark")

    chips: int | None = None
    """How many share the step, in the layout of `distributed`. By default, as many as the run has."""
    compiled: bool | None = None
    """By default, whether the pipeline compiles."""
    fused: bool | None = None
    """With our fused kernels. By default, whether the pipeline has custom_ops=fused."""
    reshard: bool = True
    """False keeps FSDP2's weights gathered through the step, as ZeRO-2 does."""
    virtual_stages: int = 1
    """Chunks of layers for each rank of `distributed.pipeline`."""

    def __post_init__(self) -> None:
        require_range("predict.chips", self.chips, 1, MOST_CHIPS)
        require_range("predict.virtual_stages", self.virtual_stages, 1, 1024)
        self.job = Job()
        self._providers: list[str] = []
        self._is_only_answer = False

    def prepare(self, plan: Plan) -> None:
        """Where no ranks are started, the `distributed` settings are the prediction's alone."""
        settings, config = plan.settings, plan.config
        self._is_only_answer = plan.stages.keys() <= NEED_NO_DEVICE
        distributed, launched = settings.distributed, launched_rank(settings)
        chips = self.chips or (launched.ranks if launched else distributed.ranks)
        if starts_no_ranks := not launched and bool(self._is_only_answer or (self.chips and distributed.ranks == 1)):
            settings.distributed = Distributed()
        layout = replace(distributed.layout(chips), one_rank=False)
        try:
            layout.require()
        except ImpossibleError as error:
            raise ImpossibleError(self.in_own_words(error)) from None
        if self.virtual_stages > 1 and layout.pipeline == 1:
            raise InputError("predict.virtual_stages divides the stages of a pipeline. Set distributed.pipeline too.")
        # With no sizes, a strategy says that the weights are to be sharded as in a run.
        is_served = layout.ranks > 1 and (distributed.strategy != "fsdp2" or layout.is_split or layout.pipeline > 1)
        compiles = "compile" in plan.stages
        self._providers = list(lookup(config, "custom_ops.providers") or ()) if "custom_ops" in plan.stages else []
        self.job = Job(
            layout,
            compiled=compiles if self.compiled is None else self.compiled,
            fused=FUSED in self._providers if self.fused is None else self.fused,
            graphed=(compiles and lookup(config, "compile.mode") in GRAPH_MODES)
            or ("benchmark" in plan.stages and lookup(config, "benchmark.mode") in ("graph", "kernel")),
            replays_blocks=bool(lookup(config, "custom_ops.graphs")),
            eager_embeddings=not lookup(config, "compile.embeddings"),
            ddp=distributed.strategy == "ddp" and not layout.is_split and layout.replicas > 1,
            served=starts_no_ranks and is_served and lookup(config, "workload.step") in INFERENCE_STEPS,
            reshard=self.reshard,
            virtual_stages=self.virtual_stages,
        )

    def in_own_words(self, error: Exception) -> str:
        return describe(error).replace("distributed.ranks", "predict.chips" if self.chips else "distributed.ranks")

    def run(self, run: Run, folder: Path) -> Facts | None:
        asked = run.settings.soc
        preset = run.chip if run.chip and (not asked or asked.name == run.chip.name) else asked
        if preset is None:
            if self._is_only_answer or self.chips:
                self._give_up(InputError(f"The {run.device.name} has no preset. Name a chip, such as soc=910b2."), None)
            return {"soc": None}
        # The records of later ranks and repeats take the first one's prediction.
        for case in run.cases if run.part.rank == run.part.repeat == 0 else ():
            is_timed_operator = case.record.seconds and is_operator(case.recipe.describe())
            if case.status == "ok" and case.role != "stand_in" and not is_timed_operator:
                run.progress(case.name)
                try:
                    self._predict(run, case, preset)
                except Exception as error:
                    self._give_up(error, case)
        return {"soc": preset.name}

    def _give_up(self, error: Exception, case: Case | None) -> None:
        """A run that measures never fails for its prediction."""
        log.info("No prediction", exc_info=error)
        if self._is_only_answer and isinstance(error, InputError):
            raise type(error)(self.in_own_words(error)) from error
        why = f"No prediction: {self.in_own_words(error)}"
        if case is None:
            log.warning(why)
        elif self._is_only_answer:
            case.fail(why)
        else:
            case.record.notes.append(why)

    def _predict(self, run: Run, case: Case, preset: Preset) -> None:
        record = case.record
        ran_there = preset is run.chip and record.seconds is not None
        as_run = replace(
            self.job,
            layout=replace(record.layout or Layout(), one_rank=False),
            compiled=bool(record.compile and record.compile.graphs)
            or bool(record.decoding and record.decoding.path != "plain"),
            fused=any(swap.by == FUSED for swap in record.swaps),
            reshard=True,
        )
        job = self.job
        if ran_there:
            # What the run could not compile or fuse, the chip does not either.
            job = replace(job, compiled=as_run.compiled) if self.compiled is None else job
            job = replace(job, fused=as_run.fused) if self.fused is None else job
        with run.importing("the predictor"):
            from runner.predict.step import Counted, import_kernels_for, predict

            import_kernels_for(job)
        # A workload that cannot be counted on meta cannot be traced there.
        counted_on = record.flops.counted_on if record.flops else None
        places = ["meta", *[run.device.torch_device] * (counted_on not in (None, "meta") and job.layout.ranks == 1)]
        counted = Counted(record.flops, record.tokens, as_run.layout.sequence_parts)
        for place in places:
            try:
                prediction = predict(case.recipe, preset, job, counted, transform_of(case), place)
                break
            except Exception as error:
                if isinstance(error, InputError) or place == places[-1]:
                    raise error if isinstance(error, RunError) else RunError(describe(error)) from error
                log.info("%s cannot be traced on meta", case.name, exc_info=True)
        others = [name for name in self._providers if name != FUSED]
        prediction.notes += [f"The kernels of {name} are left out of the prediction." for name in others]
        prediction.is_of_this_run = ran_there and job == as_run and not others
        record.prediction = prediction


def transform_of(case: Case) -> Transform:
    """The case's swaps and formats. A provider's kernels are chosen for this machine, so they are left out."""
    transforms = [
        transform
        for wanted in PHASES_OF_FORM["uncompiled"]
        for phase, transform in case.transforms
        if phase == wanted and not getattr(transform, "__module__", "").startswith(PROVIDERS)
    ]

    def apply(instance: Instance, undo: UndoLog) -> None:
        # A traced build has only some of the layers, so what it converts is not the run's to report.
        undo.set_attribute(case, "record", replace(case.record))
        for transform in transforms:
            transform(instance, undo)

    return apply
