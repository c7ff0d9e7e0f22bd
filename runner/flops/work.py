"""What a formula gives."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from fractions import Fraction


@dataclass(frozen=True)
class Work:
    """The matrix work of one call. A formula with nothing more to say returns `flops` as a plain number."""

    flops: int
    recomputed: int = 0
    """What the kernel works out a second time. It is in hardware FLOPs only."""
    full_square: int | None = None
    """`flops` with every query-key pair taken as visible, where that is more."""
    dtype: str | None = None
    """The format of the multiplications. None: that of the first floating-point or quantised argument."""
    note: str | None = None
    """What had to be assumed, or what a reader of the count should know."""
    backward: Work | None = None
    """For a hooked function: the work of its backward pass. None leaves that to be counted as it runs."""
    backward_without: Callable[[Collection[int]], Work] | None = None
    """The same for a pass that wants no gradient for some arguments, given by `id`, as `torch.autograd.grad` may."""

    @property
    def square(self) -> int:
        return self.flops if self.full_square is None else self.full_square

    def __add__(self, other: Work) -> Work:
        return Work(
            self.flops + other.flops,
            self.recomputed + other.recomputed,
            self.square + other.square,
            self.dtype or other.dtype,
            self.note or other.note,
        )

    def __mul__(self, times: int) -> Work:
        return replace(
            self, flops=self.flops * times, recomputed=self.recomputed * times, full_square=self.square * times
        )


@dataclass(eq=False, slots=True)
class Entry:
    """One counted call. How much of it the model needs shows only later in the step."""

    name: str
    work: Work
    dtype: str
    phase: str
    module: str
    forward: Entry | None = None
    """For a gradient, the call that it is the gradient of."""
    visible: Fraction | int = 1
    """For attention written as plain matmuls, the share of its pairs that the mask leaves."""


Formula = Callable[..., int | Work | None]
"""Takes a call's own arguments. None means that it cannot tell."""

HIDES = -9984.0
"""An additive mask hides a pair from here down. It is BERT's -10,000 as bf16 rounds it."""

UNKNOWN_MASK = "An attention mask's values could not be known, so all query-key pairs are counted."
UNKNOWN_LENGTHS = "The lengths of packed sequences could not be known, so each is counted as the longest."
ASSUMED_ROUTING = "A top-k choice could not be known on meta, so tokens were taken to spread evenly over the choices."
UNKNOWN_BIAS = "An attention bias could not be known on meta, so only the mask joined to it was taken to hide pairs."
DENSE_MASK = "Attention is given a dense mask. Only the visible pairs count, though most kernels compute all pairs."
ASSUMED_KEYS = (
    "Which keys a sparse attention chooses could not be known on meta, so any of the visible ones were taken."
)
UNKNOWN_ROUTING = "Which experts a token is routed to could not be known on meta, so all that ran are counted."
EXPECTED_EXPERTS = "The bytes assume that tokens are routed to experts at random."
IGNORED_AUTOCAST = "The step turns autocast on, which does nothing on meta, so the dtypes are those without autocast."
GUESSES = (
    *(UNKNOWN_MASK, UNKNOWN_LENGTHS, ASSUMED_ROUTING, ASSUMED_KEYS, UNKNOWN_ROUTING, IGNORED_AUTOCAST),
    EXPECTED_EXPERTS,
)
"""The notes that a count on a real device would settle."""
