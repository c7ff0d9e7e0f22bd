"""Each kernel's module, phase and shapes, and the causes of lost time that those show."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from runner.profiles.breaks import Breaks, Code
from runner.profiles.events import HostEvent, Kernel, Label, Phase
from runner.profiles.idle import Idle
from runner.profiles.kinds import kind_of
from runner.profiles.memory import TracedMemory
from runner.profiles.owners import LOADER, OUTSIDE, ModuleMap, Owners
from runner.profiles.split import COMPUTING
from runner.profiles.suspects import (
    HOST_COPY,
    SUSPECTS,
    Cost,
    PlainAttention,
    Row,
    between_graphs,
    matmul_sizes,
    shapes_of,
    tensors_of,
)
from runner.profiles.timeline import Timeline
from runner.profiles.walk import is_generated_cpp, walk
from runner.results.records import ModuleTime, Profile, ShapeTime, Suspect

CostOf = Callable[[Label], Cost]

MOST_ROWS = 50_000
"""Past this, as where the shapes never repeat, kernels are summed without their shapes."""
MOST_MODULES, MOST_SHAPES, MOST_LINES = 300, 40, 40
COMMUNICATION, COMPILED = "(communication)", "(compiled code)"


class Attribution:
    """Give it a walk's events and kernels in order. It keeps only sums, so a trace may be of any length."""

    def __init__(self, device_kind: str) -> None:
        self.device_kind = device_kind
        self._owners, self._attention, self._breaks = Owners(), PlainAttention(), Breaks()
        self._idle = Idle(device_kind != "cpu", self._owners, self._breaks)
        self.memory = TracedMemory(self._owners)
        self._rows: dict[tuple[str, Phase | None, Label | None, str, bool, Label | None, str | None, Code], Row] = {}
        self._last_call: HostEvent | None = None
        self._last_custom_call: HostEvent | None = None

    def walk(self, timeline: Timeline) -> Iterator[HostEvent | Kernel]:
        """Sees all of a timeline whose every kernel counts."""
        with self.memory.reading(timeline):
            for item in walk(timeline):
                self.kernel(item) if isinstance(item, Kernel) else self.event(item)
                yield item

    def event(self, event: HostEvent) -> None:
        if self.memory.has_events:
            self.memory.event(event)
        self._owners.event(event)
        self._idle.event(event)
        self._breaks.event(event)

    def kernel(self, kernel: Kernel, counts: bool = True) -> None:
        """One between two steps does not count."""
        if self.memory.next_time < kernel.launched:
            self.memory.until(kernel.launched)
        owner, code = self._owners.of(kernel), self._breaks.code_of(kernel)
        self._idle.kernel(kernel, owner, code, counts)
        if not counts:
            return
        call = _call_of(kernel)
        owner = COMPILED if owner == OUTSIDE and code == "compiled" else owner
        has_own_shapes = kernel.label is not None and kernel.label.task is not None
        label = kernel.label if has_own_shapes else call.label if call else None
        phase = kernel.launcher.phase if kernel.launcher else "optimizer" if "ApplyAdam" in kernel.name else None
        on_scores = self._attention.follows_scores and is_generated_cpp(kernel.name)
        custom_call = None if has_own_shapes else _custom_op_around(call)
        has_room = len(self._rows) < MOST_ROWS
        custom_op = custom_call.label if custom_call and has_room else None
        mark = self._owners.mark_in(kernel.launcher, kernel.launcher.thread) if kernel.launcher and has_room else None
        key = (owner, phase, label if has_room else None, kernel.name, on_scores, custom_op, mark, code)
        if (row := self._rows.get(key)) is None:
            operator = (call.label.name if call and not is_generated_cpp(kernel.name) else None) or kernel.name
            core = kernel.label.core if kernel.label else None
            row = self._rows[key] = Row(owner, phase, key[2], operator, kernel.name, kind_of(kernel), core, mark, code)
            row.scores, row.custom_op = self._attention.last_product if on_scores else None, custom_op
        row.seconds += kernel.seconds
        if custom_call and custom_call is not self._last_custom_call and row.kind in ("matmul", "attention"):
            self._last_custom_call = custom_call
            row.custom_calls += 1
        # A call's work goes with its first matrix kernel, or with its first kernel if it has no such work.
        if has_own_shapes or not call or (call is not self._last_call and row.may_begin_a_call):
            self._last_call = call
            row.calls += 1
        self._attention.see(row, label)

    def update(self, other: "Attribution") -> None:
        for key, row in other._rows.items():
            ours = self._rows.setdefault(key, replace(row, seconds=0, calls=0, custom_calls=0))
            ours.seconds += row.seconds
            ours.custom_calls += row.custom_calls
            ours.calls += row.calls
        self._idle.update(other._idle)
        self._breaks.update(other._breaks)
        self._attention.scores |= other._attention.scores
        self._owners.sources |= other._owners.sources

    @property
    def has_waits(self) -> bool:
        """Whether the host waited for the device, and then launched more."""
        return self._idle.synchronisation(1) is not None

    @property
    def loader_seconds(self) -> float:
        return sum(row.seconds for row in self._of_loader(self._rows.values()))

    def _of_loader(self, rows: Iterable[Row]) -> list[Row]:
        """On a CPU, a data loader's own operators are kernels. They are part of the wait for input."""
        return [row for row in rows if row.owner == LOADER and self.device_kind == "cpu"]

    def explain(
        self,
        profile: Profile,
        cost_of: CostOf,
        steps: int = 1,
        modules: ModuleMap | None = None,
        model_flops: float | None = None,
        lead: float = 0.0,
        *,
        may_have_breaks: bool = True,
    ) -> None:
        """Add to the profile of the mean step. `model_flops` tell how much of attention its masks hide.

        `lead` is the seconds of work that the usual step finds queued on the device. Our own regional
        compiling nests regions as a break does, so a caller that knows of no break says so.
        """
        self._breaks.are_possible = may_have_breaks
        self._idle.add_lead(lead)
        rows = [self._priced(row, cost_of, steps) for row in self._rows.values()]
        self._name_plain_attention(rows, profile.split)
        _leave_out_hidden_pairs(rows, model_flops)
        if modules:
            _narrow(rows, modules)
        profile.shapes = _by_shape(rows)
        _leave_out_overlap(rows, profile.split)
        profile.modules = _by_module(rows, self._owners.sources | (modules.sources if modules else {}))
        profile.phases = dict(_seconds_by(lambda row: row.phase, rows).most_common())
        profile.lines = dict(_seconds_by(lambda row: row.line, rows).most_common(MOST_LINES))
        profile.idle = self._idle.shares_of(profile.split.get("idle", 0), steps)
        _count_as_waiting(self._of_loader(rows), profile)
        found = {cause: _suspect(shown_by(rows, self.device_kind)) for cause, shown_by in SUSPECTS.items()}
        found["synchronisation"] = self._idle.synchronisation(steps)
        if self._breaks.count:
            found["graph_break"] = replace(
                _suspect(between_graphs(rows)) or Suspect(), calls=self._breaks.count / steps
            )
        profile.suspects = {cause: suspect for cause, suspect in found.items() if suspect}

    def _priced(self, row: Row, cost_of: CostOf, steps: int) -> Row:
        # A custom op with a formula counts as a whole, since some of its matmuls may be kernels of its own.
        if row.custom_op and cost_of(row.custom_op).flops:
            row = replace(row, label=row.custom_op, operator=row.custom_op.name, calls=row.custom_calls)
        calls, cost = row.calls / steps, cost_of(row.label) if row.label else Cost()
        is_tf32 = cost.dtype == "fp32" and self.device_kind == "cuda" and row.runs_on_tensor_cores
        return replace(
            row,
            owner=COMMUNICATION if row.kind == "communication" and row.owner == OUTSIDE else row.owner,
            seconds=row.seconds / steps,
            calls=calls,
            flops=cost.flops * calls,
            bytes=cost.bytes * calls,
            dtype="tf32" if is_tf32 else cost.dtype,
        )

    def _name_plain_attention(self, rows: list[Row], split: dict[str, float]) -> None:
        for row in rows:
            if row.kind in ("matmul", "other") and self._attention.holds(row):
                moved = min(row.seconds, split.get(row.kind, 0))
                split[row.kind] = split.get(row.kind, 0) - moved
                split["attention"] = split.get("attention", 0) + moved
                row.kind, row.is_plain_attention = "attention", True


def _call_of(kernel: Kernel) -> HostEvent | None:
    """One of torch's own operators as a whole, else the innermost call, such as that of a Triton kernel."""
    event = kernel.launcher
    if event and event.operator and event.operator.label.name.startswith("aten::"):
        return event.operator
    while event and event.label.category in ("runtime", "python"):
        event = event.parent
    is_a_call = event and event.label.category == "operator" and (event.is_operator or event.label.dims)
    return event if is_a_call else kernel.launcher and kernel.launcher.operator


def _custom_op_around(call: HostEvent | None) -> HostEvent | None:
    outer = call and (call if call.is_operator else call.operator)
    return outer if outer and not outer.label.name.startswith("aten::") else None


def _leave_out_hidden_pairs(rows: list[Row], model_flops: float | None) -> None:
    needed = [row for row in rows if row.phase != "recompute"]
    if model_flops and (whole := sum(row.flops for row in needed if row.kind == "attention")):
        visible = (model_flops - sum(row.flops for row in needed if row.kind != "attention")) / whole
        for row in rows if 0 < visible < 1 else ():
            row.flops *= visible if row.kind == "attention" else 1


def _leave_out_overlap(rows: list[Row], split: dict[str, float]) -> None:
    """Each moment counts once, as in the split. Copies give way first, since compute hides them."""
    computing = [row for row in rows if row.kind != "communication"]
    excess = sum(row.seconds for row in computing) - sum(split.get(kind, 0) for kind in COMPUTING)
    for group in ([row for row in computing if HOST_COPY.match(row.kernel)], computing):
        if excess > 0 and (total := sum(row.seconds for row in group)):
            for row in group:
                row.seconds *= max(0, 1 - excess / total)
            excess -= total


def _count_as_waiting(rows: list[Row], profile: Profile) -> None:
    split, idle = profile.split, Counter(profile.idle)
    for kind, seconds in _seconds_by(lambda row: row.kind, rows).items():
        if moved := min(seconds, split.get(kind, 0)):
            split[kind], split["idle"] = split[kind] - moved, split.get("idle", 0) + moved
            idle.update({"input_wait": moved})
    profile.idle = dict(idle.most_common())


def _narrow(rows: list[Row], modules: ModuleMap) -> None:
    """Compiled code calls no module. A kernel in it is still known by its line, and a matmul by its weight."""
    innermost = cache(modules.innermost)
    for row in rows:
        row.owner = modules.root if row.owner == COMPILED and modules.root else row.owner
        row.owner = innermost(row.owner, row.mark, has_weight=row.kind == "matmul")
    _narrow_custom_ops(rows, modules)
    matmuls = [(row, found) for row in rows if row.kind == "matmul" and (found := matmul_sizes(row.label))]
    holders: defaultdict[tuple[str, tuple[int, ...]], set[str]] = defaultdict(set)
    for row, (batch, *sizes) in matmuls:
        if row.phase == "forward" and batch == 1:
            holders[row.owner, tuple(sorted(sizes))] |= modules.by_weight[tuple(sorted(sizes[1:]))]
    for row, (_, *sizes) in matmuls:
        row.owner = modules.narrowest(row.owner, holders[row.owner, tuple(sorted(sizes))])
    for row in rows:
        if row.kind == "attention":
            row.owner = modules.narrowest(row.owner, modules.attentions)


def _narrow_custom_ops(rows: list[Row], modules: ModuleMap) -> None:
    """A fused op goes to the module that holds the weights that it takes, and its backward op follows it."""
    ops = [(row, row.custom_op) for row in rows if row.custom_op]
    holders: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for row, op in ops:
        # The first is the activation, which may have a weight's sizes by chance.
        activation, *others = tensors_of(op) or [[]]
        for sizes in (tuple(sorted(shape)) for shape in others if shape != activation and row.phase == "forward"):
            holders[row.owner, op.name] |= modules.by_weight[sizes] or modules.by_merged_weight[sizes]
    for row, op in ops:
        row.owner = modules.narrowest(row.owner, holders[row.owner, op.name.removesuffix("_backward")])


def _seconds_by(name_of: Callable[[Row], str | None], rows: Iterable[Row]) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for row in rows:
        if name := name_of(row):
            seconds.update({name: row.seconds})
    return seconds


def _longest(name_of: Callable[[Row], str | None], rows: Iterable[Row]) -> str | None:
    return next((name for name, _ in _seconds_by(name_of, rows).most_common(1) if name != OUTSIDE), None)


def _by_module(rows: list[Row], sources: dict[str, str]) -> dict[str, ModuleTime]:
    seconds = _seconds_by(lambda row: row.owner, rows)
    if all(name.startswith("(") for name in seconds):
        return {}
    modules = {name: ModuleTime(total, source=sources.get(name)) for name, total in seconds.most_common(MOST_MODULES)}
    for row in rows:
        if not (module := modules.get(row.owner)):
            module = modules.setdefault("(smaller modules)", ModuleTime())
            module.seconds += row.seconds
        module.flops = (module.flops or 0) + (round(row.flops) if row.phase != "recompute" else 0)
        if row.phase:
            module.by_phase[row.phase] = module.by_phase.get(row.phase, 0) + row.seconds
    return modules


def _by_shape(rows: list[Row]) -> list[ShapeTime]:
    groups: defaultdict[tuple[str, str, str | None], list[Row]] = defaultdict(list)
    for row in rows:
        if row.kind != "communication" and (shapes := shapes_of(row.label)):
            groups[row.operator, shapes, row.dtype if row.dtype != "tf32" else "fp32"].append(row)
    found = []
    for (operator, shapes, _), group in groups.items():
        main = max(group, key=lambda row: row.seconds)
        each = ShapeTime(operator, shapes, sum(row.seconds for row in group), sum(row.calls for row in group))
        each.kind, each.dtype, each.where = main.kind, main.dtype, _longest(lambda row: row.owner, group)
        each.line = _longest(lambda row: row.line, group)
        each.flops = round(sum(row.flops for row in group)) or None
        each.bytes = round(sum(row.bytes for row in group)) or None
        found.append(each)
    return sorted(found, key=lambda each: -each.seconds)[:MOST_SHAPES]


def _suspect(rows: Sequence[Row]) -> Suspect | None:
    if not rows:
        return None
    where = _longest(lambda row: row.owner, rows)
    return Suspect(
        sum(row.seconds for row in rows),
        sum(row.calls for row in rows),
        round(sum(row.flops for row in rows)),
        where,
        _longest(lambda row: f"{row.operator} {shapes_of(row.label)} {row.dtype or ''}".strip(), rows),
        _longest(lambda row: row.line, [row for row in rows if row.owner == (where or OUTSIDE)]),
        round(sum(row.bytes for row in rows)),
    )
