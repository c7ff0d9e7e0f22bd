"""How true the timer is, on work of a known length."""

import time
from functools import partial

import torch

from runner.devices.detect import find_kind
from runner.timing.sampling import Sampler
from runner.timing.timer import Timer
from tests.benchmarks.harness import Comparison, seconds_of

MICROSECONDS = (2, 5, 20, 100, 1000)


def median_by(device, timer, work):
    return timer.time(work, sampler=Sampler(device.operator_budget))[0].median


def on_cuda(device):
    from triton.testing import do_bench

    from tests.stages.benchmark.spin_cuda import spin

    timer = Timer(device, "kernel")
    for length in MICROSECONDS:
        work = partial(spin, length * 1e-6)
        work()
        ours = abs(median_by(device, timer, work) * 1e6 - length)
        peer = abs(do_bench(work, return_mode="median") * 1e3 - length)
        yield Comparison(f"error on a {length} µs kernel", ours, unit="µs", target=max(1, 0.02 * length))
        yield Comparison(f"error on a {length} µs kernel", ours, peer, "do_bench", "µs")


def spin_on_host(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def on_host(device):
    from torch.utils import benchmark

    for length in (100, 1000):
        work = partial(spin_on_host, length * 1e-6)
        ours = partial(median_by, device, Timer(device), work)
        peer = benchmark.Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads()).blocked_autorange
        errors = abs(ours() * 1e6 - length), abs(peer().median * 1e6 - length)
        yield Comparison(f"error on a {length} µs call, operator mode", *errors, "blocked_autorange", "µs")
        yield Comparison(f"time to time a {length} µs call", seconds_of(ours), seconds_of(peer), "blocked_autorange")


def measure(device):
    chip = find_kind(device)()
    chip.activate()
    yield from on_cuda(chip) if device == "cuda" else on_host(chip)
