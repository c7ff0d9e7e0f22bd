"""What results on a chip are compared with: the host's fp64, and the references of torch_npu's operators.

Kernels do nothing here but copies are real. So these functions take only the device and dtype of their input.
"""

import pytest
import torch

from runner.accuracy.calls import check_op
from runner.accuracy.fp64 import has_fp64
from runner.accuracy.norms import elementwise
from runner.accuracy.samples import Sample
from runner.errors import RunError
from runner.stages.workload.operators import Operator
from runner.undo import UndoLog
from runner.workloads.operators.recipe import OperatorRecipe, Precision
from tests.ascend.references import FLOATS, REFERENCES, beside_the_real_operators

VALUES = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


def shifted(x):
    """In fp32 this loses twelve bits."""
    return ((VALUES.to(x.dtype) + 4096) - 4096).to(x.device)


def another_on_the_host(x):
    return -shifted(x) if x.is_cpu else shifted(x)


def scaled(factor):
    return lambda x: (VALUES * factor).to(x.device)


WRONG = [(scaled(1.01), shifted), (scaled(1), another_on_the_host)]


def test_the_chip_has_no_fp64_and_the_host_has(npu):
    assert (has_fp64(npu.torch_device), has_fp64("cpu")) == (False, True)


def test_an_op_is_judged_by_the_hosts_fp64(npu):
    sample = Sample([VALUES.to(npu.torch_device)])
    check = check_op("It", scaled(1), shifted, sample, 3, "its reference")
    assert check.passed and 1e-5 < check.eager_error < 1e-3
    for function, reference in WRONG:
        with pytest.raises(RunError, match="disagrees"):
            check_op("It", function, reference, sample, 3, "its reference")


def test_an_operator_is_judged_by_the_hosts_fp64(npu, monkeypatch):
    def verify(candidate, reference):
        recipe = OperatorRecipe(Operator("op", reference), (64, 256), Precision("fp32", torch.float32))
        plain, other = (recipe.build(npu.torch_device, UndoLog()) for _ in range(2))
        other.call = candidate
        return recipe.verify(plain, other)

    monkeypatch.setattr("runner.accuracy.operators.elementwise", lambda got, truth: elementwise(got.cpu(), truth.cpu()))
    assert verify(scaled(1), shifted).tolerance > 1e-4
    for candidate, reference in WRONG:
        with pytest.raises(RunError, match="Wrong result"):
            verify(candidate, reference)


@pytest.mark.parametrize("schema", REFERENCES)
def test_a_reference_has_the_schema_of_the_real_operator(npu, schema):
    """Later versions add optional arguments."""
    ours, real = (
        torch._C.parse_schema(f"npu::{schema}"),
        getattr(torch.ops.npu, schema.partition("(")[0]).default._schema,
    )
    assert real.is_backward_compatible_with(ours)


@pytest.mark.parametrize("dtype", FLOATS)
def test_its_results_have_the_real_shapes_and_dtypes(npu, dtype):
    for name, *results in beside_the_real_operators(dtype):
        real, ours = ([(each.shape, each.stride(), each.dtype) for each in tensors] for tensors in results)
        assert real == ours, name
