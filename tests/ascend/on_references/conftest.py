"""The Ascend form of the fused ops on a CPU.

torch_npu's operators are their references, and Triton's interpreter runs our kernels.
"""

from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch

from runner.optimize.fused import blocks, layers
from runner.optimize.kernels.npu import AscendKernels
from runner.optimize.kernels.portable import Kernels
from tests.ascend.references import REFERENCES
from tests.optimize.fused.on_device.conftest import interpreter_rounds_as_chips_do  # noqa: F401


@dataclass
class Chip:
    kernels: Kernels = field(default_factory=lambda: AscendKernels(norm_programs=2))
    calls: Counter = field(default_factory=Counter)
    keywords: dict = field(default_factory=dict)
    """By operator, those of its last call."""
    wrong: dict = field(default_factory=dict)
    """By operator, a change to its results."""

    def running(self, reference):
        def call(*arguments, **named):
            name, results = reference.__name__, reference(*arguments, **named)
            self.calls[name] += 1
            self.keywords[name] = named
            return self.wrong[name](results) if name in self.wrong else results

        return call


@pytest.fixture(autouse=True)
def chip(monkeypatch):
    chip = Chip()
    for module in (blocks, layers):
        monkeypatch.setattr(module, "kernels_for", lambda device: chip.kernels if device.type == "cpu" else Kernels())
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for schema, reference in REFERENCES.items():
            library.impl(library.define(schema), chip.running(reference), "CPU")
        yield chip
