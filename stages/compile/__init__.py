"""The compile stage: compiles each case, runs its first step, checks the result and keeps a timeline."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from runner.accuracy.tolerances import CHECK_FACTOR
from runner.errors import InputError, NoCompilerError, require_choice, require_range
from runner.optimize.compile.options import CompileOptions
from runner.optimize.compile.resolvers import EVENTS, Call
from runner.pipeline import Case, Facts, Run, Stage

__all__ = ["Call", "CompileStage"]

NOTHING_COMPILED = {"cache": None, "cache_folder": None, "fresh_process": None}


@dataclass
class CompileStage(CompileOptions, Stage):
    needs: ClassVar[tuple[str, ...]] = ("workload",)
    after: ClassVar[tuple[str, ...]] = ("inductor", "custom_ops")

    without_compiler: str = "fail"
    """What follows when Inductor can compile nothing on this machine: `fail`, or measure `eager` code and say so."""
    decoder: bool = True
    """Whether a prefill, decode or generate step may take a static cache and our kernels, in place of torch.compile."""
    cache: str = "shared"
    cache_dir: str | None = None
    """Where the shared cache lives, if not under the user's cache folder."""
    cache_gib: float = 10.0
    """The most that the shared cache keeps once a run has ended."""
    forked_workers: int = 8
    """The most kernel-compile workers to fork, on a device that allows it. 0 leaves the pool to Inductor."""
    processes: int = 16
    """The most processes that compile a suite's cases side by side."""
    check: bool = True
    """Compare outputs and gradients with the eager reference."""
    check_factor: float = CHECK_FACTOR
    """How many times eager's own error the compiled code may have."""
    trace: bool = True
    """Watch Inductor and its caches, and write torch's structured trace."""
    resolvers: dict[str, Any] = field(default_factory=dict)
    """Event name to `pkg.mod:function`, or to a list of them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("compile.without_compiler", self.without_compiler, ("fail", "eager"))
        require_choice("compile.cache", self.cache, ("shared", "cold"))
        require_range("compile.check_factor", self.check_factor, 1, 100)
        require_range("compile.cache_gib", self.cache_gib, 0, 2**20)
        require_range("compile.forked_workers", self.forked_workers, 0, 256)
        require_range("compile.processes", self.processes, 1, 256)
        for event, targets in self.resolver_targets().items():
            require_choice("event in compile.resolvers", event, EVENTS)
            if not all(isinstance(target, str) and ":" in target for target in targets):
                raise InputError(f"compile.resolvers.{event} must be pkg.mod:function or a list of them: {targets!r}.")

    def resolver_targets(self) -> dict[str, list[str]]:
        return {event: given if isinstance(given, list) else [given] for event, given in self.resolvers.items()}

    def warm_up(self) -> None:
        from runner.stages.compile import ahead, cases, decoding, set_up  # noqa: F401

        set_up.warm_up(self)

    def run(self, run: Run, folder: Path) -> Facts | None:
        from runner.stages.compile.ahead import Ahead
        from runner.stages.compile.cases import compile_case, leave_eager
        from runner.stages.compile.decoding import choose_path
        from runner.stages.compile.set_up import compiling

        if any(case.record.decoding for case in run.cases):
            run.for_each_case(lambda case: choose_path(case, self, run))
            if all(case.record.compile for case in run.cases if case.status == "ok" and case.role != "bound_only"):
                return dict(NOTHING_COMPILED)
        try:
            with compiling(self, run, folder) as (compiler, is_fresh), run.undo.scope() as undo:
                ahead = Ahead(self, run, compiler, undo)

                def compile_one(case: Case) -> None:
                    compile_case(case, self, run, compiler)
                    ahead.after(case)

                run.for_each_case(compile_one)
        except NoCompilerError as error:
            if self.without_compiler == "fail":
                raise InputError(f"{error}\ncompile.without_compiler=eager measures eager code instead.") from error
            run.for_each_case(partial(leave_eager, reason=str(error)))
            return dict(NOTHING_COMPILED)
        shared = str(compiler.cache.folder) if compiler.cache.is_shared else None
        facts = {"cache": "shared" if shared else "cold", "cache_folder": shared, "fresh_process": is_fresh}
        return facts | ({"compiled_ahead": ahead.facts} if ahead.facts else {})
