"""Whether a candidate gives the reference's result."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from runner.devices.dtypes import short_name
from runner.errors import RunError
from runner.pipeline import Facts

log = logging.getLogger(__name__)

# About one unit in the last place of the short formats. The long ones leave room for another order of summing.
TOLERANCES = {
    "bf16": 2**-7,
    "amp_bf16": 2**-7,
    "fp16": 2**-10,
    "tf32": 2**-9,
    "fp32": 1e-5,
    "complex64": 1e-5,
    "fp64": 1e-12,
    "complex128": 1e-12,
}
WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
ONE_ELEMENT_MAY_ERR_TIMES = 8
CHUNK_ELEMENTS = 2**24


class Result(NamedTuple):
    name: str
    tensor: torch.Tensor


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(WIDER.get(tensor.dtype, tensor.dtype))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The larger of the error of the whole and, with more room, that of the worst element.

    An element is judged against its own size plus the typical size, since a sum may cancel to nearly nothing.
    """
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    chunks = zip(actual.flatten().split(CHUNK_ELEMENTS), expected.flatten().split(CHUNK_ELEMENTS), strict=True)
    return max(_error_of_chunk(*pair) for pair in chunks)


def _error_of_chunk(actual: torch.Tensor, expected: torch.Tensor) -> float:
    dtype = torch.promote_types(expected.dtype, torch.float32)
    actual, expected = actual.to(dtype), expected.to(dtype)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    gap = (actual - expected).abs().masked_fill_(same, 0)
    size = expected.abs().nan_to_num_(0, 0, 0)
    tiny = torch.finfo(size.dtype).tiny
    # Scaled first, so that no square overflows.
    largest = size.max().clamp_min(tiny)
    gap, size = gap.div_(largest), size.div_(largest)
    typical = size.square().mean().sqrt().clamp_min(tiny)
    whole, worst = gap.square().mean().sqrt() / typical, (gap / (size + typical)).max()
    error = float(torch.maximum(whole, worst / ONE_ELEMENT_MAY_ERR_TIMES))
    return math.inf if math.isnan(error) else error


def judge(
    actual: list[Result], expected: list[Result], precise: Callable[[], list[Result]], dtype: str, given: float | None
) -> Facts:
    """Raises `RunError` on a wrong result. `precise` runs the reference in a wider dtype."""
    if len(actual) != len(expected):
        raise RunError(f"Wrong result: the candidate gives {len(actual)} tensors, the reference {len(expected)}.")
    exact: list[Result] | None = None
    judged = [(0.0, 0.0)]
    for position, ((name, got), (_, wanted)) in enumerate(zip(actual, expected, strict=True)):
        if _form(got) != _form(wanted):
            raise RunError(f"Wrong result: {name} is {_form(got)}, where the reference gives {_form(wanted)}.")
        own = max(TOLERANCES.get(dtype, 0), TOLERANCES.get(short_name(wanted.dtype), 0))
        error, tolerance = relative_error(got, wanted), own if given is None else given
        if error > tolerance and wanted.dtype in WIDER:
            # Eager code rounds after every step, so a fused kernel may differ from it by being the more exact.
            exact = _try(precise) if exact is None else exact
            if exact:
                eager_error = relative_error(wanted, exact[position].tensor)
                error = relative_error(got, exact[position].tensor)
                tolerance = max(tolerance, 2 * eager_error if math.isfinite(eager_error) else 0)
        if error > tolerance:
            how = f"by a relative error of {error:.2g}, where {tolerance:.2g} is allowed" if error < math.inf else ""
            raise RunError(f"Wrong result: {name} differs from the reference's {how}".rstrip() + ".")
        judged.append((error, tolerance))
    error, tolerance = max(judged)
    return {"passed": True, "error": error, "tolerance": tolerance}


def _form(tensor: torch.Tensor) -> str:
    return f"{short_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device.type}"


def _try(precise: Callable[[], list[Result]]) -> list[Result]:
    """Empty where the wider dtype is too large or unsupported: the verdict against eager then stands."""
    try:
        return precise()
    except RuntimeError:
        log.debug("The reference did not run in a wider dtype", exc_info=True)
        return []
