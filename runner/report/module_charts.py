"""What each module of a model takes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from runner import units
from runner.analysis.facts import flops_by_module, profiled_seconds
from runner.report.blocks import Block, Chart, number, table_of, text
from runner.report.charts import Mark, rows
from runner.results.records import Profile
from runner.results.result import CaseResult

MOST_BARS = 10
LETTERS_ON_A_PHONE = 44
ROOM_FOR_A_LABEL = 1.4
STYLE_OF_PHASE = {"forward": "measured", "backward": "attention", "recompute": "loss", "optimizer": "communication"}


def time_blocks(profile: Profile) -> Iterator[Block]:
    modules = sorted(profile.modules.items(), key=lambda entry: -entry[1].seconds)
    if not (step := profiled_seconds(profile)) or not modules:
        return
    note = "Shares of one profiled step. A module's time excludes its children."
    parts = [(name, module.seconds) for name, module in modules]
    phases = {name: module.by_phase for name, module in modules}
    style = "muted" if any(phases.values()) else "measured"
    yield shares_chart("Time by module", parts, step, units.seconds, style, note, phases)
    table = [
        {
            "module": text(name),
            "time": number(module.seconds, units.seconds),
            "of the step": number(module.seconds / step, units.percent),
            **{phase: number(module.by_phase.get(phase) or None, units.seconds) for phase in STYLE_OF_PHASE},
            "achieved": number(
                module.flops / module.seconds if module.flops and module.seconds else None, units.flop_rate
            ),
            "source": text(module.source),
        }
        for name, module in modules
    ]
    yield table_of("Time of every module", table, folded=True)


def line_blocks(profile: Profile) -> Iterator[Block]:
    if not (step := profiled_seconds(profile)) or not profile.lines:
        return
    table = [
        {
            "line": text(line.rpartition("/")[2]),
            "time": number(seconds, units.seconds),
            "of the step": number(seconds / step, units.percent),
            "folder": text(line.rpartition("/")[0]),
        }
        for line, seconds in profile.lines.items()
    ]
    yield table_of(
        "Time by source line", table, "Backward time is assigned to the line of its forward pass.", folded=True
    )


def flops_blocks(case: CaseResult) -> Iterator[Block]:
    if not (modules := flops_by_module(case)):
        return
    note = "Counted, forward and backward."
    yield shares_chart("FLOPs by module", modules, sum(flops for _, flops in modules), units.flops, "muted", note)
    table = [{"module": text(name), "model FLOPs": number(flops, units.flops)} for name, flops in modules]
    yield table_of("FLOPs of every module", table, folded=True)


def shares_chart(
    title: str,
    parts: Sequence[tuple[str, float]],
    whole: float,
    unit: units.Unit,
    style: str,
    note: str,
    phases: Mapping[str, Mapping[str, float]] | None = None,
) -> Chart:
    """`parts` are named amounts, the largest first. `phases` divide a module's bar."""
    shown, rest = list(parts), parts[MOST_BARS:]
    if len(rest) > 1:
        shown[MOST_BARS:] = [(f"{len(rest):,} others", sum(amount for _, amount in rest))]
    lanes, legend = [], {}
    for label, (name, amount) in zip(short_names([name for name, _ in shown]), shown, strict=True):
        bars, start = [Mark(0, f"{name}: {unit(amount)}", style, amount / whole, label=unit(amount))], 0.0
        for phase, of_phase in STYLE_OF_PHASE.items():
            if part := (phases or {}).get(name, {}).get(phase):
                bars.append(Mark(start / whole, f"{name}, {phase}: {unit(part)}", of_phase, (start + part) / whole))
                legend[of_phase], start = phase, start + part
        lanes.append((label, bars))
    plot = rows(
        lanes, units.exact_percent, names_above=True, reach=ROOM_FOR_A_LABEL * max(each for _, each in shown) / whole
    )
    plot.legend = legend if len(legend) > 1 else {}
    if any("*" in name for name, _ in shown):
        note += " A * stands for every copy of a repeated block."
    return Chart(title, plot, note)


def short_names(paths: Sequence[str]) -> list[str]:
    """A long path loses its start, unless that is what tells it from another."""
    tails = [_tail(path) for path in paths]
    uses = Counter(tails)
    return [tail if uses[tail] == 1 else path for tail, path in zip(tails, paths, strict=True)]


def _tail(path: str) -> str:
    names = path.split(".")
    while len(names) > 2 and len(".".join(names)) > LETTERS_ON_A_PHONE:
        del names[0]
    return path if len(names) > path.count(".") else "…" + ".".join(names)
