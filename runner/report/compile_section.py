"""The part of a run's report that tells how it was compiled."""

from collections import defaultdict
from collections.abc import Iterator

from runner import units
from runner.analysis.timeline import Event, read_events
from runner.report.blocks import Block, Chart, Code, Table, number, table_of, text
from runner.report.charts import Mark, rows
from runner.report.links import Links
from runner.results.reader import StoredRun
from runner.results.records import DECODER, Compilation

# Each point of a sweep has a report, so a report must stay small.
MOST_BYTES_OF_CODE = 300_000
MOST_EVENTS = 300

Compiled = list[tuple[str, Compilation]]


def compile_blocks(run: StoredRun, files: Links) -> Iterator[Block]:
    compiled = [(case.name, case.compile) for case in run.record.cases if case.compile]
    yield _summary(compiled)
    events = read_events(run.record, run)
    shown = events[:MOST_EVENTS]
    links, listings = _listings(run, shown, files)
    if shown:
        yield _timeline(shown, links, len(events))
    yield from _phases(compiled)
    yield _breaks(compiled)
    yield _events(shown, links)
    yield from listings


def _summary(cases: Compiled) -> Table:
    table = [
        {
            "case": text(name),
            "strategy": text(record.strategy),
            "compiled": text("yes")
            if record.compiled
            else text("no", "plain" if record.strategy == DECODER else "warning"),
            "check": text(record.check and {True: "passed", False: "FAILED", None: None}[record.check.passed]),
            "cache": text(record.cache),
            "first step": number(record.first_step_seconds, units.seconds),
            "graphs": number(record.graphs, units.count),
            "kernels": number(record.kernels, units.count),
            "recompiles": number(record.recompiles, units.count),
            "cache hits": number(record.cache_hits, units.count),
            "cache misses": number(record.cache_misses, units.count),
        }
        for name, record in cases
    ]
    return table_of("Summary", table, folded=len(cases) > 10)


def _phases(cases: Compiled) -> Iterator[Chart]:
    spent: dict[str, float] = defaultdict(float)
    for _, record in cases:
        for phase, seconds in record.seconds_by_phase.items():
            spent[phase] += seconds
    lanes = [(phase, [Mark(0, phase, end=seconds, label=units.seconds(seconds))]) for phase, seconds in spent.items()]
    if lanes:
        yield Chart("Time by phase", rows(lanes, units.exact_seconds), wide=True)


def _breaks(cases: Compiled) -> Table:
    table = [
        [text(name), text(entry.where), number(entry.count, units.count), text(entry.reason)]
        for name, record in cases
        for entry in record.breaks
    ]
    return Table("Graph breaks", ["case", "where", "count", "reason"], table)


def _listings(run: StoredRun, events: list[Event], files: Links) -> tuple[dict[str, str], list[Code]]:
    """Where each generated file can be read. As many as fit are held in the page; the rest stay in the folder."""
    links: dict[str, str] = {}
    listings: dict[bytes, Code] = {}
    room = MOST_BYTES_OF_CODE
    for name in (name for event in events for name in event.code):
        code = run.read(name) if room > 0 else b""
        if code and code not in listings:
            link = files.to_file(run, name)
            note = "Open the whole file." if link else f"The whole file is {name} in the archive."
            if len(code) > room:
                note = f"This is the first {units.decimal_size(room)} of {units.decimal_size(len(code))}. {note}"
            listing = code[:room].decode(errors="replace")
            listings[code] = Code(name, listing, anchor=f"code-{len(listings)}", note=note, link=link)
            room -= len(code)
        links[name] = f"#{listings[code].anchor}" if code else files.to_file(run, name) or ""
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
    return Chart("Timeline", rows(list(lanes.items()), units.exact_seconds), note, wide=True)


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
