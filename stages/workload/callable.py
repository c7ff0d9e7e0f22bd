"""`workload=callable`: any module or function that the user's own code builds."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from runner.errors import InputError, require_range
from runner.pipeline import Case, Run
from runner.stages.workload.base import Workload


@dataclass
class CallableWorkload(Workload):
    target: str = MISSING
    """`pkg.mod:build` or `file.py:build`. `build(device, dtype)` returns (module or function, tuple of inputs)."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """More keyword arguments for `build`."""
    tokens: int | None = None
    """Tokens in one step, for tokens/s."""
    checkpointing: bool = False
    """Recompute each repeated block in the backward pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step == "decode":
            raise InputError(
                "workload.step=decode needs workload=hf, since we cannot fill a function's KV cache. "
                "If your function is a decode step already, use workload.step=forward."
            )
        require_range("workload.tokens", self.tokens, 1, 2**40)
        if ":" not in self.target and "." not in self.target:
            raise InputError(f"workload.target={self.target} names no function. Write it as pkg.module:build.")

    def warm_up(self) -> None:
        super().warm_up()
        import_module("runner.stages.workload.callable_recipe")

    def cases(self, run: Run, folder: Path) -> list[Case]:
        from runner.stages.workload.callable_recipe import make_case

        return [make_case(self, run)]
