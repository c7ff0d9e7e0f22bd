"""A checked run, ready to execute."""

from dataclasses import dataclass, field
from typing import Any

from runner.errors import require_range
from runner.masking import Secrets
from runner.pipeline.settings import Settings
from runner.pipeline.stage import Stage
from runner.scripts.settings import Script
from runner.undo import UndoLog


@dataclass
class Limits:
    seed: int = 0
    repeats: int = 1
    """How many times to run the whole pipeline, each in a fresh process."""
    timeout: float | None = None
    """Seconds after which one repeat is stopped."""

    def __post_init__(self) -> None:
        require_range("seed", self.seed, 0, 2**32 - 1)
        require_range("repeats", self.repeats, 1, 1000)
        require_range("timeout", self.timeout, 0.001, 10_000_000)


@dataclass
class SweepSettings:
    paired: list[Any] = field(default_factory=list)
    """Keys that advance together instead of being crossed: one list of keys, or a list of such lists."""
    trials: int | None = None
    """Search the grid for the best throughput in this many runs, instead of running all of it."""
    max_latency: float | None = None
    """Seconds a token. A sweep of inference steps marks the largest batch that meets it."""
    in_turn: int = 8
    """How many points take their repeats in turn. 1 runs each point to its end before the next."""

    def __post_init__(self) -> None:
        require_range("sweep.trials", self.trials, 1, 100_000)
        require_range("sweep.max_latency", self.max_latency, 1e-6, 3600)
        require_range("sweep.in_turn", self.in_turn, 1, 64)


@dataclass
class Plan:
    config: dict[str, Any]
    """Resolved. result.json records it with its secrets masked."""
    stages: dict[str, Stage]
    """In the pipeline's order."""
    settings: Settings
    limits: Limits = field(default_factory=Limits)
    sweep: SweepSettings = field(default_factory=SweepSettings)
    secrets: Secrets = field(default_factory=Secrets)

    @property
    def script(self) -> Script | None:
        """The workload, if it is a user's job. That runs in processes of its own, and in no worker."""
        workload: object = self.stages.get("workload")
        return workload if isinstance(workload, Script) else None

    @property
    def optimizes_script(self) -> bool:
        """Whether `custom_ops=fused` is to be applied to a user's job, where no stage runs."""
        return bool(self.script and (self.config.get("custom_ops") or {}).get("providers"))

    @property
    def shards(self) -> int:
        return max((stage.shards() for stage in self.stages.values()), default=1)

    def environment(self) -> dict[str, str | None]:
        """What the stages want set before torch is imported."""
        wanted = (stage.environment(self.settings) for stage in self.stages.values())
        return {name: value for variables in wanted for name, value in variables.items()}

    def set_environment(self, undo: UndoLog) -> None:
        for name, value in self.environment().items():
            undo.set_environment(name, value)
