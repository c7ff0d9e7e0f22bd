"""The compile timeline of a stored run, and the generated code that it names."""

import json
import posixpath
from dataclasses import dataclass
from typing import Any

from runner.results.files import RunFiles
from runner.results.result import CaseResult, Result

TIMELINE = "timeline.jsonl"
GENERATED_CODE = "inductor_output"
OWN_FIELDS = ("event", "phase", "index", "time", "duration", "files", "case")


@dataclass
class Event:
    name: str
    case: str | None
    start: float
    seconds: float | None
    """None for something that happens at an instant, and for work that never ended."""
    failed: bool
    attributes: dict[str, Any]
    files: list[str]
    """Within the run's folder."""

    @property
    def code(self) -> list[str]:
        return [name for name in self.files if posixpath.basename(name).startswith(GENERATED_CODE)]


def read_events(result: Result, files: RunFiles) -> list[Event]:
    """In order of their start, which counts from the first."""
    folders = (stage.folder for stage in result.stages if stage.folder)
    events = [event for folder in folders if files.has(f"{folder}/{TIMELINE}") for event in _events_in(files, folder)]
    origin = min((event.start for event in events), default=0)
    for event in events:
        event.start -= origin
    return sorted(events, key=lambda event: event.start)


def _events_in(files: RunFiles, folder: str) -> list[Event]:
    events: list[Event] = []
    begun: dict[str, list[Event]] = {}
    for line in filter(None, map(_parsed, files.read(f"{folder}/{TIMELINE}").splitlines())):
        name, phase = line["event"], line.get("phase")
        if phase in ("after", "failed") and begun.get(name):
            event = begun[name].pop()
            event.seconds = max(0, line["time"] - event.start)
        else:
            event = Event(name, line.get("case"), line["time"], None, False, {}, [])
            events.append(event)
            if phase == "before":
                begun.setdefault(name, []).append(event)
        event.failed = phase == "failed"
        event.attributes |= {key: value for key, value in line.items() if key not in OWN_FIELDS and value is not None}
        named = (posixpath.normpath(f"{folder}/{file}") for file in line.get("files") or [])
        event.files += [file for file in named if file not in event.files and files.has(file)]
    return events


def _parsed(line: bytes) -> dict[str, Any] | None:
    """A crash may have cut the last line short. The story before it still counts."""
    try:
        record: Any = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_event = isinstance(record, dict) and isinstance(record.get("event"), str)
    return record if is_event and isinstance(record.get("time"), int | float) and abs(record["time"]) < 1e12 else None


def generated_code(case: CaseResult, result: Result, files: RunFiles) -> list[str]:
    """The text of each file that was generated for a case, once."""
    timed = (event for event in read_events(result, files) if not event.attributes.get("for_check"))
    names = [name for event in timed if event.case in (case.name, None) for name in event.code]
    return list(dict.fromkeys(files.read(name).decode(errors="replace") for name in names))
