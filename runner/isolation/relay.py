"""Let a script get each signal that is sent to this process, once, and let it not outlive this process."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
SECONDS_TO_DIE = 0.1


@contextmanager
def relaying(script: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Gives the list of the signals that have come.

    A terminal or a scheduler signals our whole group, so the script has the signal already. Another process of the
    group shows that, by dying of it. It also kills the script if this process is killed.
    """

    def witness() -> subprocess.Popen[bytes]:
        command = ["/bin/sh", "-c", f"trap '' QUIT; read _; kill -s KILL {script.pid}"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def relay(number: int, _: object) -> None:
        received.append(number)
        try:
            witnesses[-1].wait(SECONDS_TO_DIE)
            witnesses.append(witness())
        except subprocess.TimeoutExpired:
            script.send_signal(number)

    received: list[int] = []
    before = {each: signal.signal(each, relay) for each in RELAYED if signal.getsignal(each) != signal.SIG_IGN}
    before[signal.SIGQUIT] = signal.signal(signal.SIGQUIT, lambda *_: None)
    witnesses = [witness()]
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for each in witnesses:
            with each, suppress(ProcessLookupError):
                each.kill()
