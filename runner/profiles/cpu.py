"""Recording on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from runner.profiles.sources import Recorded, Source
from runner.scratch import scratch_folder


@contextmanager
def record(recorded: Recorded, trace: Path | None) -> Iterator[None]:
    with torch.autograd.profiler.profile(
        use_kineto=True, record_shapes=trace is not None, profile_memory=recorded.wants_memory
    ) as profile:
        yield
    with scratch_folder() as scratch:
        profile.export_chrome_trace(str(file := trace or scratch / "trace.json"))
        recorded.read(Source(file, "torch"), "cpu")
