"""The formulas that users and other stages add. They override ours."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from runner.errors import InputError
from runner.flops.work import Formula, Work
from runner.torch_private import dispatch
from runner.undo import UndoLog

SomeFormula = TypeVar("SomeFormula", bound=Formula)

REGISTERED: dict[str, Formula] = {}


def names_an_operator(target: str) -> bool:
    return "::" in target


def check_target(target: str) -> None:
    owner, _, name = target.rpartition("::" if names_an_operator(target) else ":")
    if not owner or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"'{target}' is not a valid target for a FLOP formula. "
            "Write a Python function as pkg.module:attr.path, or an operator as namespace::name."
        )


def register_formula(target: Any, formula: Formula, undo: UndoLog | None = None) -> None:
    """Count an operator (`namespace::name`, or the operator itself) or a function (`module:attr.path`) by `formula`.

    It holds until `undo` unwinds, or else for the life of the process.
    """
    if not callable(formula):
        raise InputError(f"The FLOP formula for {target} must be a function, not {formula!r}.")
    name = dispatch.name_of(target)
    check_target(name)
    if names_an_operator(name):
        name = name.partition(".")[0]
    (undo or UndoLog()).set_item(REGISTERED, name, formula)


def formula_for(*targets: Any, undo: UndoLog | None = None) -> Callable[[SomeFormula], SomeFormula]:
    """`register_formula` as a decorator on the formula."""

    def register(formula: SomeFormula) -> SomeFormula:
        for target in targets:
            register_formula(target, formula, undo)
        return formula

    return register


def with_backward(formula: Formula, times: float) -> Formula:
    """The same formula, for a function whose backward pass does `times` the work of its forward."""

    def both(*args: Any, **kwargs: Any) -> Work | None:
        work = formula(*args, **kwargs)
        if work is None:
            return None
        work = work if isinstance(work, Work) else Work(work)
        backward = Work(round(work.flops * times), full_square=round(work.square * times))
        return replace(work, backward=backward, backward_without=None)

    return both
