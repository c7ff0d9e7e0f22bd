"""What every workload does: turn its settings into cases."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

from runner.errors import require_choice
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
        import runner.parallel.sharding
        import runner.workloads.sizes  # noqa: F401

    def run(self, run: Run, folder: Path) -> Facts | None:
        from runner.devices.precision import precision_restored
        from runner.parallel.sharding import shard
        from runner.stages.workload.precision import apply_precision
        from runner.workloads.sizes import cap_host_memory

        if not run.device.is_accelerator:
            cap_host_memory(run.device.free_memory() // run.part.ranks, run.undo)
        run.undo.enter(precision_restored())
        run.add_cases(self.cases(run, folder))
        apply_precision(run)
        if (strategy := run.settings.distributed.strategy) != "none":
            for case in run.cases:
                case.add_transform("shard", lambda instance, _: shard(instance, strategy))
        return {"cases": len(run.cases)}


def build_options(run: Run) -> BuildOptions:
    sharers = run.part.ranks if run.settings.distributed.strategy == "fsdp2" else 1
    return BuildOptions(run.settings.dtype, run.settings.seed, run.device, sharers, run.importing)
