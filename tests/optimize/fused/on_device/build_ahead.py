"""Builds kernels ahead for sm_90 with no GPU. It prints, for each step, who built a kernel or found it on disk."""

import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from runner.optimize.kernels.ahead import awaiting_builds, rehearsal
from runner.optimize.kernels.trial import _fill_with_ones as kernel

JOB, SIZES, OUT = os.getpid(), (16, 32, 64), torch.empty(64)
driver = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda source, metadata: None,
)


def note(cache_hit, **_):
    os.write(1, b"found " if cache_hit else b"built " if os.getpid() == JOB else b"forked ")


def rehearse():
    """This driver can launch nothing, so a launch would end the rehearsal."""
    with rehearsal():
        for size in SIZES * 2:
            kernel[(1,)](OUT, size)
        os.write(1, b"rehearsed ")


triton.runtime.driver.set_active(driver)
triton.knobs.compilation.listener = note
rehearse()
with awaiting_builds():
    for size in (*SIZES, 8):
        kernel.warmup(OUT, size, grid=(1,))
kernel.device_caches.clear()
rehearse()
