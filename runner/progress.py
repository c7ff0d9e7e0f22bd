"""What the terminal shows while one run is under way: a spinner, or plain lines when it is not a terminal."""

from typing import Self

from rich.console import Console
from rich.text import Text

from runner.pipeline import Part
from runner.results.result import Result


class RunProgress:
    def __init__(self, repeats: int) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._spinner = self._console.status(
            "importing torch", spinner="line" if self._console.options.ascii_only else "dots"
        )
        self._repeats = repeats
        self._shown: set[tuple[int, str, str]] = set()
        self._stage = "set-up"

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._spinner.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._spinner.stop()

    def record(self, part: Part, record: Result) -> None:
        if part.shard or part.rank:
            return
        repeat = f"repeat {part.repeat + 1}/{self._repeats} " if self._repeats > 1 else ""
        for number, stage in enumerate(record.stages, 1):
            state = (part.repeat, stage.name, stage.status)
            if state in self._shown:
                continue
            label = f"{repeat}[{number}/{len(record.stages)}] {stage.name}"
            if stage.status == "running":
                self._stage = label
                self.progress("")
                if not self._console.is_terminal:
                    self._console.print(f"{label} ...")
            elif stage.seconds is not None:
                style = "dim" if stage.status == "ok" else "red"
                self._console.print(f"{label} {stage.status}, {stage.seconds:.1f} s", style=style)
            else:
                continue
            self._shown.add(state)

    def progress(self, text: str) -> None:
        self._spinner.update(Text(f"{self._stage}  {text}"))

    def warning(self, text: str) -> None:
        self._console.print(f"warning: {text}", style="yellow")
