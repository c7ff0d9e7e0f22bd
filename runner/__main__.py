"""`python -m runner`: a verb, or else a run that Hydra composes."""

import pkgutil
import resource
import signal
import sys
from importlib import import_module

import runner.verbs
from runner.encoding import PLAIN
from runner.errors import RunError, describe, unknown
from runner.masking import Secrets


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0].isidentifier():
            verbs = [module.name for module in pkgutil.iter_modules(runner.verbs.__path__)]
            if argv[0] not in verbs:
                raise unknown("verb", argv[0], verbs)
            return int(import_module(f"runner.verbs.{argv[0]}").main(argv[1:]))
        # Imported here, so that a verb does not wait for Hydra.
        from runner.command import run_command

        return run_command(argv)
    except RunError as error:
        _print_error(error, argv)
        return error.exit_status
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would flush to it again on the way out.
        sys.stdout = None
        return 1
    except OSError as error:
        _print_error(error, argv)
        return 1
    except KeyboardInterrupt:
        return 130


def _print_error(error: Exception, argv: list[str]) -> None:
    print(f"error: {Secrets().learn_arguments(argv).mask(describe(error))}", file=sys.stderr)


if __name__ == "__main__":
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors=PLAIN)  # type: ignore[union-attr]
    if (status := main()) < 0:
        # A script died of this signal, and whoever started us should see the same.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(-status)
    sys.exit(status)
