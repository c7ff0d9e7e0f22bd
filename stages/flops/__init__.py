"""The flops stage, and `count` for use as a library. Importing this package does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.errors import require_choice, require_range
from runner.flops.registry import check_target, formula_for, register_formula
from runner.flops.work import Formula, Work
from runner.pipeline import Facts, Run, Stage
from runner.pipeline.stage import MISSING
from runner.results.records import Count
from runner.torch_private import optional

if TYPE_CHECKING:
    from runner.flops.counter import count, counting, on_meta
    from runner.flops.formulas.pairs import Attention, visible_pairs
    from runner.flops.hooks import hooks_installed

__all__ = [
    "Attention",
    "Count",
    "FlopsStage",
    "Formula",
    "Work",
    "count",
    "counting",
    "formula_for",
    "hooks_installed",
    "on_meta",
    "register_formula",
    "visible_pairs",
]
FEATURE = "FLOP counts"
LAZY = {
    "count": "counter",
    "counting": "counter",
    "on_meta": "counter",
    "hooks_installed": "hooks",
    "Attention": "formulas.pairs",
    "visible_pairs": "formulas.pairs",
}
OUR_FORMULAS = {
    "matmul": "matmuls",
    "addmm": "matmuls",
    "linear": "matmuls",
    "grouped_mm": "matmuls",
    "zero": "matmuls",
    "convolution": "convolutions",
    "attention": "attention",
    "flash_attention": "flash_attn",
    "flash_attention_varlen": "flash_attn",
}


def __getattr__(name: str) -> Any:
    if name not in LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"runner.flops.{LAZY[name]}"), name)


@dataclass
class Hook:
    target: str = MISSING
    """A function or Triton kernel as `module:attr.path`, or an operator as `namespace::name`."""
    formula: str = MISSING
    """One of ours by name, or a function as `module:attr`."""
    backward: float | None = None
    """The work of a hooked function's backward pass, as a multiple of its forward's."""

    def __post_init__(self) -> None:
        check_target(self.target)
        if ":" not in self.formula:
            require_choice("formula in flops.hooks", self.formula, OUR_FORMULAS)
        require_range("backward in flops.hooks", self.backward, 0, 100)

    @property
    def formula_target(self) -> str:
        ours = OUR_FORMULAS.get(self.formula)
        return f"runner.flops.formulas.{ours}:{self.formula}" if ours else self.formula


@dataclass
class FlopsStage(Stage):
    needs = ("workload",)
    after = ("custom_ops",)

    where: str = "auto"
    """Where to count: `auto` is on meta, and on the device where meta fails or has to guess; `meta`; `device`."""
    hooks: list[Hook] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    """Modules or .py files to import, whose `formula_for` decorators add formulas."""
    ranges: bool = False
    """Also profile one real, uncompiled step with a range `<flops>-<name>` round each counted call."""

    def __post_init__(self) -> None:
        require_choice("flops.where", self.where, ("auto", "meta", "device"))

    def warm_up(self) -> None:
        with optional(FEATURE):
            import_module(f"{__name__}.cases").warm_up()

    def run(self, run: Run, folder: Path) -> Facts | None:
        with optional(FEATURE):
            from runner.stages.flops.cases import count_cases

            return count_cases(self, run, folder)
        return None
