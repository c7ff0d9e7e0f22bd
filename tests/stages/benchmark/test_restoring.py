"""Inputs are restored off the clock."""

import time
from functools import partial

import pytest
import torch

from runner.devices.base import Kernel
from runner.devices.cpu import Cpu
from runner.stages.workload.operators import Operator
from runner.timing.timers import KernelTimers, operator_timer, restoring
from runner.workloads.saved_inputs import SavedInputs
from tests.sample_code import QUICK

SEEN = []


def doubled_in_place(x):
    SEEN.extend([] if x.is_meta else [float(x.sum())])
    return x.mul_(2)


doubling = Operator("doubling", doubled_in_place, shapes=[(4, 4)], candidate=doubled_in_place)


def test_an_operator_that_works_in_place_always_gets_the_same_inputs(run_here):
    SEEN.clear()
    settings = ["dtype=fp32", "pipeline=[workload,benchmark]", *QUICK, "benchmark.metrics=[speedup,peak_memory]"]
    assert run_here("workload=operators", f"workload.modules={__name__}", *settings).exit_status == 0
    assert len(SEEN) > 10 and len(set(SEEN)) == 1


def test_a_restore_is_no_part_of_a_wall_time():
    (samples,) = restoring(partial(operator_timer, Cpu()), [list], [partial(time.sleep, 0.05)])(3)
    assert len(samples) == 3 and min(samples) < 0.05


def test_a_restore_is_no_part_of_a_kernel_time():
    launched = []

    class Recording(Cpu):
        is_accelerator = True
        cache_bytes = 1

        def synchronize(self):
            launched.append(Kernel("flush", 0, 1))

        def record_kernels(self, work, trace=None):
            launched.clear()
            work()
            return list(launched)

    def launch(seconds):
        return lambda: launched.append(Kernel("work", 0, seconds))

    take = restoring(KernelTimers(Recording()), [launch(2), launch(3)], [launch(100), list])
    assert take(2) == [[2, 2], [3, 3]]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.full((3,), torch.nan),
        torch.ones(1).expand(4),
        torch.tensor(1.0),
        torch.ones(2, 3).T,
        torch.eye(2).to_sparse(),
    ],
)
def test_only_what_was_written_is_kept(tensor):
    written = torch.ones(4)
    saved = SavedInputs([tensor, written])
    written.numpy()[0] = 7  # as a kernel would, unseen by torch
    saved.keep_written()
    saved.restore()
    assert len(saved.copies()) == 1 and written.tolist() == [1] * 4
