"""The arguments of the built-in operators, from a shape. Shapes mean what they mean in FlagGems' files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from runner.workloads.operators.declaration import Inputs, Shape

if TYPE_CHECKING:
    from runner.workloads.operators.tensors import Tensors

Arguments = Sequence[Any]
EPSILON = 1e-5


def alike(count: int, *rest: object) -> Inputs:
    """So many tensors of the shape, then `rest`."""
    return lambda make, shape: (*(make(shape) for _ in range(count)), *rest)


def listed(count: int, *rest: object) -> Inputs:
    return lambda make, shape: ([make(shape) for _ in range(count)], *rest)


def positive(make: Tensors, shape: Shape) -> Arguments:
    return (make.positive(shape),)


def over_positive(make: Tensors, shape: Shape) -> Arguments:
    return make(shape), make.positive(shape)


def half_equal(make: Tensors, shape: Shape) -> Arguments:
    first = make(shape)
    return first, first.where(make.mask(shape), make(shape))


def reduced_dim(shape: Shape) -> int:
    return min(1, len(shape) - 1)


def reduced(make: Tensors, shape: Shape) -> Arguments:
    return make(shape), reduced_dim(shape)


def rarely(value: bool) -> Inputs:
    """About half the rows hold `value` somewhere, so that `any` and `all` have both answers."""

    def inputs(make: Tensors, shape: Shape) -> Arguments:
        dim = reduced_dim(shape)
        chance = 0.7 / max(1, shape[dim])
        return make.mask(shape, chance if value else 1 - chance).to(make.dtype), dim

    return inputs


def classified(make: Tensors, shape: Shape) -> Arguments:
    rows, classes = shape
    return make(shape), make.indices([rows], classes)


def layer_norm(make: Tensors, shape: Shape) -> Arguments:
    normalised = tuple(shape[1:] or shape)
    return make(shape), normalised, make(normalised), make(normalised)


def rms_norm(make: Tensors, shape: Shape) -> Arguments:
    return make(shape), (shape[-1],), make(shape[-1:]), EPSILON


def group_norm(make: Tensors, shape: Shape) -> Arguments:
    channels = shape[1]
    return make(shape), channels if channels % 2 else channels // 2, make([channels]), make([channels])


def per_channel_norm(make: Tensors, shape: Shape) -> Arguments:
    """With the batch's own statistics, as in training."""
    return make(shape), None, None, make([shape[1]]), make([shape[1]]), True


def matmul(*, batched: bool = False, added: bool = False) -> Inputs:
    def inputs(make: Tensors, shape: Shape) -> Arguments:
        b, m, n, k = shape
        batch = [b] * batched
        addend = [make([*batch, m, n])] if added else []
        return *addend, make([*batch, m, k]), make.matrix([*batch, k, n])

    return inputs


def linear(make: Tensors, shape: Shape) -> Arguments:
    b, m, n, k = shape
    return make([b, m, k]), make([n, k]), make([n])


def matrix_and_vector(make: Tensors, shape: Shape) -> Arguments:
    _, n = shape
    return make(shape), make([n])


def two_vectors(make: Tensors, shape: Shape) -> Arguments:
    m, n = shape
    return make([m]), make([n])


def convolution(dims: int, *, transposed: bool = False) -> Inputs:
    def inputs(make: Tensors, shape: Shape) -> Arguments:
        if len(shape) != 2 * dims + 6:
            raise ValueError(f"it needs {2 * dims + 6} numbers")
        batch, channels, *sizes, stride, padding, groups = shape
        image, out_channels, kernel = sizes[:dims], sizes[dims], sizes[dims + 1 :]
        filters = (channels, out_channels // groups) if transposed else (out_channels, channels // groups)
        options = {"stride": stride, "padding": padding, "groups": groups}
        return make([batch, channels, *image]), make([*filters, *kernel]), options

    return inputs


def attention(*, causal: bool = False, heads_a_group: int = 1, decode: bool = False, masked: bool = False) -> Inputs:
    def inputs(make: Tensors, shape: Shape) -> Arguments:
        batch, heads, length, width, *rest = shape
        kv_heads, kv_length = rest or (max(1, heads // heads_a_group), length)
        queries = 1 if decode else length
        options: dict[str, Any] = {"is_causal": causal, "enable_gqa": kv_heads != heads}
        if masked:
            options["attn_mask"] = make.constant(make([batch, 1, queries, kv_length]))
        kv = (batch, kv_heads, kv_length, width)
        return make([batch, heads, queries, width]), make(kv), make(kv), options

    return inputs


def rotary(make: Tensors, shape: Shape) -> Arguments:
    _, _, length, width, *_ = shape
    return make(shape[:4]), make.constant(make([length, width])), make.constant(make([length, width]))


def embedding(make: Tensors, shape: Shape) -> Arguments:
    rows, width, *tokens = shape
    return make.indices(tokens or [rows], rows), make([rows, width])


def scattered(make: Tensors, shape: Shape) -> Arguments:
    """Into half of the columns."""
    written = (*shape[:-1], (shape[-1] + 1) // 2)
    return make(shape), -1, make.permutation(shape[-1])[: written[-1]].expand(written).contiguous(), make(written)


def index(make: Tensors, shape: Shape) -> Arguments:
    size, index_sizes = shape
    return make(size), [make.indices(each, below) for each, below in zip(index_sizes, size, strict=False)]


def index_put(make: Tensors, shape: Shape) -> Arguments:
    size, index_sizes, values, *_ = shape
    return *index(make, (size, index_sizes)), make(values), True
