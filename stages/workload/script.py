"""`workload=script`: the user's own job, watched as it runs."""

from dataclasses import dataclass
from pathlib import Path

from runner.errors import InputError
from runner.pipeline import Facts, Run, Stage
from runner.scripts.settings import Script


@dataclass
class ScriptWorkload(Script, Stage):
    def run(self, run: Run, folder: Path) -> Facts | None:
        raise InputError("A script runs in its own process, so it must be the stage named workload.")
