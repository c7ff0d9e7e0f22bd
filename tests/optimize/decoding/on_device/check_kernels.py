"""The decoder on our Triton kernels, beside the model's own forward: on a GPU, or in Triton's interpreter."""

import os

import pytest
import torch

from runner.optimize.decoding import decoder as opening
from runner.optimize.decoding import tiles
from runner.optimize.decoding.decoder import open_decoder
from runner.undo import UndoLog
from tests.optimize.decoding.models import errors_against, quantise, tiny

DEVICE = os.environ["KERNEL_DEVICE"]
SMALL = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
CASES = [
    ("qwen2", SMALL, None, [6]),
    ("gemma3_text", SMALL, None, [6, 2]),
    ("phi3", {"num_hidden_layers": 1}, "w8", [2, 1]),
    ("qwen3", {"num_hidden_layers": 1, "head_dim": 24, "num_attention_heads": 4}, "w4", [2, 1, 1, 1, 1]),
    ("mixtral", {"num_hidden_layers": 1, "intermediate_size": 32}, "w4", [3]),
    ("qwen3_moe", {"num_hidden_layers": 1, "mlp_only_layers": []}, "w8", [3, 2]),
]
# No size is a power of two, and a row takes several blocks.
ODD = {"hidden_size": 1152, "intermediate_size": 9088, "head_dim": 96, "num_attention_heads": 12, "vocab_size": 1001}
EXPERTS = {"hidden_size": 256, "moe_intermediate_size": 384, "head_dim": 64}
ON_GPU = [
    ("qwen2", ODD, None, [1500], torch.bfloat16),
    ("gemma3_text", ODD | {"head_dim": 256, "sliding_window": 600}, None, [1100, 3, 700], torch.float16),
    ("qwen2", ODD, "w4", [70, 9, 33], torch.bfloat16),
    ("gemma3_text", ODD, "w8", [70], torch.bfloat16),
    ("llama", ODD, "w4", list(range(1, 41)), torch.bfloat16),
    ("qwen3_moe", EXPERTS, "w4", [30], torch.bfloat16),
    ("phi3", EXPERTS, "w4", [30], torch.float16),
    ("qwen3_moe", EXPERTS, None, list(range(1, 71)), torch.float32),
]
SIZES = {"matvec_tiles": {"LANES": 4}, "integer_tiles": {"LANES": 2, "programs": 1}, "matmul_tiles": {"BLOCK": 64}}
ROUNDING = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes a second for a few dozen, and the test repeats the check at first use."""
    if DEVICE == "cpu":
        for name, sizes in SIZES.items():
            own = getattr(tiles, name)
            monkeypatch.setattr(tiles, name, lambda *shape, own=own, sizes=sizes: own(*shape) | sizes | {"ROWS": 64})
        monkeypatch.setattr(opening, "_compare", lambda *arguments: None)


@pytest.mark.parametrize(
    ("family", "changes", "weights", "lengths", "dtype"),
    ON_GPU if DEVICE == "cuda" else [(*case, torch.float32) for case in CASES],
)
def test_the_logits_are_the_models(family, changes, weights, lengths, dtype):
    model = tiny(family, DEVICE, dtype, **changes)
    if weights:
        quantise(model, weights)
    with UndoLog() as undo:
        decoder = open_decoder(model, len(lengths), max(lengths) + 5, undo)
        assert (decoder.path, decoder.reason, decoder.has_graph) == ("triton", None, DEVICE == "cuda")
        errors = errors_against(model, decoder, lengths, 5 if DEVICE == "cuda" else 1)
    # In 16 bits a token may go to another expert.
    assert (errors.median() if "moe" in family and dtype != torch.float32 else errors.max()) < ROUNDING[dtype]
