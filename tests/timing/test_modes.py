import time
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch

from runner.devices.base import Budget
from runner.devices.cpu import Cpu
from runner.errors import RunError
from runner.profiles.events import Kernel
from runner.timing.modes import KernelTimers, operator_timer, restoring, seconds_between
from runner.timing.sampling import Sampler
from runner.timing.timer import Timer


def in_a_row(*records):
    return [Kernel(name, start, seconds) for start, (name, seconds) in enumerate(records)]


def test_a_calls_kernels_are_summed_not_averaged():
    flush = [("fill", 9), ("reduce", 9)]
    kernels = in_a_row(*flush, ("a", 1), ("fill", 2), *flush, *flush, ("reduce", 4), *flush)
    assert seconds_between(["fill", "reduce"], kernels) == [3, 0, 4]


class CpuAsAccelerator(Cpu):
    """The path that accelerators take, on the real records of the CPU's profiler."""

    is_accelerator = True
    cache_bytes = 2**16
    operator_budget = Budget(0.01, 0.01)


def test_kernel_time_leaves_out_the_host_and_the_flush():
    x = torch.ones(8, 8)
    idle, busy = KernelTimers(CpuAsAccelerator())([lambda: time.sleep(0.002), lambda: x.amax(1)])(5)
    assert idle == [0] * 5
    assert len(busy) == 5 and min(busy) > 0, "a case that runs the flush's own kernel is told apart from it"


def test_no_records_is_an_error_and_not_a_time(monkeypatch):
    monkeypatch.setattr("runner.profiles.cpu.record", lambda recorded, trace: nullcontext())
    with pytest.raises(RunError, match="no kernel records"):
        KernelTimers(CpuAsAccelerator())([list])(3)


def test_a_restore_is_no_part_of_a_wall_time():
    (samples,) = restoring(partial(operator_timer, Cpu()), [list], [partial(time.sleep, 0.05)])(3)
    assert len(samples) == 3 and min(samples) < 0.05


def test_a_restore_is_no_part_of_a_kernel_time(monkeypatch):
    launched = []

    class Recording(Cpu):
        is_accelerator = True
        cache_bytes = 1

        def synchronize(self):
            launched.append(Kernel("flush", 0, 1))

    @contextmanager
    def record(recorded, trace):
        launched.clear()
        yield
        recorded.kernels = list(launched)

    monkeypatch.setattr("runner.profiles.cpu.record", record)

    def launch(seconds):
        return lambda: launched.append(Kernel("work", 0, seconds))

    take = restoring(KernelTimers(Recording()), [launch(2), launch(3)], [launch(100), list])
    assert take(2) == [[2, 2], [3, 3]]


def test_a_plain_callable_is_timed():
    short, long = Timer(Cpu()).time(partial(time.sleep, 0.001), partial(time.sleep, 0.02))
    assert 0.001 <= min(short.samples) < 0.02 <= long.median
    assert short.mode == "operator" and short.warmup.calls > 0 and len(short.samples) == len(long.samples)


def test_a_graph_of_a_step_that_writes_is_captured_and_replayed_on_restored_inputs():
    x, seen = torch.zeros(1), []

    class Replaying(CpuAsAccelerator):
        def capture_graph(self, work):
            work()
            return work

    sampler = Sampler(Budget(1, 1), warmup=1, iters=3)
    timer = Timer(Replaying(), "graph")
    (timing,) = timer.time(lambda: seen.append(x.add_(1).item()), sampler=sampler, restores=[partial(x.fill_, 5)])
    assert seen == [6] * 5 and "one replay" in timing.equivalent
