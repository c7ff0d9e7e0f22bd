"""The benchmark stage: times each case, and says where the time went."""

import logging
import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import ClassVar

from runner.errors import require_choice, require_range
from runner.pipeline import Facts, Run, Settings, Stage
from runner.stages.benchmark.metrics import METRICS, metric_name
from runner.stages.benchmark.record_log import RECORD_FILE, write_record_log

__all__ = ["METRICS", "MODES", "RECORD_FILE", "BenchmarkStage", "write_record_log"]

MODES = ("kernel", "operator", "wrapper", "graph")
MOST_CALLS = 1_000_000

log = logging.getLogger(__name__)


@dataclass
class BenchmarkStage(Stage):
    needs: ClassVar[tuple[str, ...]] = ("workload",)
    after: ClassVar[tuple[str, ...]] = ("inductor", "custom_ops", "flops", "compile")

    mode: str | None = None
    """kernel, operator, wrapper or graph. None is kernel for an operator, and operator for a model."""
    warmup: int | None = None
    """Calls before the first sample. None warms up until the time is steady."""
    iters: int | None = None
    """Samples. None samples until `precision` is reached or `budget` is spent."""
    precision: float = 0.01
    """How far the median's 95% confidence interval may reach to either side, as a share of the median."""
    budget: float | None = None
    """Seconds of sampling for the candidate, and as many for the baseline. None is the device's default."""
    metrics: list[str] | None = None
    """None is the defaults of a model, or of the operator's family."""
    baseline: bool | None = None
    """Whether to time the eager reference too. None leaves it to the metrics."""
    profile: bool | None = None
    """Whether to profile one step. None profiles models only."""
    record: str = "none"
    """`log` also writes record.log, in FlagGems' format."""
    parallel: int = 1
    """Over how many devices to spread the cases."""

    def __post_init__(self) -> None:
        if self.mode is not None:
            require_choice("benchmark.mode", self.mode, MODES)
        require_choice("benchmark.record", self.record, ("none", "log"))
        require_range("benchmark.warmup", self.warmup, 0, MOST_CALLS)
        require_range("benchmark.iters", self.iters, 1, MOST_CALLS)
        require_range("benchmark.precision", self.precision, 0.0001, 1)
        require_range("benchmark.budget", self.budget, 0.001, 86_400)
        require_range("benchmark.parallel", self.parallel, 1, 1024)
        if self.metrics is not None:
            self.metrics = [metric_name(metric) for metric in self.metrics]

    def environment(self, settings: Settings) -> dict[str, str | None]:
        # From torch 2.13 the profiler prints a line at each start and stop, at a level above its errors.
        return {"KINETO_LOG_LEVEL": os.environ.get("KINETO_LOG_LEVEL", "6")}

    def warm_up(self) -> None:
        import_module("runner.stages.benchmark.bench")

    def shards(self) -> int:
        return self.parallel

    def run(self, run: Run, folder: Path) -> Facts | None:
        from runner.stages.benchmark.bench import Bench
        from runner.timing.telemetry import Monitor

        run.device.empty_cache()
        with Monitor(run.device) as monitor:
            run.for_each_case(Bench(self, run, folder, monitor).measure)
        chosen = {name for case in run.cases if case.record.seconds for name in case.record.metrics or ()}
        if "energy" in chosen and not monitor.tells_energy:
            log.warning("Energy is unknown: this device's library gives no energy counter.")
        return {"metrics": [name for name in METRICS if name in chosen]}

    def finish(self, result: Facts, folder: Path) -> None:
        if self.record == "log":
            level = result["config"]["workload"].get("level", "core")
            write_record_log(folder / RECORD_FILE, result["cases"], level)
