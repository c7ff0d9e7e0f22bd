"""Recording the kernels, copies and fills that run on an NVIDIA GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from runner.profiles.events import Kernel
from runner.profiles.kinds import kind_by
from runner.profiles.kineto import WORDS
from runner.profiles.sources import Recorded, Source
from runner.torch_private import profiler


@contextmanager
def record(recorded: Recorded, trace: Path | None) -> Iterator[None]:
    """The host's operators are recorded only for a trace, since that slows it."""
    in_detail = trace is not None
    with torch.autograd.profiler.profile(
        use_kineto=True,
        use_device="cuda",
        use_cpu=in_detail,
        record_shapes=in_detail,
        profile_memory=recorded.wants_memory,
    ) as profile:
        yield
    if trace:
        profile.export_chrome_trace(str(trace))
        recorded.read(Source(trace, "torch"), "cuda")
    else:
        # The kernel timer wants only names and times, and an export would take longer than its case.
        times = sorted(profiler.device_events(profile), key=lambda event: event[1])
        recorded.kernels = [Kernel(name, at / 1e9, ns / 1e9, kind=kind_by(WORDS, name)) for name, at, ns in times]
