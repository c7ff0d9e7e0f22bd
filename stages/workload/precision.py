"""The parts of `dtype` that are not the dtype of a tensor."""

from runner.devices.precision import set_matmul_precision
from runner.pipeline import Run


def apply_precision(run: Run) -> None:
    dtype = run.settings.dtype
    set_matmul_precision(dtype.matmul_precision)
    if dtype.math == "fp8":
        from runner.optimize.fp8 import quantise_cases

        quantise_cases(run)
