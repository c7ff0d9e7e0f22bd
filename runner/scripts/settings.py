"""What to run, and how to watch it. No torch is imported."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from runner.errors import InputError, require_range

STEP_ENDS = ("auto", "optimizer", "backward", "call")
LAUNCHERS = ("torch.distributed.", "accelerate.")
FUNCTION = re.compile(r"([\w.]+:)?[^\W\d][\w.]*")
MISTYPED = {
    " ": " Do not put the whole command in quotes.",
    "=": " Put a setting before `--`, and an environment variable before mfu-runner.",
}


@dataclass
class Script:
    command: list[str] = field(default_factory=list)
    """A .py file or `-m pkg.mod`, then its arguments. It may also begin with a launcher, such as torchrun."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Each is added to the command as `--key=value`, so that it can be swept alone."""
    step: str = "auto"
    """What ends a step: optimizer, backward, call, or a function of yours, as `name` or `pkg.mod:Class.name`."""
    input: str = "get_batch"
    """A function of yours that fetches a batch. A DataLoader needs no naming."""
    steps: int | None = None
    """End the job after this many timed steps."""
    warmup: int = 1
    """Steps before the first one that is counted or timed."""
    profile: bool = True
    every: float | None = 60.0
    """Seconds between two lines of progress, and two calls of the callback."""
    callback: str | None = None
    """`pkg.mod:function` or `file.py:function`. It gets the figures of each line of progress, as a dict."""

    def __post_init__(self) -> None:
        require_range("workload.steps", self.steps, 1, 10**9)
        require_range("workload.warmup", self.warmup, 1, 10**9)
        require_range("workload.every", self.every, 0, 10**7)
        for key, name in (("step", self.step), ("input", self.input)):
            if not FUNCTION.fullmatch(name):
                raise InputError(f"workload.{key}={name} names no function. Write it as name or pkg.module:Class.name.")
        if self.command:
            self.argv()

    def argv(self) -> list[str]:
        if not self.command:
            raise InputError(
                "workload.command is empty. Name the script, as in `python -m runner measure -- train.py`."
            )
        first, *rest = [*self.command, *(f"--{key}={value}" for key, value in self.arguments.items())]
        if first.startswith("-"):
            return [sys.executable, first, *rest]
        file = os.path.expanduser(first)  # noqa: PTH111
        folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        if not file.endswith(".py") and (program := shutil.which(file) or shutil.which(file, path=folders)):
            return [program, *rest]
        if not os.path.exists(file):  # noqa: PTH110
            hints = (hint for sign, hint in MISTYPED.items() if sign in first)
            raise InputError(f"There is no script or program {first} in {Path.cwd()}.{next(hints, '')}")
        if file.endswith(".ipynb"):
            raise InputError(f"{first} is a notebook. Put its training loop inside `with runner.api.measure(FOLDER):`.")
        return ["bash" if file.endswith(".sh") else sys.executable, file, *rest]

    @property
    def name(self) -> str:
        """The script or module, without its launcher."""
        for before, word in pairwise(["", *self.command]):
            if word.endswith(".py") or (before == "-m" and not word.startswith(LAUNCHERS)):
                return Path(word).name
        return Path(self.command[0]).name if self.command else "job"
