"""A stage that looks at the command's other servers. Importing it gives the CPU the path of Ascend."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.benchmarks.no_fork import NoFork


def spares():
    others = (child for child in psutil.Process(os.getppid()).children() if child.pid != os.getpid())
    return [child for child in others if "runner.isolation.server" in " ".join(child.cmdline())]


def become(is_stopped):
    """A signal takes effect when its process is next scheduled."""
    deadline = time.monotonic() + 30
    while any((spare.status() == psutil.STATUS_STOPPED) != is_stopped for spare in spares()):
        assert time.monotonic() < deadline, f"a spare is {'not ' * is_stopped}stopped"
        time.sleep(0.01)


@dataclass
class Spy(NoFork):
    hang_in: str | None = None
    variable: str = ""

    def environment(self, settings):
        return {"SPY_READ_AT_IMPORT": self.variable}

    def run(self, run, folder):
        super().run(run, folder)
        become(is_stopped=False)
        with run.alone_on_device():
            become(is_stopped=True)
            if self.hang_in:
                Path(self.hang_in).touch()
                time.sleep(600)
        become(is_stopped=False)
        assert f"SPY_READ_AT_IMPORT={self.variable}" in Path("/proc/self/environ").read_text().split("\0")
        return {"pid": os.getpid(), "spares": [spare.pid for spare in spares()]}
