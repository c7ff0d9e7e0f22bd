"""Activations with their slopes, and the draw of dropout, for use inside other kernels."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# The argument of the sigmoid in GELU's tanh form is x * (LINEAR + CUBIC * x**2).
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(0.044715 * LINEAR.value)
QUICK = tl.constexpr(1.702)
LOG2_DENSITY = tl.constexpr(-0.5 * math.log2(2 * math.pi))


@triton.jit
def inverse(x: tl.tensor, PTX: tl.constexpr = False) -> tl.tensor:
    """Of a positive number. With PTX, which only NVIDIA's chips run, of any."""
    # These and exp2 are one instruction each, where exp and a division add checks of range that are not needed here.
    if PTX:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        root = tl.rsqrt(x)
        result = root * root
    return result


@triton.jit
def sigmoid(x: tl.tensor, PTX: tl.constexpr = False) -> tl.tensor:
    return inverse(1.0 + tl.exp2(x * -LOG2_E), PTX)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2.0 * sigmoid(2.0 * x) - 1.0


@triton.jit
def share_of(x: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr = False) -> tuple[tl.tensor, ...]:
    """For an activation x * share: the share, and the slope of its logarithm."""
    if ACTIVATION == "gelu":
        share, density, mills_ratio = _normal(x, PTX)
        rise = tl.where(x < 0, inverse(mills_ratio, PTX), density * inverse(share, PTX))
    elif ACTIVATION == "gelu_tanh":
        square = tl.minimum(x * x, 1e4)
        share = inverse(1.0 + tl.exp2(x * (square * (-LOG2_E * CUBIC) - LOG2_E * LINEAR)), PTX)
        steepness = LINEAR + 3 * CUBIC * square
        rise = steepness - share * steepness
    else:
        STEEPNESS: tl.constexpr = QUICK if ACTIVATION == "quick_gelu" else 1.0
        share = sigmoid(STEEPNESS * x, PTX)
        rise = (1.0 - share) * STEEPNESS
    return share, rise


@triton.jit
def _normal(x: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The normal distribution to 7.5e-8 (Abramowitz and Stegun, 26.2.17), its density, and its tail over that."""
    density, t = tl.exp2(x * x * (-0.5 * LOG2_E) + LOG2_DENSITY), inverse(1.0 + 0.2316419 * tl.abs(x), PTX)
    ratio = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, density * ratio, 1.0 - density * ratio), density, ratio


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The value and the slope."""
    if ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif ACTIVATION == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2.0 * positive
    elif ACTIVATION == "gelu":
        share, density, _ = _normal(x, PTX)
        value, slope = x * share, share + x * density
    else:
        share, rise = share_of(x, ACTIVATION, PTX)
        value = x * share
        slope = share + value * rise
    return value, slope


@triton.jit
def is_kept(row_draws: tl.tensor, column_draws: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Dropout from one random odd int32 for each row and each column. Their wrapped product is uniform."""
    return row_draws * column_draws >= threshold
