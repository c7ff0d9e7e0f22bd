"""Our formulas, by operator (`namespace::name`) or hooked function (`module:attr.path`)."""

import fnmatch
import re
from functools import lru_cache
from typing import Any

from runner.flops.formulas import (
    ascend,
    attention,
    convolutions,
    flash_attn,
    flex,
    launches,
    matmuls,
    matrix_free,
    recurrent,
)
from runner.flops.registry import REGISTERED, names_an_operator
from runner.flops.work import Formula
from runner.torch_private import dispatch

POSITIONAL: dict[str, Formula] = (
    matmuls.FORMULAS | attention.FORMULAS | flex.FORMULAS | flash_attn.FORMULAS | launches.FORMULAS | ascend.FORMULAS
)
NAMED: dict[str, Formula] = convolutions.NAMED | attention.NAMED | flash_attn.NAMED | recurrent.NAMED
"""These get every argument by the name that the operator's schema gives it."""
BUILT_IN_HOOKS = {target: formula for target, formula in POSITIONAL.items() if not names_an_operator(target)}
MATRIX_FREE = re.compile("|".join(map(fnmatch.translate, (*matrix_free.PATTERNS, *ascend.NO_MATRIX_WORK))))


def holds_no_matrix_work(name: str) -> bool:
    return bool(MATRIX_FREE.match(name) or MATRIX_FREE.match(name.removesuffix("_")))


def formula_of(op: Any) -> Formula | None:
    """For an operator overload or a higher-order operator. The user's comes before ours."""
    name, ours = our_formula(op)
    return REGISTERED.get(name, ours)


@lru_cache(maxsize=4096)
def our_formula(op: Any) -> tuple[str, Formula | None]:
    schema = dispatch.schema_of(op)
    name = schema.name if schema else f"higher_order::{op.name()}"
    if name not in NAMED:
        return name, POSITIONAL.get(name)
    formula, names = NAMED[name], [argument.name for argument in schema.arguments]
    return name, lambda *args, **kwargs: formula(**dict(zip(names, args, strict=False)), **kwargs)
