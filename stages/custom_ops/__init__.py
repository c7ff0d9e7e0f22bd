"""The custom_ops stage: loads ops, proves them right, and swaps them into the workload."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from runner.accuracy.tolerances import CHECK_FACTOR
from runner.errors import require_choice, require_range
from runner.optimize.fused import FUSE_FROM
from runner.optimize.ops.namespace import ops
from runner.optimize.ops.requests import ModuleRequest, SwapRequest
from runner.pipeline import Facts, Run, Stage

if TYPE_CHECKING:
    from runner.optimize.ops.declaration import declare

__all__ = ["CustomOpsStage", "declare", "ops"]

PROVIDERS = ("fused", "liger", "flag_gems")
MOST_ENTRIES = 256


@dataclass
class CustomOpsStage(Stage):
    needs: ClassVar[tuple[str, ...]] = ("workload",)
    after: ClassVar[tuple[str, ...]] = ("inductor",)

    modules: list[Any] = field(default_factory=list)
    """Module names, .py files or compiled libraries; or {name, optional, rename}."""
    package: str | None = None
    """What a name with a leading dot is relative to."""
    swaps: dict[str, str] = field(default_factory=dict)
    """A module class, a function or an aten operator, to `op` or `op(argument, self.attribute, ...)`."""
    providers: list[str] = field(default_factory=list)
    """Ready-made sets of swaps. Each goes where it fits, after the swaps above and the providers before it."""
    check: bool = True
    """Compare each op with its reference, and each swap with what it replaces."""
    check_factor: float = CHECK_FACTOR
    """How many times the reference's own error an op may have."""
    fuse_from: int = FUSE_FROM
    """The least tokens x hidden size that `fused` takes on."""
    graphs: bool = True
    """Whether `fused` replays a compiled block as CUDA graphs, where the host is the limit."""
    shrink_without_triton: bool = False
    """Where Triton does not work, so that nothing is fused or compiled, halve the batch until the eager step fits."""

    def __post_init__(self) -> None:
        require_range("The length of custom_ops.modules", len(self.modules), 0, MOST_ENTRIES)
        require_range("The length of custom_ops.swaps", len(self.swaps), 0, MOST_ENTRIES)
        require_range("custom_ops.check_factor", self.check_factor, 1, 100)
        require_range("custom_ops.fuse_from", self.fuse_from, 1, 2**62)
        for provider in self.providers:
            require_choice("provider in custom_ops.providers", provider, PROVIDERS)
        self.module_requests()
        self.swap_requests()

    def module_requests(self) -> list[ModuleRequest]:
        return [ModuleRequest.parse(entry, self.package) for entry in self.modules]

    def swap_requests(self) -> list[SwapRequest]:
        return [SwapRequest.parse(target, call) for target, call in self.swaps.items()]

    def warm_up(self) -> None:
        if self.modules or self.swaps or self.providers:
            import_module(f"{__name__}.cases")

    def run(self, run: Run, folder: Path) -> Facts | None:
        if not (self.modules or self.swaps or self.providers):
            return {"ops": []}
        from runner.stages.custom_ops.cases import prepare_cases

        return prepare_cases(self, run)


def __getattr__(name: str) -> Any:
    if name != "declare":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("runner.optimize.ops.declaration").declare
