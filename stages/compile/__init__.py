"""The compile stage: compiles each case, runs its first step, checks the result and keeps a timeline."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from runner.errors import InputError, require_choice, require_range
from runner.optimize.compile.timeline import EVENTS, Call
from runner.pipeline import Facts, Run, Stage

if TYPE_CHECKING:
    from runner.accuracy.verdict import GRADIENT, ROUNDING, Sketch, is_sound, judge

__all__ = ["GRADIENT", "ROUNDING", "Call", "CompileStage", "Sketch", "Tolerance", "is_sound", "judge"]
NEEDING_TORCH = ("GRADIENT", "ROUNDING", "Sketch", "is_sound", "judge")

STRATEGIES = ("auto", "whole", "regional", "piecewise", "aot")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
MOST_SHAPES = 64


@dataclass
class Tolerance:
    """An element may differ by `atol` plus `rtol` times the largest magnitude in its tensor."""

    rtol: float = 0.0
    atol: float = 1e-5


def _default_tolerances() -> dict[str, Tolerance]:
    rtols = {"fp64": 1e-9, "fp32": 1e-4, "tf32": 4e-3, "fp16": 4e-3, "bf16": 3e-2}
    return {name: Tolerance(rtol) for name, rtol in rtols.items()}


@dataclass
class CompileStage(Stage):
    needs: ClassVar[tuple[str, ...]] = ("workload",)
    after: ClassVar[tuple[str, ...]] = ("inductor", "custom_ops")

    strategy: str = "auto"
    backend: str = "inductor"
    """A back end that torch knows by name, or `pkg.mod:function`."""
    mode: str = "default"
    dynamic: bool | None = False
    """Symbolic shapes: never, always, or (null) once a shape has changed."""
    fullgraph: bool = False
    """Fail at a graph break."""
    embeddings: bool = True
    """Whether `regional` compiles a bare embedding table. Eager's backward can be faster for a large one."""
    cache: str = "shared"
    cache_dir: str | None = None
    """Where the shared cache lives, if not under the user's cache folder."""
    cache_gib: float = 10.0
    """The most that the shared cache keeps once a run has ended."""
    forked_workers: int = 8
    """The most kernel-compile workers to fork, on a device that allows it. 0 leaves the pool to Inductor."""
    check: bool = True
    """Compare outputs and gradients with the eager reference."""
    check_factor: float = 3.0
    """How many times eager's own error the compiled code may have."""
    trace: bool = True
    """Write torch's structured trace, for tlparse, and put torch's spans in the Perfetto trace."""
    resolvers: dict[str, Any] = field(default_factory=dict)
    """Event name to `pkg.mod:function`, or to a list of them."""
    split_ops: list[str] = field(default_factory=lambda: ["attention", "custom"])
    """Where `piecewise` cuts: op names, `attention` for every attention op, `custom` for every custom op."""
    shapes: list[int] = field(default_factory=list)
    """Sizes for which `piecewise` specialises its symbolic pieces."""
    aot_retries: int = 3
    debug: bool = False
    """Compare each graph or piece with eager when it first runs."""
    tolerances: dict[str, Tolerance] = field(default_factory=_default_tolerances)
    on_mismatch: str = "fail"
    """What follows when `debug` finds a piece that differs: `fail`, or run it in `eager` mode."""
    eager_pieces: Any = field(default_factory=list)
    """The `graph_index` of each graph or piece to leave uncompiled, or `all`."""

    def __post_init__(self) -> None:
        require_choice("compile.strategy", self.strategy, STRATEGIES)
        require_choice("compile.mode", self.mode, MODES)
        require_choice("compile.cache", self.cache, ("shared", "cold"))
        require_choice("compile.on_mismatch", self.on_mismatch, ("fail", "eager"))
        require_range("compile.check_factor", self.check_factor, 1, 100)
        require_range("compile.cache_gib", self.cache_gib, 0, 2**20)
        require_range("compile.forked_workers", self.forked_workers, 0, 256)
        require_range("compile.aot_retries", self.aot_retries, 0, 20)
        require_range("The length of compile.shapes", len(self.shapes), 0, MOST_SHAPES)
        for size in self.shapes:
            require_range("Each of compile.shapes", size, 2, 2**40)
        for name, tolerance in self.tolerances.items():
            require_choice("dtype in compile.tolerances", name, _default_tolerances())
            require_range(f"compile.tolerances.{name}.rtol", tolerance.rtol, 0, 1)
            require_range(f"compile.tolerances.{name}.atol", tolerance.atol, 0, 1_000)
        for event, targets in self.resolvers.items():
            require_choice("event in compile.resolvers", event, EVENTS)
            if not all(isinstance(target, str) and ":" in target for target in self.resolver_targets(event)):
                raise InputError(f"compile.resolvers.{event} must be pkg.mod:function or a list of them: {targets!r}.")
        ids = self.eager_pieces
        if ids != "all" and not (isinstance(ids, list) and all(type(index) is int and index >= 0 for index in ids)):
            raise InputError(f"compile.eager_pieces must be `all` or a list of ids such as [0,3], not {ids!r}.")
        self._check_combination()

    def _check_combination(self) -> None:
        if self.mode != "default" and self.backend != "inductor":
            raise InputError(f"compile.mode={self.mode} is one of Inductor's modes. It needs compile.backend=inductor.")
        if self.shapes and self.strategy not in ("auto", "piecewise"):
            raise InputError(f"compile.shapes needs compile.strategy=piecewise, not {self.strategy}.")
        if self.strategy == "aot" and (self.debug or self.eager_pieces):
            raise InputError("An aot artifact has no pieces to check or leave out. Use compile.strategy=piecewise.")
        if self.on_mismatch == "eager" and not self.debug:
            raise InputError("compile.on_mismatch=eager acts on what compile.debug=true finds. Set that too.")

    def resolver_targets(self, event: str) -> list[str]:
        targets = self.resolvers[event]
        return targets if isinstance(targets, list) else [targets]

    def warm_up(self) -> None:
        from runner.stages.compile import session  # noqa: F401
        from runner.torch_private import compiler as internals

        internals.prepare_process(self.backend)

    def run(self, run: Run, folder: Path) -> Facts | None:
        from runner.stages.compile.session import Session

        return Session(self, run, folder).compile_cases()


def __getattr__(name: str) -> Any:
    if name not in NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("runner.accuracy.verdict"), name)
