"""Python imports this at the start of each process of a measured job, since its folder is on PYTHONPATH.

So the script is run by Python itself, and a launcher's workers are measured too. A process that never imports torch
loads nothing more. It must parse on any Python that the job may start.
"""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(__file__)  # noqa: PTH120
PACKAGE = os.path.dirname(os.path.dirname(HERE))  # noqa: PTH120


def _load(name: str, file: str) -> object:
    spec = importlib.util.spec_from_file_location(name, PACKAGE + file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _watch() -> None:
    try:
        found = importlib.machinery.PathFinder.find_spec("runner")
        if found and found.origin and not os.path.samefile(found.origin, PACKAGE + "/__init__.py"):  # noqa: PTH121
            raise ImportError("the job has a module of its own named runner: " + found.origin)
        if "runner" not in sys.modules:
            _load("runner", "/__init__.py")
        importlib.import_module("runner.measuring.process").watch_this_process()
    except Exception as error:
        print("mfu-runner: this process is not measured: " + str(error), file=sys.stderr)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != HERE]
    if sys.version_info >= (3, 11):  # noqa: UP036
        vars(_load("_mfu_runner_imports", "/imports.py"))["when_imported"]("torch", _watch)
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):  # The user's own, which this one hides.
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
