"""A point of a sweep where nothing forks, as on Ascend, against a fresh process."""

import tempfile
from pathlib import Path

from tests.ascend.stand_in import environment
from tests.benchmarks.bench_sweep import NO_FORK, POINTS, SOCS, UNCOMPILED, fresh_processes, sweep
from tests.benchmarks.harness import Comparison


def per_point(what, scratch, device, settings, **options):
    """A preset changes no work, so one fresh process for each dtype stands for all."""
    points = POINTS[:: len(SOCS)]
    fresh = fresh_processes(scratch / "fresh", f"device={device}", *UNCOMPILED, points=points, **options)
    ours = sweep(scratch / "sweep", f"device={device}", *settings, **options)
    return Comparison(what, ours / len(POINTS), fresh / len(points), "a fresh process", target=2)


def measure(device):
    with tempfile.TemporaryDirectory() as name:
        if device == "cpu":
            yield per_point("a point on the Ascend stand-in", Path(name), "npu", UNCOMPILED, env=environment())
        else:
            yield per_point("a point with no fork", Path(name), device, NO_FORK)
