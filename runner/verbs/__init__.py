"""The verbs of `python -m runner VERB`. Each module has `main(argv) -> int`."""

import os
from pathlib import Path


def users_path(typed: str) -> Path:
    """A shell leaves the `~` of `--output=~/file` as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111
