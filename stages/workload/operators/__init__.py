"""`workload=operators`: a suite of single operators, each at several shapes and dtypes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from runner.errors import InputError, require_choice
from runner.formats import RUNNABLE
from runner.pipeline import Case, Run
from runner.stages.workload.base import Workload
from runner.workloads.operators import suite
from runner.workloads.operators.declaration import Operator, Shapes, dtype_name
from runner.workloads.operators.shape_file import Entry, as_yaml, checked_shapes, read_shape_file
from runner.workloads.operators.suite import LEVELS, Selected

__all__ = ["LEVELS", "Operator", "OperatorWorkload", "Selected", "Shapes", "as_yaml"]

log = logging.getLogger(__name__)

MOST_CASES = 100_000


@dataclass
class OperatorWorkload(Workload):
    ops: Any = field(default_factory=list)
    """Names of operators or families, or `all`."""
    level: str = "core"
    """`comprehensive` adds shapes, a second BLAS layout and metrics."""
    dtypes: Any = field(default_factory=list)
    """Empty is `dtype` where the user names one, else each operator's defaults."""
    shape_file: str | None = None
    shapes: list[Any] | None = None
    """For every chosen operator, in place of the shape file's and the defaults."""
    modules: Any = field(default_factory=list)
    """Modules or .py files that declare operators."""
    candidates: dict[str, str] = field(default_factory=dict)
    """By operator: a function as `module:function`, or the name of a custom op."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("workload.step for operators", self.step, ("forward", "backward"))
        require_choice("workload.level", self.level, LEVELS)
        self.ops, self.modules = _names(self.ops), _names(self.modules)
        self.dtypes = list(dict.fromkeys(dtype_name(dtype) for dtype in _names(self.dtypes)))
        if self.shapes is not None:
            checked_shapes(self.shapes, "workload.shapes")
        # The user's modules import torch, so their operators can only be checked later.
        if self.modules:
            self._entries()
        else:
            self.selection(large_too=True)

    def warm_up(self) -> None:
        super().warm_up()
        import_module("runner.stages.workload.operators.cases")

    def operators(self, entries: Mapping[str, Entry]) -> list[Operator]:
        return suite.choose(self.ops, suite.declared_in(self.modules), entries, list(self.candidates))

    def selection(self, dtypes: Sequence[str] = (), *, large_too: bool) -> list[Selected]:
        """What would run. `dtypes` stand in where the settings name none."""
        entries = self._entries()
        chosen = [replace(op, candidate=self.candidates.get(op.name, op.candidate)) for op in self.operators(entries)]
        if self.shapes is not None:
            entries = {op.name: Entry(checked_shapes(self.shapes, "workload.shapes")) for op in chosen}
        return [suite.select(op, entries, self.level, self.dtypes or dtypes, large_too=large_too) for op in chosen]

    def cases(self, run: Run, folder: Path) -> list[Case]:
        from runner.stages.workload.operators.cases import make_cases

        if run.settings.dtype.math == "fp8" or run.settings.dtype.name in RUNNABLE:
            raise InputError(
                f"dtype={run.settings.dtype.name} converts a model's linear layers, so it does not apply to "
                "workload=operators."
            )
        if self.shape_file is not None:
            run.record_source(self.shape_file)
        with run.importing("workload.modules") if self.modules else nullcontext():
            named = [run.settings.dtype.name] if run.settings.dtype.explicit else []
            selection = self.selection(named, large_too=run.device.is_accelerator)
        if not self.ops and (unused := suite.unused_keys(self._entries(), [each.operator for each in selection])):
            log.warning("%d keys of the shape file match no chosen operator: %.150s", len(unused), ", ".join(unused))
        count = sum(len(each.shapes) * len(each.dtypes) * len(each.layouts) for each in selection)
        if count > MOST_CASES:
            raise InputError(f"The suite has {count:,} cases, and the limit is {MOST_CASES:,}. Narrow workload.ops.")
        return [case for selected in selection for case in make_cases(selected, self.step, run)]

    def _entries(self) -> dict[str, Entry]:
        return {} if self.shape_file is None else read_shape_file(self.shape_file)


def _names(value: object) -> list[str]:
    """One name needs no brackets."""
    return [str(item).strip() for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]
