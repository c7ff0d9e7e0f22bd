"""torch's own trace, as tlparse reads it. Its spans also join the Perfetto trace."""

import logging

from runner.optimize.compile.timeline import Timeline
from runner.torch_private import compiler as internals
from runner.undo import UndoLog


class StructuredTrace(logging.FileHandler):
    def __init__(self, timeline: Timeline, undo: UndoLog) -> None:
        super().__init__(timeline.folder / "torch_trace.log", "w", encoding="utf-8")
        self.timeline = timeline
        undo.defer("torch's structured trace", self.close)
        self.setFormatter(undo.enter(internals.structured_trace_format()))
        undo.add_log_handler(internals.trace_log, self)

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if "chromium_event" in vars(record)["metadata"]:
            self.timeline.add_to_perfetto(vars(record)["payload"].replace("\n", ""))
