"""Which operators a suite holds, and with which shapes and dtypes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.errors import InputError, unknown
from runner.targets import load_module
from runner.workloads.operators.catalogue import BUILT_IN
from runner.workloads.operators.declaration import FAMILIES, Operator, Shape, family_name
from runner.workloads.operators.shape_file import Entry, as_lists, checked_shapes

LEVELS = ("core", "comprehensive")
BUILT_IN_NAMES = {operator.name for operator in BUILT_IN}


@dataclass(frozen=True)
class Selected:
    """An operator with what it is run on."""

    operator: Operator
    shapes: list[Shape]
    shape_desc: str
    dtypes: list[str]
    layouts: Sequence[str]
    metrics: list[str]
    shapes_are_inherited: bool
    """They come from the entry of a whole family, so one may not suit this operator."""

    def listing(self) -> dict[str, Any]:
        """Under the operator's name this is also an entry of a shape file."""
        family = family_name(self.operator.family)
        return {"family": family, "dtypes": self.dtypes, "shape_desc": self.shape_desc, "shapes": self.shapes}


def declared_in(modules: Sequence[str]) -> dict[str, Operator]:
    """The `Operator`s at the top level of each module, alone or in lists."""
    found: dict[str, Operator] = {}
    for module in modules:
        values = vars(load_module(module)).values()
        items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
        operators = [item for item in items if isinstance(item, Operator)]
        if not operators:
            raise InputError(f"{module} declares no operator. Give it a line such as `my_op = Operator(...)`.")
        for operator in operators:
            if found.setdefault(operator.name, operator) is not operator:
                raise InputError(f"Operator {operator.name} is declared twice, the second time in {module}.")
    return found


def choose(
    names: Sequence[str], own: Mapping[str, Operator], entries: Mapping[str, Entry], candidates: Sequence[str] = ()
) -> list[Operator]:
    """By name or family. With none given: those with a candidate, the user's own, the shape file's, or all."""
    known = {operator.name: operator for operator in BUILT_IN} | dict(own)
    for name in candidates:
        if name not in known:
            raise unknown("operator in workload.candidates", name, known)
    if not names:
        names = [*candidates, *own] or [name for name in known if any(key in entries for key in _keys(known[name]))]
        if entries and not names:
            raise unknown("operator in the shape file", next(iter(entries)), known)
    chosen: dict[str, Operator] = {}
    for typed in names or ["all"]:
        name = typed if typed in known else family_name(typed)
        if name in known:
            chosen[name] = known[name]
        elif name in FAMILIES or name == "all":
            chosen |= {key: op for key, op in known.items() if name in ("all", family_name(op.family))}
        else:
            raise InputError(
                f"{unknown('operator or family', typed, [*known, *FAMILIES])} `python -m runner operators` lists them."
            )
    return list(chosen.values())


def _keys(operator: Operator) -> Iterator[str]:
    """Of a shape file, the nearest first."""
    shapes, family = operator.default_shapes, family_name(operator.family)
    yield operator.name
    yield from (key for key in shapes.keys if key != "Benchmark")
    # A family's shapes have one form, which a member such as `mv` or `conv3d` does not take.
    form = operator.family_defaults.shapes.desc
    if form.endswith(shapes.desc) or shapes.desc.endswith(form):
        yield family
    yield from (key for key in shapes.keys if key == "Benchmark")


def unused_keys(entries: Mapping[str, Entry], operators: Sequence[Operator]) -> list[str]:
    return sorted(entries.keys() - {key for operator in operators for key in _keys(operator)})


def _is_sizes(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_sizes, value))
    return value in ("same", "valid") or (isinstance(value, int) and value >= 0)


def select(
    operator: Operator, entries: Mapping[str, Entry], level: str, dtypes: Sequence[str], *, large_too: bool
) -> Selected:
    """The operator's own entry wins, then its family's, then the defaults. Entries are never merged."""
    defaults, family, is_core = operator.default_shapes, operator.family_defaults, level == "core"
    key = next((key for key in _keys(operator) if key in entries), None)
    entry = entries[key] if key else Entry([])
    shapes = entry.shapes or [*defaults.core, *(defaults.large if large_too else ())]
    # What the numbers of a user's own operator mean is up to them.
    if operator.name in BUILT_IN_NAMES and (bad := [shape for shape in entry.shapes if not _is_sizes(shape)]):
        raise InputError(f"{key}: sizes are whole numbers from 0 up, and {as_lists(bad[0])} holds another.")
    return Selected(
        operator=operator,
        shapes=checked_shapes([*shapes, *(() if is_core else defaults.more)], f"Operator {operator.name}"),
        shape_desc=entry.desc or defaults.desc,
        dtypes=list(dtypes or operator.default_dtypes),
        layouts=family.layouts[:1] if is_core else family.layouts,
        metrics=[*family.metrics, *(() if is_core else family.more_metrics)],
        shapes_are_inherited=key not in (None, operator.name),
    )
