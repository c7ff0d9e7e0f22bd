"""Writes each event as it happens: as a line of JSON, as a span for Perfetto, and with its attached files."""

import json
import logging
import os
from pathlib import Path

from runner.optimize.compile.timeline import Line
from runner.torch_private import compiler as internals
from runner.undo import UndoLog


class TimelineFiles:
    def __init__(self, folder: Path, undo: UndoLog) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._lines = undo.enter((folder / "timeline.jsonl").open("w", encoding="utf-8", buffering=1))
        self._perfetto = undo.enter((folder / "perfetto.json").open("w", encoding="utf-8", buffering=1))
        # Perfetto reads the list without its closing bracket too, which is what a crash leaves.
        names = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            for pid, name in enumerate(("torch", "timeline"))
        ]
        self._perfetto.write(json.dumps(names).removesuffix("]"))
        undo.defer("the Perfetto trace", lambda: self._perfetto.write("\n]\n"))

    def write(self, line: Line, attached: dict[str, str]) -> None:
        relative = Path("events", f"{line['index']:05}_{line['event']}")
        for name, text in attached.items():
            (self._folder / relative).mkdir(parents=True, exist_ok=True)
            (self._folder / relative / name).write_text(str(text), encoding="utf-8", errors="replace")
            line.setdefault("files", []).append((relative / name).as_posix())
        self._lines.write(json.dumps(line) + "\n")
        kind = {"before": "B", "instant": "i"}.get(line["phase"], "E")
        span = {"name": line["event"], "ph": kind, "ts": line["time"] * 1e6, "pid": 1, "tid": 0, "args": line}
        self._add_to_perfetto(json.dumps(span))

    def add_structured_trace(self, undo: UndoLog) -> None:
        """torch's own trace, as tlparse reads it. Its spans also join the Perfetto trace."""

        def copy_spans(record: logging.LogRecord) -> bool:
            if "chromium_event" in vars(record)["metadata"]:
                self._add_to_perfetto(vars(record)["payload"].replace("\n", ""))
            return True

        handler = logging.FileHandler(self._folder / "torch_trace.log", "w", encoding="utf-8")
        undo.defer("torch's structured trace", handler.close)
        handler.addFilter(copy_spans)
        internals.send_structured_trace_to(handler, undo)

    def _add_to_perfetto(self, event_json: str) -> None:
        # A forked compile worker inherits the open file.
        if os.getpid() == self._pid:
            self._perfetto.write(",\n" + event_json)
