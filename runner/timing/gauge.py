"""How fast the host is just now. A shared one drifts by tens of percent, which `compare` must not take for a change."""

from functools import lru_cache, partial
from statistics import median
from time import perf_counter

import numpy
import torch

from runner.devices.cpu import Cpu
from runner.timing.modes import Step, operator_timer

SIDE = 384
BYTES_READ = 64 * 2**20
SAMPLES = 9


def read_gauges() -> dict[str, float]:
    """The seconds of two fixed pieces of work. The short cases of a suite share one reading a second."""
    return _reading(int(perf_counter()))


@lru_cache(maxsize=1)
def _reading(second: int) -> dict[str, float]:
    # In float64, which no setting of a run affects.
    matrix = torch.ones(SIDE, SIDE, dtype=torch.float64, device="cpu")
    # NumPy asks for huge pages. Touching small ones for the first time takes longer than all the samples.
    buffer = torch.from_numpy(numpy.ones(BYTES_READ // 8))
    works: dict[str, Step] = {
        "compute": partial(torch.mm, matrix, matrix, out=torch.zeros_like(matrix)),
        "memory": buffer.sum,
    }
    return {name: median(operator_timer(Cpu(), [work])(SAMPLES)[0]) for name, work in works.items()}
