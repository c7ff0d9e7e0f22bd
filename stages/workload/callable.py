"""`workload=callable`: any module or function that the user's own code builds."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from runner.errors import InputError, require_range
from runner.pipeline import Case, Run
from runner.pipeline.stage import MISSING
from runner.results.records import INFERENCE_STEPS, StepRecord
from runner.stages.workload.base import Workload, build_options
from runner.targets import load_target
from runner.workloads.training import Training


@dataclass
class CallableWorkload(Training, Workload):
    target: str = MISSING
    """`pkg.mod:build` or `file.py:build`. `build(device, dtype)` returns (module or function, tuple of inputs)."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """More keyword arguments for `build`."""
    tokens: int | None = None
    """Tokens in one call, for tokens/s."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step in INFERENCE_STEPS:
            raise InputError(
                f"workload.step={self.step} needs workload=hf, since we cannot fill a function's KV cache. "
                f"If your function is a {self.step} step already, use workload.step=forward."
            )
        self.check_training(self.step)
        require_range("workload.tokens", self.tokens, 1, 2**40)
        if ":" not in self.target and "." not in self.target:
            raise InputError(f"workload.target={self.target} names no function. Write it as pkg.module:build.")

    def warm_up(self) -> None:
        super().warm_up()
        import_module("runner.workloads.callables.recipe")

    def cases(self, run: Run, folder: Path) -> list[Case]:
        from runner.devices.precision import set_matmul_precision
        from runner.workloads.callables.recipe import CallableRecipe

        with run.importing(self.target):
            build = load_target(self.target)
            run.record_imported_sources()
        if not callable(build):
            raise InputError(f"workload.target={self.target} is not a function.")
        # A switch that the target's file sets on import yields to the run's dtype.
        set_matmul_precision(run.settings.dtype.matmul_precision)
        recipe = CallableRecipe(build, self.target, self.step, build_options(run), self.arguments, self)
        tokens = self.tokens and self.tokens * self.accumulation
        record = StepRecord(tokens=tokens, quantisation=recipe.quantisation)
        return [Case(self.target.rpartition("/")[2], recipe, record=record)]
