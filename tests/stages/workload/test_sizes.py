import pytest
import torch

from runner.tensors import bytes_of

WIDTH, HEADS, HEAD, VOCABULARY, LAYERS, BATCH, SEQ = 32, 4, 8, 99, 2, 3, 20
SMALL = f"hidden_size:{WIDTH},num_attention_heads:{HEADS},vocab_size:{VOCABULARY},num_hidden_layers:{LAYERS}"
LATENT = "kv_lora_rank:16,q_lora_rank:16,qk_rope_head_dim:4,qk_nope_head_dim:8,v_head_dim:8,num_key_value_heads:4"


def size_of(run_here, model_type, fields, *overrides):
    workload = ["workload=hf", f"workload.model_type={model_type}", f"workload.config={{{SMALL},{fields}}}"]
    return run_here(*workload, f"workload.batch={BATCH}", f"workload.seq={SEQ}", *overrides).case["size"]


@pytest.mark.parametrize(
    ("model_type", "fields", "numbers_a_layer"),
    [
        ("llama", "num_key_value_heads:2", SEQ * 2 * 2 * HEAD),
        # The next token sees itself and the five before it.
        ("mistral", "num_key_value_heads:2,sliding_window:6", 5 * 2 * 2 * HEAD),
    ],
)
def test_the_kv_cache_is_sized_apart(run_here, model_type, fields, numbers_a_layer):
    size = size_of(run_here, model_type, fields, "workload.step=decode", "pipeline=[workload]")
    assert size["cache_bytes"] == LAYERS * BATCH * numbers_a_layer * 2
    assert size["state_bytes"] == size["parameter_bytes"] == 2 * size["parameters"]
    assert size["input_bytes"] == BATCH * SEQ * 8


def test_latent_attention_is_sized_as_transformers_caches_it(run_here):
    size = size_of(run_here, "deepseek_v3", LATENT, "workload.step=decode", "pipeline=[workload]")
    # Older releases keep each head's keys and values, newer ones the latent and the rotary key.
    assert size["cache_bytes"] / (LAYERS * BATCH * SEQ * 2) in (HEADS * (12 + 8), 16 + 4)


@pytest.mark.parametrize(("step", "positions", "loss"), [("forward", SEQ, 0), ("train", SEQ, 4), ("decode", 1, 0)])
def test_the_outputs_are_the_logits(run_here, step, positions, loss):
    size = size_of(run_here, "llama", "intermediate_size:48", f"workload.step={step}", "pipeline=[workload,flops]")
    assert size["output_bytes"] == BATCH * positions * VOCABULARY * 2 + loss
    assert (size["cache_bytes"] is None) == (step != "decode")


def quantised(device, dtype):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = torch.nn.Linear(512, 64, bias=False, device=device, dtype=dtype)
    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
    return layer, (torch.randn(2, 512, device=device, dtype=dtype),)


def test_quantised_weights_have_their_real_size(run_here):
    size = run_here("workload=callable", f"workload.target={__name__}:quantised", "pipeline=[workload]").case["size"]
    assert size["parameters"] == 512 * 64
    # A byte a weight, and for each row a scale and a zero point of at most 8 bytes each.
    assert 512 * 64 < size["parameter_bytes"] <= 512 * 64 + 64 * 16


def test_views_count_for_no_more_than_their_storage():
    table = torch.zeros(10, 10)
    assert bytes_of([table[:2]]) == 80
    assert bytes_of([table, table.T, table[:1].expand(1000, 10)]) == 400
