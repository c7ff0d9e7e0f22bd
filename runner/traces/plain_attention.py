"""Whether attention was written as plain matmuls under a mask. The counter leaves the hidden pairs out of those."""

from math import prod

from runner.profiles.events import Dims

MASKING = {f"aten::{name}" for name in ("add", "add_", "masked_fill", "masked_fill_", "where")}
PLAIN_ATTENTION = (
    "Attention written as plain matmuls is counted whole, since a trace does not show what its mask hides."
)


class PlainAttention:
    def __init__(self) -> None:
        self.is_found = self.is_watching = False
        self._scores: tuple[int, Dims] | None = None
        self._is_masked = self._has_softmax = False

    def see_product(self, left: Dims, output: Dims, shows_every_operator: bool) -> None:
        """A batched one. In compiled code, the mask and the softmax between two of them do not show."""
        self.is_found |= self._scores == (prod(left), left[-2:]) and self._has_softmax
        self._scores = (prod(output), output[-2:]) if len(output) > 2 else None
        self._is_masked = self._has_softmax = not shows_every_operator
        self.is_watching = not self._has_softmax and not self.is_found

    def see_other_work(self) -> None:
        self._scores, self.is_watching = None, False

    def see(self, name: str) -> None:
        if name in MASKING:
            self._is_masked = True
        elif "softmax" in name:
            self._has_softmax, self.is_watching = self._is_masked, False
