"""What the command tells the processes of a script."""

from dataclasses import dataclass
from pathlib import Path

from runner.pipeline.plan import Plan

VARIABLE = "MFU_RUNNER_JOB"
"""The scratch folder, in which the script's processes find their order."""
ORDER = "order.pickle"


@dataclass
class Order:
    plan: Plan
    folder: Path
    began: float
    """By `time.time`."""
