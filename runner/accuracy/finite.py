"""A step on NaNs or infinities takes another time than a real one, and any two such results agree."""

import math
from collections.abc import Mapping

import torch

from runner.accuracy.sketch import Special
from runner.errors import RunError
from runner.tensors import plain_parts

# Rare extremes, such as of a quotient in fp16, do not change a step's time.
MOST_INFINITE_SHARE = 0.01


def why_not_finite(special: Special, count: int, *, may_mask: bool = True, spared: float = 0.0) -> str | None:
    """`-inf` beside finite values is how logits and scores are masked. The share `spared` may be infinite besides."""
    if special.nan:
        return f"is NaN in {special.nan:,} of {count:,} values"
    if 0 < count == special.minus_inf:
        return "is -inf throughout"
    infinite = special.plus_inf + special.minus_inf if special.plus_inf or not may_mask else 0
    return f"is infinite in {infinite:,} of {count:,} values" if infinite > spared * count else None


def require_finite(tensors: Mapping[str, torch.Tensor], when: str = "") -> None:
    for name, tensor in tensors.items():
        for part in plain_parts(tensor.detach()):
            if problem := _problem(part):
                in_fp16 = part.dtype == torch.float16
                cause = "fp16 ends at 65,504, so try dtype=bf16" if in_fp16 else "Check the inputs and the weights"
                raise RunError(f"Not finite{when}: {name} {problem}, so its time would not be a real step's. {cause}.")


def _problem(tensor: torch.Tensor) -> str | None:
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if not values.is_floating_point() or not values.numel() or values.is_meta or "float4" in str(values.dtype):
        return None
    values = values.bfloat16() if values.itemsize == 1 else values
    # One pass with no copy, which keeps a NaN.
    if math.isfinite(values.amax()):
        return None
    special = Special(*(int(is_kind(values).sum()) for is_kind in (torch.isnan, torch.isposinf, torch.isneginf)))
    return why_not_finite(special, values.numel(), spared=MOST_INFINITE_SHARE)
