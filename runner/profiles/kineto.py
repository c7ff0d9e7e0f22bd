"""The traces that torch.profiler exports, of a CPU or a GPU."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, ValidationError, convert, field, json

from runner.profiles.collectives import collective_in, transfer_of
from runner.profiles.events import Category, Label, Transfer, is_telling
from runner.profiles.json_events import Events
from runner.profiles.kinds import FLOPS_RANGE, Words, kind_by
from runner.profiles.timeline import AllocationRow, HostRow, KernelRow, LaunchRow, Timeline
from runner.profiles.walk import Progress

# cuDNN's and CUTLASS's attention kernels also carry the words of a matmul.
WORDS: Words = (
    ("communication", "nccl"),
    ("attention", "flash|fmha|sdpa|^(attend|join)_kernel$"),
    ("format_conversion", "nchwtonhwc|nhwctonchw"),
    ("matmul", "gemm|gemv|matvec|nvjet|xmma|cutlass|cublas|^cijk_|^triton_tem(?!.*attention)"),
)
# The capitals are those of torch before 1.13.
HOST: dict[str, Category] = {"cpu_op": "operator", "Operator": "operator", "user_annotation": "range"}
RUNTIME = {"cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime"}
KERNELS = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
IN_DETAIL: dict[str, Category] = {"python_function": "python", **dict.fromkeys(RUNTIME, "runtime")}
SAMPLE, MOST_GAPS = 1000, 0.25
"""A trace that was only cut to a window of time has a few gaps too."""
ALLOCATION = "[memory]"
NULL = Raw(b"null")
Sizes = list[list[int | list[int]]] | None


class Arguments(Struct, gc=False):
    dims: Raw = field(default=NULL, name="Input Dims")
    types: Raw = field(default=NULL, name="Input type")
    strides: Raw = field(default=NULL, name="Input Strides")
    values: Raw = field(default=NULL, name="Concrete Inputs")
    sequence: int = field(default=-1, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    number: int = field(default=0, name="Ev Idx")
    correlation: int = -1
    device: int | str = 0
    collective: str = field(default="", name="Collective name")
    elements_in: int = field(default=0, name="In msg nelems")
    elements_out: int = field(default=0, name="Out msg nelems")
    ranks: int = field(default=0, name="Group size")
    dtype: Any = ""
    address: Any = field(default=None, name="Addr")
    size: Any = field(default=None, name="Bytes")
    total: Any = field(default=0, name="Total Allocated")
    memory_device: Any = field(default=-1, name="Device Id")


NO_ARGUMENTS = Arguments()


class Event(Struct, gc=False):
    cat: str | None = None
    name: str = ""
    tid: int | str = 0
    ts: float = 0
    dur: float = -1
    args: Arguments | None = None


class Properties(Struct):
    id: int = 0
    name: str = ""


class Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None


class Header(Struct, rename="camel"):
    device_properties: list[Properties] = []
    distributed_info: Distributed = field(default_factory=Distributed)


def read(path: Path, timeline: Timeline, progress: Progress, in_detail: bool = False) -> None:
    """`in_detail` keeps the calls of modules and the runtime's waits among the host's events."""
    events, reader = Events(path, Event, progress), Reader(timeline, HOST | IN_DETAIL if in_detail else HOST)
    operators = gaps = 0
    for batch in events:
        reader.add(batch)
        # The profiler numbers the operators one after another. A few of them tell whether some were taken out.
        numbers = [event.args.number for event in batch[:SAMPLE] if event.args and event.cat in HOST]
        operators += len(numbers)
        gaps += sum(later > number + 1 for number, later in pairwise(sorted(numbers)))
    facts = timeline.facts
    facts.lacks_events = gaps > MOST_GAPS * max(operators, 100)
    facts.kind = "cuda" if timeline.has_kernels else "cpu"
    with suppress(ValidationError):  # A user's own metadata may have taken these names.
        header = convert(events.header, Header, strict=False)
        facts.device_names = {device.id: device.name for device in header.device_properties}
        facts.rank, facts.world_size = header.distributed_info.rank, header.distributed_info.world_size


class Reader:
    def __init__(self, timeline: Timeline, host_categories: dict[str, Category]) -> None:
        self.timeline, self.host_categories = timeline, host_categories
        self._threads: dict[int | str, int] = {}
        self._labels: dict[object, int] = {}
        self._origin: int | None = None

    def add(self, batch: list[Event]) -> None:
        hosts: list[HostRow] = []
        kernels: list[KernelRow] = []
        launches: list[LaunchRow] = []
        memory: list[Event] = []
        categories, threads, encode, known = self.host_categories, self._threads, json.encode, self._labels
        if self._origin is None:
            self._origin = next((int(each.ts) for each in batch if each.dur >= 0 or each.name == ALLOCATION), None)
        if len(known) > len(self.timeline.labels.numbers):
            known.clear()
        origin = self._origin or 0
        for event in batch:
            if event.dur < 0:
                if event.name == ALLOCATION:
                    memory.append(event)
                continue
            cat = event.cat or ""
            category = categories.get(cat) if cat not in IN_DETAIL or is_telling(event.name) else None
            if category is None and cat not in RUNTIME and cat not in KERNELS:
                continue
            args, start = event.args or NO_ARGUMENTS, round((event.ts - origin) * 1000)
            if cat in KERNELS:
                label = (not args.collective and known.get(event.name)) or self._kernel(event, args)
                device = args.device if type(args.device) is int else 0
                kernels.append((args.correlation, start, start + round(event.dur * 1000), label, device))
                continue
            if (thread := threads.get(event.tid)) is None:
                thread = threads[event.tid] = len(threads)
            if cat in RUNTIME:
                launches.append((args.correlation, start, thread))
            if category:
                text = encode((event.name, category, args.dims, args.types, args.strides, args.values))
                label = (not args.collective and known.get(text)) or self._host(text, args)
                hosts.append(
                    (start, start + round(event.dur * 1000), label, thread, args.sequence, args.forward_thread)
                )
        self.timeline.add_hosts(hosts)
        self.timeline.add_kernels(kernels)
        self.timeline.add_launches(launches)
        self.timeline.add_allocations(list(self._allocations(memory, origin)))

    def _allocations(self, events: list[Event], origin: int) -> Iterator[AllocationRow]:
        for event in events:
            args = event.args or NO_ARGUMENTS
            numbers = args.memory_device, args.address, args.size, args.total
            if all(type(number) is int for number in numbers):
                thread = self._threads.setdefault(event.tid, len(self._threads))
                yield round((event.ts - origin) * 1000), thread, *numbers

    def _kernel(self, event: Event, args: Arguments) -> int:
        label = Label(event.name, "kernel", kind=kind_by(WORDS, event.name))
        if label.kind == "communication":
            label.transfer = _told_transfer(args) or Transfer(collective_in(event.name))
        number = self.timeline.number_of(label)
        if not args.collective:
            self._labels[event.name] = number
        return number

    def _host(self, text: bytes, args: Arguments) -> int:
        label = json.decode(text.decode(errors="replace"), type=Label)
        with suppress(ValidationError):  # A tool that rewrote the trace may have made 64 into 64.0 or "64".
            label.dims, label.strides = convert((label.dims, label.strides), tuple[Sizes, Sizes], strict=False)
        label.transfer = _told_transfer(args) or _transfer_by_shape(label)
        self.timeline.facts.has_flop_ranges |= label.category == "range" and bool(FLOPS_RANGE.fullmatch(label.name))
        number = self.timeline.number_of(label)
        if not args.collective:
            self._labels[text] = number
        return number


def _told_transfer(args: Arguments) -> Transfer | None:
    elements = max(args.elements_in, args.elements_out)
    return transfer_of(args.collective, elements, str(args.dtype), args.ranks or None) if args.collective else None


def _transfer_by_shape(label: Label) -> Transfer | None:
    """A back end's own range has only the input, which for a gather is one rank's part."""
    if not label.name.startswith(("nccl:", "gloo:")):
        return None
    dims = label.dims[0] if label.dims else None
    if not (dims and label.types and all(type(size) is int for size in dims)):
        return Transfer(collective_in(label.name))
    return transfer_of(label.name, prod(dims), label.types[0], None, is_one_part="gather" in label.name)
