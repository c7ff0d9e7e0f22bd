import pytest
import torch

from runner.formats import RUNNABLE
from runner.optimize.quantise import AscendWeight, QuantisedWeight


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize(("outputs", "inputs"), [(24, 256), (65_544, 32)], ids=["groups", "a large vocabulary"])
def test_the_operators_give_what_the_portable_form_does(chip, name, outputs, inputs):
    torch.manual_seed(0)
    weight, x = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16(), torch.randn(2, 3, inputs).bfloat16()
    ours, theirs = (kind.of(weight, RUNNABLE[name].for_rows(inputs)) for kind in (QuantisedWeight, AscendWeight))
    torch.testing.assert_close(theirs(x), ours(x), rtol=0.02, atol=0.03)
    assert chip.calls["npu_quant_matmul" if name == "w8a8" else "npu_weight_quant_batchmatmul"] == 1 + (
        outputs > 65_535
    )
    torch.testing.assert_close(theirs.dequantise(), ours.dequantise())
