"""Decoding with torch_npu's operators, which here are their references."""

import pytest
import torch

from runner.optimize.decoding import decoder, merging
from runner.optimize.decoding.npu_operators import NpuOperators
from runner.undo import UndoLog
from tests.optimize.decoding.models import errors_against, tiny


@pytest.mark.parametrize(
    ("family", "dtype", "rounding", "operator"),
    [
        ("qwen2", torch.float16, 1e-2, "npu_fused_infer_attention_score"),
        ("gemma3_text", torch.float16, 1e-2, "npu_fused_infer_attention_score"),
        ("qwen3_moe", torch.float32, 1e-5, "npu_grouped_matmul"),
    ],
)
def test_the_logits_are_the_models(family, dtype, rounding, operator, chip, monkeypatch):
    monkeypatch.setattr(decoder, "_operators_for", lambda device, reasons: [lambda: NpuOperators])
    monkeypatch.setattr(merging, "MERGING_DEVICES", ("cpu",))
    model = tiny(family, dtype=dtype)
    with UndoLog() as undo:
        opened = decoder.open_decoder(model, 2, 20, undo)
        assert (opened.path, opened.reason) == ("torch_npu", None)
        assert errors_against(model, opened, [9, 3], 5).max() < rounding
    assert chip.calls.keys() >= {operator, "npu_rms_norm", "npu_rotary_mul", "scatter_update_"}
