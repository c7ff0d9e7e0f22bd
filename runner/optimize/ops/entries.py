"""Proof that a swap is in the code that runs, eager or compiled."""

from collections import Counter

import torch

ENTRIES: Counter[str] = Counter()
"""By target, how often a swap was called or traced."""


@torch.compiler.assume_constant_result
def note_entry(target: str) -> None:
    """Runs at each eager call, and once while Dynamo traces the caller. It adds nothing to the graph."""
    ENTRIES[target] += 1
