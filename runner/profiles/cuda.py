"""The kernels, copies and fills that ran on an NVIDIA GPU."""

from collections.abc import Callable
from pathlib import Path

from runner.profiles.events import NO_LAUNCHER, HostEvent, Kernel, launchers
from runner.profiles.kinds import Words, kind_by
from runner.torch_private import profiler

# cuDNN's and CUTLASS's attention kernels also carry the words of a matmul.
WORDS: Words = (
    ("communication", "nccl"),
    ("attention", "flash|fmha|sdpa"),
    ("matmul", "gemm|gemv|nvjet|xmma|cutlass|cublas"),
)


def record(work: Callable[[], object], trace: Path | None) -> list[Kernel]:
    """The host's operators are recorded only for a trace, since that slows it."""
    results = profiler.record(work, trace, use_device="cuda", use_cpu=trace is not None)
    host = profiler.host_events(results, HostEvent) if trace else []
    by_launch = dict(launchers(host, profiler.has_own_kernel, innermost=False))
    return [
        Kernel(name, start_ns / 1e9, duration_ns / 1e9, *by_launch.get(launch, NO_LAUNCHER), kind_by(WORDS, name))
        for name, start_ns, duration_ns, launch in profiler.device_events(results)
    ]
