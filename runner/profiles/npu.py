"""Recording with torch_npu's profiler, whose parser writes the files that are then read."""

import logging
import multiprocessing
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from runner.profiles.ascend.folder import KERNELS, OUTPUT, TRACE
from runner.profiles.sources import Recorded, Source
from runner.scratch import scratch_folder

log = logging.getLogger(__name__)


@contextmanager
def record(recorded: Recorded, trace: Path | None) -> Iterator[None]:
    """With `trace`, the whole recording stays beside it, for MindStudio Insight and msprof-analyze."""
    with scratch_folder() as scratch:
        with _profiled(str(scratch), in_detail=trace is not None):
            yield
        output = next(scratch.glob(f"*_ascend_pt/{OUTPUT}"), scratch)
        read_output(recorded, output, name_operators=trace is not None)
        if trace and (output / TRACE).exists():
            shutil.move(output / TRACE, trace)
            shutil.copytree(output.parent, trace.with_name(f"{trace.stem}_ascend_pt"), dirs_exist_ok=True)
    if trace and not recorded.kernels:
        # torch_npu logs a failed start or export and carries on.
        log.warning("The NPU profiler recorded no kernel. It needs CANN's msprof on PATH, and no other profiler on.")


@contextmanager
def _profiled(folder: str, *, in_detail: bool) -> Iterator[None]:
    profiler = import_module("torch_npu.profiler")
    settings = profiler._ExperimentalConfig(
        profiler_level=profiler.ProfilerLevel.Level1 if in_detail else profiler.ProfilerLevel.Level0,
        aic_metrics=profiler.AiCMetrics.AiCoreNone,
        mstx=in_detail,
    )
    activities = [profiler.ProfilerActivity.NPU, *([profiler.ProfilerActivity.CPU] if in_detail else [])]
    parse = profiler.tensorboard_trace_handler(folder, worker_name="runner")
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        # Without with_flops: its hooks would add ranges of their own and make compiled code recompile.
        with profiler.profile(
            activities=activities, record_shapes=in_detail, experimental_config=settings, on_trace_ready=parse
        ):
            yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)  # the parser forces fork


def read_output(recorded: Recorded, output: Path, *, name_operators: bool) -> Recorded:
    if (output / KERNELS).exists():
        recorded.read(
            Source(output, "ascend_text", (output / KERNELS,), output / TRACE if name_operators else None), "npu"
        )
    return recorded
