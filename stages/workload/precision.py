"""The parts of `dtype` that are not the dtype of a tensor."""

from functools import partial
from importlib.util import find_spec

from runner.devices.precision import set_matmul_precision
from runner.errors import InputError
from runner.pipeline import Case, Run, UndoLog
from runner.workloads.instance import Instance


def apply_precision(run: Run) -> None:
    dtype = run.settings.dtype
    set_matmul_precision(dtype.matmul_precision)
    if dtype.math != "fp8":
        return
    if find_spec("torchao") is None:
        raise InputError("dtype=fp8 needs torchao: pip install 'mfu-runner[fp8]'.")
    with run.importing("torchao"):
        from runner.optimize.fp8 import quantise

    def transform(case: Case, instance: Instance, undo: UndoLog) -> None:
        case.record.fp8 = quantise(instance.module, undo)

    for case in run.cases:
        case.add_transform("quantise", partial(transform, case))
