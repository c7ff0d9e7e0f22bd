"""Whether an operator's candidate gives the reference's result, element by element."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

import torch

from runner.accuracy.check import Rule, compare
from runner.accuracy.finite import require_finite
from runner.accuracy.fp64 import HOST_AGREES_WITHIN, has_fp64
from runner.accuracy.norms import elementwise
from runner.accuracy.tolerances import ROUNDING
from runner.dtypes import short_name
from runner.errors import RunError
from runner.results.records import Check

Tensors = Mapping[str, torch.Tensor]

WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
ROUNDS_AS = {"amp_bf16": "bf16", "complex64": "fp32", "complex128": "fp64"}


def widen(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return tensor.to(device).to(WIDER.get(tensor.dtype, tensor.dtype))


def device_for_wider(dtype: torch.dtype, device: str) -> str:
    """Where the reference can run in a wider dtype than this."""
    return device if dtype.itemsize < 4 or has_fp64(device) else "cpu"


def check_operator(
    actual: Tensors, eager: Tensors, wider: Callable[[], Tensors], dtype: str, rtol: float | None
) -> Check:
    """Raises `RunError` on a wrong result. `wider` runs the reference in a wider dtype, only after a miss."""
    require_finite({f"{name} of the reference": tensor for name, tensor in eager.items()})
    if actual.keys() != eager.keys():
        raise RunError(f"Wrong result: the candidate gives {len(actual)} tensors, the reference {len(eager)}.")
    checks, wider = [], cache(wider)
    for name, wanted in eager.items():
        if _form(actual[name]) != _form(wanted):
            raise RunError(f"Wrong result: {name} is {_form(actual[name])}, where the reference gives {_form(wanted)}.")
        allowed = max(_rounding(dtype), _rounding(short_name(wanted.dtype))) if rtol is None else rtol
        check = compare(actual, {name: wanted}, Rule({elementwise: 1.0}, allowed))
        if not check.passed and wanted.dtype in WIDER:
            # Eager code rounds after every step, so a fused kernel may differ from it by being the more exact.
            with suppress(RuntimeError):  # The wider dtype is too large or unsupported.
                truth = wider()[name]
                eager_error, _ = elementwise(wanted.to(truth.device), truth)
                if truth.device == wanted.device or eager_error < HOST_AGREES_WITHIN:
                    allowed = max(allowed, 2 * eager_error if math.isfinite(eager_error) else 0)
                    rule = Rule({elementwise: 1.0}, allowed)
                    check = compare({name: actual[name].to(truth.device)}, {name: truth}, rule)
        if not check.passed:
            raise RunError(f"Wrong result: {check.reason}.")
        check.tensors = len(eager)
        checks.append(check)
    return max(checks, key=lambda check: (check.error, check.tolerance), default=Check(passed=True))


def _rounding(dtype: str) -> float:
    # One kernel may cut both operands off to TF32 where another rounds them.
    return ROUNDING.get(ROUNDS_AS.get(dtype, dtype), 0.0) * (2 if dtype == "tf32" else 1)


def _form(tensor: torch.Tensor) -> str:
    return f"{short_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device.type}"
