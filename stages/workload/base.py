"""What every workload does: turn its settings into cases."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runner.errors import ImpossibleError, require_choice
from runner.layout import Layout
from runner.pipeline import Case, Facts, Run, Stage
from runner.results.records import INFERENCE_STEPS
from runner.workloads.recipe import BuildOptions

STEPS = ("forward", "backward", "train", *INFERENCE_STEPS)


@dataclass
class Workload(Stage):
    step: str = "forward"
    """forward, under no_grad; backward, with it; train, with the optimizer too; prefill, decode or generate."""
    on_cpu: str = "full"
    """With no accelerator: `full` measures the workload itself; `stand_in` its small stand-in, if it has one."""

    def __post_init__(self) -> None:
        require_choice("workload.step", self.step, STEPS)
        require_choice("workload.on_cpu", self.on_cpu, ("full", "stand_in"))

    @abstractmethod
    def cases(self, run: Run, folder: Path) -> list[Case]:
        """Every case, in a fixed order. It never calls a step: custom ops are not loaded yet."""

    def warm_up(self) -> None:
        import runner.stages.workload.layout
        import runner.workloads.sizes  # noqa: F401

    def run(self, run: Run, folder: Path) -> Facts | None:
        from runner.devices.precision import precision_restored
        from runner.stages.workload.layout import apply_layout
        from runner.stages.workload.precision import apply_precision
        from runner.workloads.sizes import cap_host_memory

        if not run.device.is_accelerator:
            cap_host_memory(run.device.free_memory() // run.part.ranks, run.undo)
        run.undo.enter(precision_restored())
        if layout := layout_of(run):
            layout.require()
            if self.step == "generate":
                raise ImpossibleError("A generate step runs on one device only. Leave distributed.strategy out.")
        run.add_cases(self.cases(run, folder))
        apply_precision(run)
        if layout:
            apply_layout(run, layout)
        return {"cases": len(run.cases)}


def layout_of(run: Run) -> Layout | None:
    distributed = run.settings.distributed
    if distributed.strategy == "none":
        return None
    return distributed.layout(distributed.ranks if distributed.one_rank else run.part.ranks)


def build_options(run: Run) -> BuildOptions:
    from runner.stages.workload.precision import convert_weight, lacks_math

    settings, quantising = run.settings, (partial(convert_weight, run), partial(lacks_math, run))
    return BuildOptions(
        settings.dtype, settings.seed, run.device, layout_of(run), run.importing, run.part.rank, *quantising
    )
