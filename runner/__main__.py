"""`python -m runner`: a verb, or else a run that Hydra composes."""

import pkgutil
import re
import resource
import shlex
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

import runner.verbs
from runner.encoding import PLAIN
from runner.errors import InputError, RunError, describe, unknown
from runner.masking import Secrets

VERB = re.compile(r"[^\W\d][\w-]*")
WITHOUT_A_VERB = {
    **dict.fromkeys(("run", "benchmark"), "workload=llama_1b"),
    "sweep": "-m workload=llama_1b workload.batch=1,2,4",
    "predict": "workload=llama_8b soc=910b2 predict.chips=8 'pipeline=[workload,flops,predict]'",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv[:1] in (["--version"], ["version"]):
            print(f"mfu-runner {runner.__version__}")
            return 0
        if argv[:1] == ["help"]:
            argv = [*argv[1:2], "--help"]
        if argv and argv[0].endswith(".py") and "=" not in argv[0]:
            raise InputError(f"To measure a script, run: mfu-runner measure -- {shlex.join(argv)}")
        if argv and VERB.fullmatch(argv[0]):
            return _run_verb(argv[0].replace("-", "_"), argv[1:])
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


def _run_verb(verb: str, argv: list[str]) -> int:
    verbs = [module.name for module in pkgutil.iter_modules(runner.verbs.__path__)]
    if verb in WITHOUT_A_VERB:
        raise InputError(f"'{verb}' is not a verb. Give only settings, as in: mfu-runner {WITHOUT_A_VERB[verb]}")
    if verb not in verbs:
        raise unknown("verb", verb, verbs)
    return int(import_module(f"runner.verbs.{verb}").main(argv))


def _print_error(error: Exception, argv: list[str]) -> None:
    print(f"error: {Secrets().learn_arguments(argv).mask(describe(error))}", file=sys.stderr)


def command() -> NoReturn:
    """The installed `mfu-runner`. Like `python -m runner`, it finds the user's modules in the current folder."""
    with suppress(FileNotFoundError):
        here = str(Path.cwd())
        # Workers import this package by the same path, so a user's own runner.py must not come first.
        sys.path.insert(len(sys.path) if PathFinder.find_spec("runner", [here]) else 0, here)
    run_and_exit()


def run_and_exit() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors=PLAIN)  # type: ignore[union-attr]
    if (status := main()) < 0:
        # A script died of this signal, and whoever started us should see the same.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    run_and_exit()
