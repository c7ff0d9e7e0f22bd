"""Start a new Python on a function of ours."""

import sys


def calling(module: str, call: str) -> list[str]:
    """Python's arguments. It gets our own path, since `-m` would find a user's runner.py in the current folder."""
    return ["-P", "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; import {module}; {module}.{call}"]
