"""What a chip is asked to do: one kernel or one collective, by its sizes alone. Dtypes have their short names."""

import math
from dataclasses import dataclass
from typing import Literal

ITEM_BYTES = {"fp64": 8, "fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "int8": 1, "fp4": 0.5, "int4": 0.5}

MemoryClass = Literal[
    "pointwise", "strided", "transpose", "cast", "copy", "fill", "concat", "reduction", "column_reduction", "norm",
    "norm_backward", "softmax", "index", "scatter", "sort", "pool", "optimizer", "fused",
]  # fmt: skip
"""`pointwise` and `copy` have dense operands of one shape and dtype. With a broadcast or a view they are `strided`,
with rows that run different ways `transpose`, and with mixed dtypes `cast`. `fused` is a kernel that a compiler made,
or one of ours."""
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send"]
HostMode = Literal["eager", "compiled", "graph"]


@dataclass(frozen=True)
class Matmul:
    """`batch` products of [m, k] by [k, n]."""

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    batch: int = 1
    layout: str = "nt"
    """`t` for each operand that is a transposed view. A linear layer's forward is nt, and its gradients nn and tn."""
    weight_dtype: str | None = None
    """Of the second operand, where it is stored in a shorter format than the product is computed in."""

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> float:
        item = ITEM_BYTES[self.dtype]
        weights = self.k * self.n * ITEM_BYTES[self.weight_dtype or self.dtype]
        return self.batch * (self.m * self.k * item + weights + self.m * self.n * max(item, 2))


@dataclass(frozen=True)
class GroupedMatmul:
    """One kernel for `groups` products. The sizes are one group's, and the mean where the groups differ."""

    groups: int
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "nt"

    @property
    def as_batch(self) -> Matmul:
        return Matmul(self.m, self.n, self.k, self.dtype, self.groups, self.layout)

    @property
    def flops(self) -> float:
        return self.as_batch.flops

    @property
    def bytes(self) -> float:
        return self.as_batch.bytes


@dataclass(frozen=True)
class Attention:
    """One call of a fused attention operator. Attention in plain operators is matmuls and memory-bound kernels."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    dtype: str = "bf16"
    causal: bool = False
    window: int | None = None
    """The keys that a query sees, where the kernel skips the others."""
    masked: bool = False
    """Whether it reads a dense mask or bias."""
    dropout: bool = False
    backward: bool = False
    kernel: str = "default"
    """cudnn, flash, efficient or flex. `default` is what torch's attention picks on the chip."""

    @property
    def pairs(self) -> float:
        """The scores of one head that are not skipped."""
        span = min(self.window or self.keys, self.keys)
        if not self.causal:
            return self.queries * span
        # The last query sees the last key, so only the early queries see less than the span.
        short = max(0, span - (self.keys - self.queries) - 1)
        return self.queries * span - min(short, self.queries) * (2 * short - min(short, self.queries) + 1) / 2

    @property
    def flops(self) -> float:
        """As executed: the backward pass computes the scores again."""
        return (10 if self.backward else 4) * self.batch * self.heads * self.pairs * self.head_size

    @property
    def bytes(self) -> float:
        rows = self.heads * self.queries + self.kv_heads * self.keys
        return (4 if self.backward else 2) * self.batch * rows * self.head_size * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Convolution:
    """The forward pass, or one of its two gradients. The sizes are always the forward's."""

    batch: int
    in_channels: int
    out_channels: int
    input_size: tuple[int, ...]
    output_size: tuple[int, ...]
    filter_size: tuple[int, ...]
    groups: int = 1
    dtype: str = "bf16"
    direction: Literal["forward", "input_grad", "weight_grad"] = "forward"
    channels_last: bool = False

    @property
    def flops(self) -> float:
        taps = self.in_channels // self.groups * math.prod(self.filter_size)
        return 2 * self.batch * math.prod(self.output_size) * self.out_channels * taps

    @property
    def bytes(self) -> float:
        images = self.in_channels * math.prod(self.input_size) + self.out_channels * math.prod(self.output_size)
        weights = self.out_channels * self.in_channels // self.groups * math.prod(self.filter_size)
        return (self.batch * images + weights) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class MemoryBound:
    """An operator with no matrix work."""

    kind: MemoryClass
    bytes: float
    """Read and written, each operand once. A broadcast operand counts as it is stored."""
    elements: int = 0
    """Of the largest operand. Without it, they are guessed from the bytes."""
    operator: str = ""
    """Such as `_log_softmax_backward_data`. Where the chip has figures for it, they win over those of its class."""
    dtype: str = ""
    """Of the result."""
    row: int = 0
    """How many elements each result is reduced or normalised over."""

    @property
    def flops(self) -> float:
        return 0


Kernel = Matmul | GroupedMatmul | Attention | Convolution | MemoryBound


@dataclass(frozen=True)
class Collective:
    kind: CollectiveKind
    bytes: float
    """Of the whole tensor: an all-gather's output, a reduce-scatter's input, one rank's input otherwise."""
    ranks: int
    stride: int = 1
    """The distance between neighbours of the group, in ranks. With `ranks`, it says which links the group crosses."""
