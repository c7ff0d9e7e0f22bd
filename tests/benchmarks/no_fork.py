"""A stage that gives any device the path of Ascend, where no server forks. The server imports it with the plan."""

import os
from dataclasses import dataclass

from runner.devices.cpu import Cpu
from runner.devices.cuda import Cuda
from runner.pipeline import Stage

Cpu.ever_forks = Cuda.ever_forks = False


@dataclass
class NoFork(Stage):
    def run(self, run, folder):
        # A server leads its session, and a forked worker does not.
        assert os.getsid(0) == os.getpid()
