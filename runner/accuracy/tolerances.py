"""How far a right result may be off, as a share of its tensor's size. It imports without torch."""

from dataclasses import dataclass


@dataclass
class Tolerance:
    """An element may differ by `atol` plus `rtol` times the largest magnitude in its tensor."""

    rtol: float = 0.0
    atol: float = 1e-5


# By format, coarsest first.
# - Rounding is allowed against a higher precision. It is one unit in the last place of the short formats. The long ones
#   leave room for another order of summing, or a fast exponential.
# - rtol is allowed where there is only eager to compare with, whose own error is then unknown.
_TABLE = {
    # format: rounding, rtol
    "bf16": (2.0**-7, 3e-2),
    "fp16": (2.0**-10, 4e-3),
    "tf32": (2.0**-10, 4e-3),
    "fp32": (1e-5, 1e-4),
    "fp64": (1e-12, 1e-9),
}
ROUNDING = {name: rounding for name, (rounding, _) in _TABLE.items()}
CHECK_FACTOR = 3.0
"""How many times eager's own error is allowed by default."""


def default_tolerances() -> dict[str, Tolerance]:
    return {name: Tolerance(rtol) for name, (_, rtol) in _TABLE.items()}
