"""One record from the recordings of all of a job's ranks."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from statistics import median

from runner.errors import InputError
from runner.profiles.attribution import Attribution
from runner.profiles.breakdown import Breakdown
from runner.profiles.sources import Source
from runner.profiles.walk import Progress
from runner.results.records import Count, Profile, Rank, Step, StepRecord
from runner.results.result import DeviceInfo
from runner.results.steps import shared_steps, thinned, timing_of
from runner.traces.costs import Costs
from runner.traces.process import NoStepError, Process, read_process
from runner.traces.steps import ONE_STEP
from runner.traces.sums import Sums
from runner.units import plural, some

RANK_IN_A_NAME = re.compile(r"rank[-_]?(\d+)", re.IGNORECASE)
WORKER_IN_A_NAME = re.compile(r".*(?=\.\d{10,}\.pt\.trace|_\d{14,}_ascend_pt)")
ONE_JOB = "Give one of them, or a folder that holds the ranks of one job."
NO_KERNELS = (
    "The host had a GPU, but the trace has no kernel. If the job ran on the GPU, these are only the times of "
    "launching: record again with ProfilerActivity.CUDA."
)
TORCH_SETTINGS = (
    "Record with torch.profiler.profile(activities=[ProfilerActivity.CPU{}], record_shapes=True, "
    "schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1), "
    "on_trace_ready=torch.profiler.tensorboard_trace_handler('traces')), and call its step() after each step."
)
SETTINGS = {
    "cpu": TORCH_SETTINGS.format(""),
    "cuda": TORCH_SETTINGS.format(", ProfilerActivity.CUDA") + " A CUDA graph's replay has no shapes: turn graphs off.",
    "npu": "Record with torch_npu.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.NPU], "
    "record_shapes=True, experimental_config=torch_npu.profiler._ExperimentalConfig("
    "profiler_level=torch_npu.profiler.ProfilerLevel.Level1), "
    "on_trace_ready=torch_npu.profiler.tensorboard_trace_handler('traces')).",
}


@dataclass
class Traced:
    record: StepRecord
    device: DeviceInfo


def read_traces(sources: Sequence[Source], marker: str | None = None, progress: Progress = lambda _: None) -> Traced:
    """Of what `find_sources` found. `marker` begins the names of the ranges that are the steps."""
    processes = _read_all(sources, marker, progress)
    ranks = {rank: _joined(cycles) for rank, cycles in sorted(_by_rank(processes).items())}
    first = processes[0].facts
    extra = {"cube_cores": first.cube_cores, "world_size": first.world_size}
    chips = sum(max(1, len(rank.devices)) for rank in ranks.values())
    device = DeviceInfo(first.kind, _device_name(processes[0]), chips, extra={k: v for k, v in extra.items() if v})
    return Traced(_record(ranks), device)


def _read_all(sources: Sequence[Source], marker: str | None, progress: Progress) -> list[Process]:
    sizes = [sum(file.stat().st_size for file in source.files) for source in sources]
    total, processes, empty = max(1, sum(sizes)), list[Process](), dict[str, NoStepError]()
    for source, before, size in zip(sources, accumulate(sizes, initial=0), sizes, strict=False):
        try:
            processes.append(read_process(source, marker, lambda share: progress((before + share * size) / total)))  # noqa: B023
            _require_one_job(processes[0], processes[-1])
        except NoStepError as error:
            empty[str(source.path)] = error
    if not processes:
        raise next(iter(empty.values()))
    if empty:
        processes[0].notes[f"Left out, since no step there ran a kernel: {some(list(empty))}."] = None
    return processes


def _device_name(process: Process) -> str | None:
    names = process.facts.device_names
    return next((names.get(device) or next(iter(names.values()), None) for device in process.devices), None)


def _require_one_job(first: Process, other: Process) -> None:
    for what, of in (
        ("devices", lambda process: (process.facts.kind, _device_name(process))),
        ("numbers of ranks", lambda process: process.facts.world_size),
    ):
        if of(first) != of(other):
            raise InputError(f"{first.source.path} and {other.source.path} are of different {what}. {ONE_JOB}")


def _by_rank(processes: list[Process]) -> dict[int, list[Process]]:
    ranks: defaultdict[int | None, list[Process]] = defaultdict(list)
    for process in processes:
        in_name = RANK_IN_A_NAME.findall("/".join(process.source.path.parts[-3:]))
        told = process.facts.rank
        ranks[told if told is not None or not in_name else int(in_name[-1])].append(process)
    workers = {
        (WORKER_IN_A_NAME.findall(str(each.source.path)) or [each.source.path])[0] for each in ranks.get(None, ())
    }
    if len(workers) > 1 or (workers and len(ranks) > 1):
        path = ranks[None][0].source.path
        raise InputError(
            f"{path} records no rank, and there are other traces beside it. {ONE_JOB} Name them rank0, rank1 and so on."
        )
    return {rank or 0: cycles for rank, cycles in ranks.items()}


def _joined(cycles: list[Process]) -> Process:
    """A profiler's schedule may repeat, and write a file each time."""
    first, *later = cycles
    for process in later:
        if {step.number for step in first.steps} & {step.number for step in process.steps}:
            raise InputError(f"{first.source.path} and {process.source.path} are two recordings of one rank. {ONE_JOB}")
        first.steps = sorted([*first.steps, *process.steps], key=lambda step: step.number or 0)
        first.breakdown.update(process.breakdown)
        first.attribution.update(process.attribution)
        first.sums.update(process.sums)
        first.notes |= process.notes
    return first


def _record(ranks: dict[int, Process]) -> StepRecord:
    processes = list(ranks.values())
    sums, breakdown, attribution = Sums(), Breakdown(), Attribution(processes[0].facts.kind)
    for process in processes:
        sums.update(process.sums, Fraction(1, len(process.steps)))
        breakdown.update(process.breakdown)
        attribution.update(process.attribution)
    count = sums.count(len(processes)) if sums.amounts else None
    if count and not count.model:
        count = None
    if count and not all(process.has_operators for process in processes):
        count.by_phase = None
    notes = [note for process in processes for note in _notes(process, count)]
    if (world := processes[0].facts.world_size or 0) > len(ranks):
        notes.append(f"The figures are of the {plural(len(ranks), 'rank')} given, of the job's {world:,}.")
    if not (steps := shared_steps([process.steps for process in processes])):
        raise InputError(f"The ranks' traces have no step in common. {ONE_JOB}")
    steps = steps if count else [replace(step, flops=None) for step in steps]
    profile = _profile(breakdown, [step for process in processes for step in process.steps], count)
    attribution.explain(profile, Costs(), sum(len(process.steps) for process in processes))
    profile.clock_hz = max((clock for process in processes for clock in process.facts.clocks), default=None)
    record = StepRecord(flops=count, seconds=timing_of(steps), steps=thinned(steps), profile=profile)
    pictures = filter(None, (process.attribution.memory.inferred_picture() for process in processes))
    record.memory = max(pictures, key=lambda picture: sum(picture.parts.values()), default=None)
    record.notes = list(dict.fromkeys(notes))
    if len(ranks) > 1 and record.seconds:
        record.ranks = [_rank(number, process, count) for number, process in ranks.items()]
        record.seconds.by_rank = [rank.seconds or 0 for rank in record.ranks]
    return record


def _profile(breakdown: Breakdown, steps: list[Step], count: Count | None) -> Profile:
    return breakdown.profile(sum(step.seconds for step in steps), count.by_operator if count else {}, len(steps))


def _rank(number: int, process: Process, count: Count | None) -> Rank:
    steps = process.steps
    flops = sum(step.flops or 0 for step in steps) // len(steps) if count else None
    return Rank(number, median(step.seconds for step in steps), flops, _profile(process.breakdown, steps, None).split)


def _notes(process: Process, count: Count | None) -> list[str]:
    notes = list(process.notes)
    if process.marked_by is None:
        notes.append(ONE_STEP)
    if process.facts.kind == "cpu" and process.facts.device_names:
        notes.append(NO_KERNELS)
    if len(process.devices) > 1:
        notes.append(f"One process ran on {len(process.devices)} devices. Idle time is when all of them were idle.")
    if count is None:
        notes.append(f"No FLOPs: the trace holds no shapes of matrix work. {SETTINGS[process.facts.kind]}")
    return notes
