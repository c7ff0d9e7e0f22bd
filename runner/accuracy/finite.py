"""A step on NaNs or infinities takes another time than a real one, and any two such results agree."""

import math
from collections.abc import Mapping

import torch

from runner.errors import RunError
from runner.tensors import plain_parts

# Rare extremes, such as of a quotient in fp16, are no overflow of the step.
MOST_INFINITE_SHARE = 0.01


def require_finite(tensors: Mapping[str, torch.Tensor], when: str = "") -> None:
    """`-inf` beside finite values passes, since that is how logits and scores are masked."""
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
    largest, count = float(values.amax()), values.numel()
    if math.isnan(largest):
        return f"is NaN in {int(values.isnan().sum()):,} of {count:,} values"
    if largest == -math.inf:
        return "is -inf throughout"
    infinite = int(values.isinf().sum()) if largest == math.inf else 0
    return f"is infinite in {infinite:,} of {count:,} values" if infinite > MOST_INFINITE_SHARE * count else None
