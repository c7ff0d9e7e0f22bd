"""No process outlives the command, even after SIGKILL."""

import subprocess


def guard_group(lifeline: int) -> None:
    """Kill this process's group once the pipe's other end closes. Only the command's own process holds that end.

    It is a process, not a thread: a thread would make forking unsafe, and cannot run while C code holds the GIL.
    """
    script = "trap '' HUP INT TERM; read _; kill -s KILL 0"
    subprocess.Popen(["/bin/sh", "-c", script], stdin=lifeline, stdout=subprocess.DEVNULL)
