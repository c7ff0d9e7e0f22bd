"""Prefill, decode and generate, and quantised weights. Each figure is derived from the model's sizes."""

import json

import pytest
import torch

from runner.dtypes import DType
from runner.errors import ImpossibleError, InputError
from runner.flops.counter import on_meta
from runner.flops.work import EXPECTED_EXPERTS
from runner.optimize.quantise import convert
from runner.tensors import bytes_of
from runner.workloads.counting import count_steady_step
from runner.workloads.hf.generate import standing_for
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.inference import count_of_request
from runner.workloads.recipe import BuildOptions

WIDTH, INNER, HEADS, GROUPS, HEAD, VOCABULARY, LAYERS, BATCH, SEQ = 128, 256, 4, 2, 32, 96, 2, 2, 20
SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS, "num_key_value_heads": GROUPS}
SIZES |= {"vocab_size": VOCABULARY, "num_hidden_layers": LAYERS}
ATTENTION, MLP, OUTPUT = 2 * WIDTH * (HEADS + GROUPS) * HEAD, 3 * WIDTH * INNER, VOCABULARY * WIDTH
IN_LAYERS, NORMS = LAYERS * (ATTENTION + MLP), (2 * LAYERS + 1) * WIDTH
A_PAIR, CACHED_A_TOKEN = LAYERS * 4 * HEADS * HEAD, LAYERS * 2 * GROUPS * HEAD
# Token ids, rotary frequencies and the like.
SUNDRY_BYTES = 600
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
LATENT |= {"num_key_value_heads": HEADS}


def recipe_of(step, model_type="llama", dtype="bf16", batch=BATCH, seq=SEQ, new_tokens=5, options=None, **config):
    model = HfModel(
        step=step, model_type=model_type, config=SIZES | config, batch=batch, seq=seq, new_tokens=new_tokens
    )
    weights = DType(dtype, "float32" if dtype == "fp32" else "bfloat16")
    return HfRecipe(model, BuildOptions(weights, convert=convert, **options or {}))


def counted(recipe):
    with on_meta():
        parts = [(count_steady_step(part.build("meta", None)), times) for part, times in recipe.parts()]
    return count_of_request(parts) if len(parts) > 1 else parts[0][0]


def least_bytes(weight_bytes, cached, batch=BATCH):
    """The weights, so many numbers of each sequence's cache, and the logits."""
    return weight_bytes + 2 * NORMS + 2 * batch * (cached + VOCABULARY)


def assert_moves(count, least):
    assert least <= count.unavoidable_bytes <= least + SUNDRY_BYTES


def in_bf16(count):
    """Without the rotary angles, which some releases of transformers find with a matmul in fp32."""
    return count.by_dtype["bf16"]


def prefill_flops(pairs):
    return BATCH * (2 * SEQ * IN_LAYERS + pairs * A_PAIR + 2 * OUTPUT)


def decode_flops(keys):
    return BATCH * (2 * (IN_LAYERS + OUTPUT) + keys * A_PAIR)


def test_prefill_takes_the_logits_of_one_position_and_writes_the_cache():
    recipe = recipe_of("prefill")
    count = counted(recipe)
    assert in_bf16(count) == prefill_flops(SEQ * (SEQ + 1) // 2)
    assert (recipe.tokens, recipe.size.cache_bytes) == (BATCH * SEQ, 2 * BATCH * SEQ * CACHED_A_TOKEN)
    assert_moves(count, least_bytes(2 * (IN_LAYERS + OUTPUT), SEQ * CACHED_A_TOKEN))


@pytest.mark.parametrize("window", [None, 6])
def test_decode_reads_only_the_windows_part_of_the_cache(window):
    count, keys = counted(recipe_of("decode", "mistral", sliding_window=window)), window or SEQ
    assert in_bf16(count) == decode_flops(keys)
    assert_moves(count, least_bytes(2 * (IN_LAYERS + OUTPUT), (keys - 1) * CACHED_A_TOKEN))


@pytest.mark.parametrize("window", [1000, SEQ + 4], ids=["full", "the window fills halfway"])
def test_a_request_is_its_prefill_and_each_of_its_tokens(window):
    recipe = recipe_of("generate", "mistral", new_tokens=10, sliding_window=window)
    count, keys = counted(recipe), [min(context, window) for context in range(SEQ + 1, SEQ + 10)]
    assert in_bf16(count) == prefill_flops(SEQ * (SEQ + 1) // 2) + sum(map(decode_flops, keys))
    cached = SEQ + sum(each - 1 for each in keys)
    least = 10 * least_bytes(2 * (IN_LAYERS + OUTPUT), 0) + 2 * BATCH * cached * CACHED_A_TOKEN
    assert least <= count.unavoidable_bytes <= least + 10 * SUNDRY_BYTES
    assert (recipe.tokens, count.passes["decode"].times) == (10 * BATCH, 9)


@pytest.mark.parametrize("first", range(1, 20, 3))
def test_a_few_contexts_stand_for_all(first):
    config = type("Config", (), {"sliding_window": 11, "attention_chunk_size": 8})

    def work(context):
        return 3 + context + min(context, 11) + (context - 1) % 8

    found = sum(work(context) * times for context, times in standing_for(first, 30, config))
    assert found == sum(map(work, range(first, 31)))


def moe_bytes(experts_read, batch):
    weights = LAYERS * (ATTENTION + 8 * WIDTH) + experts_read * MLP + OUTPUT
    return least_bytes(2 * weights, (SEQ - 1) * CACHED_A_TOKEN, batch)


@pytest.mark.parametrize(("batch", "experts"), [(1, 2), (2, 8 * (1 - 0.75**2))])
def test_on_meta_a_moe_reads_the_experts_that_its_tokens_are_expected_to_choose(batch, experts):
    count = counted(recipe_of("decode", "mixtral", batch=batch, **EXPERTS))
    assert_moves(count, moe_bytes(LAYERS * experts, batch))
    assert (EXPECTED_EXPERTS in count.notes) == (batch > 1)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_on_a_device_a_moe_reads_the_experts_that_its_tokens_chose(implementation):
    instance, chosen = recipe_of("decode", "mixtral", batch=3, **EXPERTS).build("cpu", None), []
    instance.module.set_experts_implementation(implementation)
    for layer in instance.module.model.layers:
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, given: chosen.append(len(set(given[1].flatten().tolist())))
        )
    assert_moves(count_steady_step(instance), moe_bytes(sum(chosen), 3))
    assert sum(chosen) > 2 * LAYERS


def test_a_moe_that_runs_every_expert_must_read_only_the_chosen():
    def moved(experts):
        config = {"num_local_experts": experts, "intermediate_size_mlp": INNER, "head_dim": HEAD}
        return counted(recipe_of("decode", "llama4_text", batch=1, **config)).unavoidable_bytes

    # Only the router grows.
    assert moved(8) - moved(4) == 2 * LAYERS * 4 * WIDTH


def test_latent_attention_reads_its_latent_cache_and_expands_a_token_once():
    short, long = (recipe_of("decode", "deepseek_v3", seq=seq, **LATENT) for seq in (SEQ, SEQ + 10))
    if short.size.cache_bytes != 2 * LAYERS * BATCH * SEQ * (64 + 16):
        pytest.skip("this transformers keeps each head's keys and values")
    short, long = counted(short), counted(long)
    assert long.unavoidable_bytes - short.unavoidable_bytes == 10 * 2 * LAYERS * BATCH * (64 + 16)
    assert long.model - short.model == 10 * LAYERS * BATCH * 2 * HEADS * (48 + 32)
    assert long.hardware - long.model == (SEQ + 9) * LAYERS * BATCH * 2 * 64 * HEADS * (32 + 32)
    assert sum(long.by_module.values()) == sum(long.by_dtype.values()) == long.model


def test_prefill_gives_the_last_position_of_a_forward_pass():
    expected = recipe_of("forward", dtype="fp32").build("cpu", None).step().logits[:, -1:]
    instance = recipe_of("prefill", dtype="fp32").build("cpu", None)
    for _ in range(2):
        outputs = instance.step()
        torch.testing.assert_close(outputs.logits, expected)
        assert outputs.past_key_values.get_seq_length() == SEQ


def test_no_token_ends_a_request():
    instance = recipe_of("generate", new_tokens=12, batch=1, vocab_size=3, eos_token_id=2).build("cpu", None)
    assert instance.step().shape == (1, SEQ + 12)
    assert len(instance.requests[0]) == 12 and instance.requests[0] == sorted(instance.requests[0])


def test_an_encoder_decoder_starts_from_one_token():
    config = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 1, "vocab_size": VOCABULARY}
    recipe = HfRecipe(HfModel(step="generate", model_type="t5", config=config, seq=SEQ, new_tokens=4))
    assert recipe.build("cpu", None).step().shape == (1, 1 + 4)
    square, mlp = 32 * 32, 2 * 32 * 64
    encoder = SEQ * (4 * square + mlp + 2 * SEQ * 32) + SEQ * 2 * square
    decoder = sum(6 * square + mlp + 2 * (context + SEQ) * 32 + 32 * VOCABULARY for context in range(1, 5))
    assert counted(recipe).model == 2 * (encoder + decoder)


def row_scales(bits):
    return LAYERS * (2 * (HEADS + GROUPS) * HEAD + 2 * INNER + WIDTH) * bits


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("w8", 8 * (IN_LAYERS + OUTPUT) + row_scales(16) + 16 * VOCABULARY), ("w4", 4.25 * (IN_LAYERS + OUTPUT))],
)
def test_a_quantised_model_is_sized_as_it_is_built(dtype, bits):
    recipe = recipe_of("decode", dtype=dtype)
    assert recipe.size.parameters == IN_LAYERS + 2 * OUTPUT + NORMS
    assert recipe.size.parameter_bytes == bits / 8 + 2 * (OUTPUT + NORMS)
    assert bytes_of(recipe.build("cpu", None).parameters()) == recipe.size.parameter_bytes
    assert_moves(counted(recipe), least_bytes(bits / 8, (SEQ - 1) * CACHED_A_TOKEN))


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("mixtral", EXPERTS | {"num_experts_per_tok": 8}), ("gpt_oss", EXPERTS | {"num_experts_per_tok": 8})],
)
def test_quantised_experts_give_nearly_the_same_logits(model_type, config):
    exact, near = (recipe_of("decode", model_type, dtype, **config).build("cpu", None) for dtype in ("bf16", "w8"))
    assert (near.step().logits - exact.step().logits).norm() < 0.04 * exact.step().logits.norm()
    assert bytes_of(near.parameters()) < 0.55 * bytes_of(exact.parameters())


def test_a_model_too_large_for_bf16_is_quantised_as_it_is_drawn():
    small = type("Small", (), {"free_memory": lambda _: 500_000})()
    recipe = recipe_of("decode", dtype="w4", options={"device": small}, tie_word_embeddings=True)
    instance = recipe.build("cpu", None)
    assert bytes_of(instance.parameters()) == recipe.size.parameter_bytes == 4.25 * IN_LAYERS / 8 + 2 * (OUTPUT + NORMS)
    assert instance.step().logits.std() > 0.05 and recipe.quantisation.left == ["lm_head"]


COMPRESSED = {"quant_method": "compressed-tensors", "ignore": ["re:.*lm_head"]}
COMPRESSED |= {"config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "int", "group_size": 64}}}}


@pytest.mark.parametrize(
    ("config", "bits", "timed_as"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, (4 + 20 / 128) * IN_LAYERS, "w4"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8 * IN_LAYERS + row_scales(24), "w8"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, (8 + 32 / 4096) * IN_LAYERS, "w8a8"),
        ({"quant_method": "awq", "modules_to_not_convert": ["mlp"]}, LAYERS * (4.15625 * ATTENTION + 16 * MLP), "w4"),
        (COMPRESSED, 4.25 * IN_LAYERS, "w4"),
    ],
    ids=["awq", "gptq", "fp8", "awq in part", "compressed-tensors"],
)
def test_a_named_format_is_counted_and_sized_as_its_checkpoints_are(config, bits, timed_as):
    recipe = recipe_of("decode", quantization_config=config)
    count = counted(recipe)
    assert recipe.size.parameter_bytes == bits / 8 + 2 * (2 * OUTPUT + NORMS)
    assert_moves(count, least_bytes(bits / 8 + 2 * OUTPUT, (SEQ - 1) * CACHED_A_TOKEN))
    assert count.by_dtype.get("fp8", 0) == (2 * BATCH * IN_LAYERS if timed_as == "w8a8" else 0)
    assert recipe.quantisation.timed_as == timed_as and recipe.describe()["dtype"].startswith(config["quant_method"])


def test_mxfp4_is_of_the_chosen_experts_alone():
    plain, small = (
        counted(recipe_of("decode", "gpt_oss", batch=1, quantization_config=config, **EXPERTS))
        for config in (None, {"quant_method": "mxfp4"})
    )
    assert plain.unavoidable_bytes - small.unavoidable_bytes == LAYERS * 2 * MLP * (16 - 4.25) / 8


def test_gpt_oss_20b_has_the_size_of_its_checkpoint():
    config = {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}
    # total_size in the model.safetensors.index.json of openai/gpt-oss-20b.
    assert HfRecipe(HfModel(step="forward", model_type="gpt_oss", config=config)).size.parameter_bytes == 13_761_264_768


def test_a_chip_without_fp8_runs_such_a_checkpoint_with_wide_activations():
    recipe = recipe_of("decode", quantization_config={"quant_method": "fp8"}, options={"lacks_math": "fp8".__eq__})
    assert recipe.quantisation.timed_as == "w8" and "fp8" not in counted(recipe).by_dtype


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"step": "train", "dtype": "w4"}, ImpossibleError, "dtype=w4 has no gradients"),
        (
            {"step": "train", "quantization_config": {"quant_method": "awq"}},
            ImpossibleError,
            "quantization_config=null",
        ),
        ({"step": "decode", "quantization_config": {"quant_method": "aqlm"}}, InputError, "names aqlm"),
        ({"step": "decode", "quantization_config": {"quant_method": "awq", "bits": "x"}}, InputError, "not valid"),
        ({"step": "decode", "quantization_config": {"quant_method": "mxfp4"}}, ImpossibleError, "no stack of experts"),
        ({"step": "generate", "new_tokens": 1}, InputError, "workload.new_tokens"),
    ],
)
def test_refusals(settings, error, words):
    with pytest.raises(error, match=words):
        recipe_of(**settings)


QUICK = ("pipeline=[workload,flops,benchmark]", "benchmark.iters=3", "benchmark.warmup=1", "benchmark.profile=false")
QUICK += ("benchmark.metrics=[latency,tokens_per_second]",)


def test_a_request_on_an_awq_config_from_end_to_end(run_here, tmp_path):
    config = {"model_type": "llama", **SIZES, "quantization_config": {"quant_method": "awq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    workload = ("workload=hf", f"workload.model={tmp_path}", "workload.step=generate", "workload.new_tokens=5")
    outcome = run_here(*workload, "workload.seq=8", "workload.batch=2", "soc=h200", *QUICK)
    case, first, between = outcome.case, *outcome.case["token_times"].values()
    assert outcome.exit_status == 0 and outcome.result["teardown"]["clean"]
    assert (len(first), len(between)) == (3, 3 * 4)
    assert 0.5 < (sum(first) + sum(between)) / sum(case["seconds"]["samples"]) < 1
    assert case["time_to_first_token"]["median"] == sorted(first)[1]
    assert between[5] <= case["time_between_tokens"]["median"] <= between[6] < case["time_between_tokens"]["p99"]
    assert case["tokens_per_second"] == pytest.approx(10 / case["seconds"]["median"])
    assert (case["work"]["dtype"], case["decoding"]["path"]) == ("awq", "plain")
    assert any("The time is of w4" in note for note in case["notes"])


def two_layers(device, dtype):
    model = torch.nn.Sequential(
        *(torch.nn.Linear(64, size, bias=False, device=device, dtype=dtype) for size in (64, 7))
    )
    return model, (torch.randn(3, 64, device=device, dtype=dtype),)


def test_a_users_own_model_is_quantised(run_here):
    case = run_here("workload=callable", f"workload.target={__name__}:two_layers", "dtype=w8a8", *QUICK).case
    assert (case["status"], case["work"]["dtype"], case["quantisation"]["left"]) == ("ok", "w8a8", ["1"])
    assert case["flops"]["by_dtype"] == {"int8": 2 * 3 * 64 * 64, "bf16": 2 * 3 * 64 * 7}
    assert case["size"]["parameter_bytes"] == 64 * (64 + 2) + 2 * 64 * 7
