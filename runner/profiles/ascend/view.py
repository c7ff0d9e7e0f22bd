"""trace_view.json: the host's operators, their links to kernels, the collectives' sizes and the clock."""

import re
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from runner.profiles.ascend.labels import FLOPS_DOMAIN, kernel_label, kernel_name, operator_label
from runner.profiles.ascend.table import nanoseconds
from runner.profiles.collectives import transfer_of
from runner.profiles.events import Label, Transfer, is_telling
from runner.profiles.json_events import Events
from runner.profiles.timeline import HostRow, KernelRow, LaunchRow, Timeline
from runner.profiles.walk import Progress

COMPUTING_TASK = re.compile(r"(^|_)(AI|DSA|FFTS)")


class Arguments(Struct, gc=False):
    dims: str | None = field(default=None, name="Input Dims")
    types: str | None = field(default=None, name="Input type")
    sequence: int = field(default=-1, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    task_type: Any = field(default=None, name="Task Type")
    megahertz: float = field(default=0, name="MHz")
    domain: Any = None
    count: Any = None
    data_type: Any = None
    rank_size: Any = None


NO_ARGUMENTS = Arguments()


class Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: Any = ""
    tid: int | str = 0
    ts: str | int | float = 0
    dur: float | None = None
    id: int | float | str = 0
    args: Arguments | None = None


def read_view(
    path: Path, timeline: Timeline, progress: Progress, *, with_kernels: bool, in_detail: bool
) -> dict[int, Transfer]:
    """It gives what each collective moved, by its start. The kernels here have no shapes."""
    transfers: dict[int, Transfer] = {}
    threads: dict[int | str, int] = {}
    for batch in Events(path, Event, progress):
        hosts: list[HostRow] = []
        kernels: list[KernelRow] = []
        launches: list[LaunchRow] = []
        for event in batch:
            args, name = event.args or NO_ARGUMENTS, str(event.name)
            if name == "torch_to_npu" and event.ph == "s":
                # It leaves from the start of the launching event, and its id is the kernel's start.
                link = event.id if type(event.id) is int else nanoseconds(event.id)
                launches.append((link, nanoseconds(event.ts), threads.setdefault(event.tid, len(threads))))
            elif name == "AI Core Freq" and args.megahertz:
                timeline.facts.clocks[args.megahertz * 1e6] += 1
            elif event.ph == "X" and event.dur is not None and (label := _label(event, name, args, in_detail)):
                start = nanoseconds(event.ts)
                end = start + round(event.dur * 1000)
                if label.category != "kernel":
                    timeline.facts.has_flop_ranges |= label.category == "range"
                    thread = threads.setdefault(event.tid, len(threads))
                    hosts.append((start, end, timeline.number_of(label), thread, args.sequence, args.forward_thread))
                elif with_kernels:
                    kernels.append((start, start, end, timeline.number_of(label), 0))
                elif label.transfer:
                    transfers[start] = label.transfer
        timeline.add_hosts(hosts)
        timeline.add_kernels(kernels)
        timeline.add_launches(launches)
    return transfers


def _label(event: Event, name: str, args: Arguments, in_detail: bool) -> Label | None:
    if event.cat == "cpu_op":
        return operator_label(name, args.dims, args.types)
    if event.cat == "python_function":
        return Label(name, "python") if in_detail and is_telling(name) else None
    if args.domain == FLOPS_DOMAIN and args.task_type is None:
        return Label(name, "range")
    if name.startswith("hcom_") and args.task_type is None:
        count, ranks = (number if type(number) is int and number > 0 else 0 for number in (args.count, args.rank_size))
        transfer = transfer_of(name, count, str(args.data_type), ranks or None, is_one_part=True)
        return kernel_label(kernel_name(name), transfer=transfer)
    if args.task_type and COMPUTING_TASK.search(str(args.task_type)):
        return kernel_label(name)
    return None
