"""Kernel records from torch_npu's profiler, read from the files that its parser writes."""

import csv
import json
import logging
import multiprocessing
import shutil
from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Any

from runner.profiles.events import NO_LAUNCHER, HostEvent, Kernel, Launcher, launchers, nest
from runner.profiles.kinds import Words, kind_by
from runner.scratch import scratch_folder

OUTPUT = "ASCEND_PROFILER_OUTPUT"
KERNELS, TRACE = "kernel_details.csv", "trace_view.json"
# A fused kernel such as AllGatherMatmul does a matmul's work.
WORDS: Words = (
    ("attention", "attention"),
    ("matmul", "matmul|gemm|conv[23]d|catlass|^triton_tem"),
    ("communication", "^hcom|^hccl"),
)

log = logging.getLogger(__name__)


def record(work: Callable[[], object], trace: Path | None) -> list[Kernel]:
    """With `trace`, the whole recording stays beside it, for MindStudio Insight and msprof-analyze."""
    with scratch_folder() as scratch:
        _profile(work, str(scratch), in_detail=trace is not None)
        output = next(scratch.glob(f"*_ascend_pt/{OUTPUT}"), scratch)
        kernels = read_kernels(output, name_operators=trace is not None)
        if trace and (output / TRACE).exists():
            shutil.move(output / TRACE, trace)
            shutil.copytree(output.parent, trace.with_name(f"{trace.stem}_ascend_pt"), dirs_exist_ok=True)
    if trace and not kernels:
        # torch_npu logs a failed start or export and carries on.
        log.warning("The NPU profiler recorded no kernel. It needs CANN's msprof on PATH, and no other profiler on.")
    return kernels


def _profile(work: Callable[[], object], folder: str, *, in_detail: bool) -> None:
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
        with profiler.profile(activities=activities, experimental_config=settings, on_trace_ready=parse):
            work()
    finally:
        multiprocessing.set_start_method(start_method, force=True)  # the parser forces fork


def read_kernels(output: Path, *, name_operators: bool) -> list[Kernel]:
    if not (output / KERNELS).exists():
        return []
    with (output / KERNELS).open(newline="") as file:
        # A task that never ran has N/A for its times.
        rows = [row for row in csv.DictReader(file) if row["Start Time(us)"][:1].isdigit()]
    by_start = _launchers(json.loads((output / TRACE).read_text())) if name_operators else {}
    starts = [_nanoseconds(row["Start Time(us)"]) for row in rows]
    origin = min(starts, default=0)
    kernels = []
    for start, row in zip(starts, rows, strict=True):
        name, seconds = row["Name"], _nanoseconds(row["Duration(us)"]) / 1e9
        # In aclnnMatmul_CastAiCore_Cast the last part is the kernel; the first is the call that launched it.
        kind = kind_by(WORDS, name.rpartition("_")[2] if name.startswith("aclnn") else name)
        kernels.append(Kernel(name, (start - origin) / 1e9, seconds, *by_start.get(start, NO_LAUNCHER), kind))
    return sorted(kernels, key=lambda kernel: kernel.start)


def _nanoseconds(microseconds: object) -> int:
    """Times count from 1970, which leaves a float no digits for fractions of a microsecond."""
    return int(Decimal(str(microseconds).strip()) * 1000)


def _launchers(events: list[dict[str, Any]]) -> dict[int, Launcher]:
    """A `torch_to_npu` flow leaves from the start of the launching host event, and its id is the kernel's start."""
    operators = [event for event in events if event.get("cat") == "cpu_op" and event["name"].count("::") == 1]
    flows = [event for event in events if event.get("name") == "torch_to_npu" and event["ph"] == "s"]
    threads: dict[object, list[HostEvent]] = defaultdict(list)
    for number, event in enumerate([*operators, *flows]):
        start = _nanoseconds(event["ts"])
        end, own_id = (start, event["id"]) if event["ph"] == "s" else (start + _nanoseconds(event["dur"]), number)
        threads[event["tid"]].append(HostEvent(event["name"], start, end, own_id))
    roots = (root for thread in threads.values() for root in nest(thread))
    # torch_npu has kernels for operators that only call others elsewhere, such as aten::matmul.
    return dict(launchers(roots, lambda name: "::" in name, innermost=True))
