"""The settings of a training step, whatever the model. Importing it does not import torch."""

from dataclasses import dataclass
from typing import Any

from runner.errors import InputError, require_range

SELECTIVE = "selective"
MOST_MICRO_BATCHES = 4096
# OmegaConf reads these for a plain flag, but not for a setting that also takes a word.
WORDS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)


@dataclass
class Training:
    checkpointing: Any = False
    """true recomputes each repeated block in the backward pass. `selective` keeps its matmuls and attention."""
    accumulation: int = 1
    """Micro-batches in one step. Their gradients are averaged."""
    clip_norm: float | None = None
    """Clip the norm of all gradients to this before the optimizer's step."""

    def check_training(self, step: str) -> None:
        self.checkpointing = WORDS.get(str(self.checkpointing).lower(), self.checkpointing)
        if self.checkpointing not in (True, False, SELECTIVE):
            raise InputError(f"workload.checkpointing is true, false or {SELECTIVE}, not {self.checkpointing!r}.")
        require_range("workload.accumulation", self.accumulation, 1, MOST_MICRO_BATCHES)
        require_range("workload.clip_norm", self.clip_norm, 1e-12, 1e12)
        if self.accumulation > 1 and step not in ("backward", "train"):
            raise InputError(f"A {step} step has no gradients for workload.accumulation. Use workload.step=train.")
        if self.clip_norm and step != "train":
            raise InputError(f"A {step} step has no optimizer to clip gradients for. Use workload.step=train.")

    def added_work(self) -> dict[str, Any]:
        """For a case's description. Checkpointing only changes how the work is run."""
        accumulation = {"accumulation": self.accumulation} if self.accumulation > 1 else {}
        return accumulation | ({"clip_norm": self.clip_norm} if self.clip_norm else {})
