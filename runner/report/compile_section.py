"""The part of a run's report that tells how it was compiled."""

from collections import defaultdict
from collections.abc import Iterator
from urllib.parse import quote

from runner import units
from runner.analysis.timeline import Event, read_events
from runner.report.blocks import Block, Chart, Code, Table, number, text, without_blank_columns
from runner.report.charts import Mark, rows
from runner.results.fields import Json, field
from runner.results.reader import StoredRun

# Each point of a sweep has a report, so a report must stay small.
MOST_BYTES_OF_CODE = 300_000
MOST_EVENTS = 300


def compile_blocks(run: StoredRun, beside_files: bool) -> Iterator[Block]:
    compiled = [case for case in run.result["cases"] if case.get("compile")]
    yield _summary(compiled)
    events = read_events(run)
    shown = events[:MOST_EVENTS]
    links, listings = _listings(run, shown, beside_files)
    if shown:
        yield _timeline(shown, links, len(events))
    yield from _phases(compiled)
    yield _breaks(compiled)
    yield _events(shown, links)
    yield from listings


def _summary(cases: list[Json]) -> Table:
    counts = ("graphs", "kernels", "recompiles", "cache_hits", "cache_misses")
    table = [
        [
            text(case["name"]),
            text(case["compile"].get("strategy")),
            text("yes") if case["compile"].get("compiled") else text("no", "warning"),
            text({True: "passed", False: "FAILED"}.get(field(case, "compile", "check", "passed"))),
            text(case["compile"].get("cache")),
            number(case["compile"].get("first_step_seconds"), units.seconds),
            *(number(case["compile"].get(key), units.count) for key in counts),
        ]
        for case in cases
    ]
    columns = [
        "case",
        "strategy",
        "compiled",
        "check",
        "cache",
        "first step",
        *(key.replace("_", " ") for key in counts),
    ]
    return without_blank_columns(Table("Summary", columns, table, folded=len(cases) > 10))


def _phases(cases: list[Json]) -> Iterator[Chart]:
    spent: dict[str, float] = defaultdict(float)
    for case in cases:
        for phase, seconds in (case["compile"].get("seconds_by_phase") or {}).items():
            spent[phase] += seconds or 0
    lanes = [(phase, [Mark(0, phase, end=seconds, label=units.seconds(seconds))]) for phase, seconds in spent.items()]
    if lanes:
        yield Chart("Time by phase", rows(lanes, units.exact_seconds, wide=True), wide=True)


def _breaks(cases: list[Json]) -> Table:
    table = [
        [
            text(case["name"]),
            text(entry.get("where")),
            number(entry.get("count"), units.count),
            text(entry.get("reason")),
        ]
        for case in cases
        for entry in case["compile"].get("breaks") or []
    ]
    return Table("Graph breaks", ["case", "where", "count", "reason"], table)


def _listings(run: StoredRun, events: list[Event], beside_files: bool) -> tuple[dict[str, str], list[Code]]:
    """Where each generated file can be read. As many as fit are held in the page; the rest stay in the folder."""
    links: dict[str, str] = {}
    listings: dict[bytes, Code] = {}
    room = MOST_BYTES_OF_CODE
    for name in (name for event in events for name in event.code):
        code = run.read(name) if room > 0 else b""
        if code and code not in listings:
            listing = code[:room].decode(errors="replace") + ("\n# Cut short here." if len(code) > room else "")
            listings[code] = Code(name, listing, anchor=f"code-{len(listings)}")
            room -= len(code)
        links[name] = f"#{listings[code].anchor}" if code else f"./{quote(name)}" if beside_files else ""
    return links, list(listings.values())


def _details(event: Event) -> str:
    return units.clipped(", ".join(f"{key} {value}" for key, value in event.attributes.items()), 400)


def _timeline(events: list[Event], links: dict[str, str], in_all: int) -> Chart:
    lanes: dict[str, list[Mark]] = defaultdict(list)
    for event in events:
        took = "" if event.seconds is None else f", {units.seconds(event.seconds)}"
        style = "bad" if event.failed else "loss" if event.seconds is None else "measured"
        end = None if event.seconds is None else event.start + event.seconds
        link = links[event.code[0]] if event.code else ""
        lanes[event.name].append(Mark(event.start, f"{event.name}{took}\n{_details(event)}", style, end, link=link))
    note = "An outlined bar links to its generated code. A dot is an instant, or work that never ended; red failed."
    if in_all > len(events):
        note += f" These are the first {len(events)} of {in_all:,} events."
    return Chart("Timeline", rows(list(lanes.items()), units.exact_seconds, wide=True), note, wide=True)


def _events(events: list[Event], links: dict[str, str]) -> Table:
    table = [
        [
            number(event.start, units.seconds),
            text(event.name, "bad" if event.failed else "plain"),
            number(event.seconds, units.seconds),
            text(_details(event)),
            text(event.code[0], link=links[event.code[0]]) if event.code else text(None),
        ]
        for event in events
    ]
    return Table("Events", ["start", "event", "took", "attributes", "generated code"], table, folded=True)
