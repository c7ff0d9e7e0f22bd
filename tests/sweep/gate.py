"""A stage that notes each start of a point, and holds some points until the test lets them go."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from runner.pipeline import Stage


@dataclass
class Gate(Stage):
    point: int = 0
    held: list[int] = field(default_factory=list)

    def run(self, run, folder):
        names = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
        job = "_".join(os.environ[name] for name in names) if names[0] in os.environ else None
        with Path("starts").open("a") as file:
            print(self.point, job or os.environ.get("SLURM_JOB_ID") or os.environ["SUBMITIT_LOCAL_JOB_ID"], file=file)
        while self.point in self.held and not Path("open").exists():
            time.sleep(0.05)
        return {"server": os.getppid()}
