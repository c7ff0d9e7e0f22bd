"""No process outlives the command, even after SIGKILL."""

import subprocess

SCRIPT = "trap '' HUP INT TERM; read _; kill -s KILL -- {group}"


def guard_group(lifeline: int) -> None:
    """Kill this process's group once the pipe's other end closes. Only the command's own process holds that end.

    It is a process, not a thread: a thread would make forking unsafe, and cannot run while C code holds the GIL.
    """
    subprocess.Popen(["/bin/sh", "-c", SCRIPT.format(group=0)], stdin=lifeline, stdout=subprocess.DEVNULL)


def guard_from_outside(leader: int) -> subprocess.Popen[bytes]:
    """Kill a group once this process ends. A group that is stopped needs that, since its own guard is stopped too."""
    command = ["/bin/sh", "-c", SCRIPT.format(group=-leader)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
