"""What every workload does: turn its settings into cases."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

from runner.errors import require_choice
from runner.layout import Layout
from runner.pipeline import Case, Facts, Run, Stage
from runner.workloads.recipe import BuildOptions

STEPS = ("forward", "backward", "train", "decode")


@dataclass
class Workload(Stage):
    step: str = "forward"
    """forward, under no_grad; backward, which is forward and backward; train, with the optimizer too; or decode."""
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
    return BuildOptions(run.settings.dtype, run.settings.seed, run.device, layout_of(run), run.importing, run.part.rank)
