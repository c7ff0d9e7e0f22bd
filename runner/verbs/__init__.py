"""The verbs of `python -m runner VERB`. Each module has `main(argv) -> int`."""

import os
import sys
from pathlib import Path


def own_arguments() -> list[str]:
    """For a new Python, in place of `-m runner`. That would run a user's runner.py in the current folder."""
    return ["-P", "-c", f"import sys; sys.path[:] = {sys.path!r}; from runner.__main__ import run_and_exit as r; r()"]


def users_path(typed: str) -> Path:
    """A shell leaves the `~` of `--output=~/file` as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111
