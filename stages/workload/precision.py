"""The parts of `dtype` that are not the dtype of a tensor."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from torch import nn

from runner.devices.precision import set_matmul_precision
from runner.errors import InputError
from runner.formats import WeightFormat
from runner.optimize.quantise import convert
from runner.pipeline import Case, Run, UndoLog
from runner.workloads.instance import Instance


def apply_precision(run: Run) -> None:
    dtype = run.settings.dtype
    set_matmul_precision(dtype.matmul_precision)
    if dtype.math != "fp8":
        return
    _import_torchao(run, "torchao.float8", "dtype=fp8")
    from runner.optimize.fp8 import quantise

    def transform(case: Case, instance: Instance, undo: UndoLog) -> None:
        case.record.fp8 = quantise(instance.module, undo)

    for case in run.cases:
        case.add_transform("quantise", partial(transform, case))


def convert_weight(run: Run, module: nn.Module, name: str, format: WeightFormat, is_transposed: bool) -> None:
    _import_torchao(run, "torchao.quantization", f"Timing {format.name}")
    convert(module, name, format, is_transposed)


def lacks_math(run: Run, name: str) -> bool:
    chip = run.settings.soc or run.device.match(run.settings.presets)
    return bool(chip and chip.dtypes and name not in chip.dtypes)


def _import_torchao(run: Run, module: str, needed_by: str) -> None:
    if module in sys.modules:
        return
    if find_spec("torchao") is None:
        raise InputError(f"{needed_by} needs torchao: pip install 'mfu-runner[torchao]'.")
    with run.importing("torchao"):
        import_module(module)
