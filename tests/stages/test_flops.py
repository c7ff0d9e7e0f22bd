import json
import subprocess
import sys

import pytest

from runner import torch_private
from runner.errors import InputError
from runner.flops.registry import REGISTERED
from runner.pipeline import Case
from runner.stages.flops import FlopsStage
from runner.torch_private import autograd
from runner.workloads.instance import Instance
from runner.workloads.recipe import Recipe
from tests.flops import workloads

ONLY_COUNT = "pipeline=[workload,flops]"
LLAMA_1B = (ONLY_COUNT, "workload=llama_1b", "workload.batch=4", "workload.seq=4096")
LLAMA_1B_FLOPS = 134_676_215_758_848
LLAMA_1B_MATRIX_WEIGHTS = 16 * (2 * 2048 * (2048 + 512) + 3 * 2048 * 8192) + 2048 * 128_256


def callable_named(name):
    return ONLY_COUNT, "workload=callable", f"workload.target={workloads.__name__}:{name}", "workload.step=forward"


def without_angles(flops):
    return flops["model"] - sum(own for path, own in flops["by_module"].items() if "rotary" in path)


@pytest.mark.parametrize(
    "more",
    [
        ["workload.step=backward"],
        ["workload.step=train", "workload.checkpointing=true"],
        ["workload.step=backward", "workload.attention=eager"],
        ["workload.step=backward", "workload.attention=flex_attention"],
        ["workload.step=backward", "dtype=fp8"],
        [
            "workload.step=backward",
            "pipeline=[workload,custom_ops,flops]",
            "custom_ops.check=false",
            "custom_ops=fused",
        ],
    ],
    ids=lambda more: more[-1],
)
def test_model_flops_are_those_of_the_reference_form(run_here, more):
    outcome = run_here(*LLAMA_1B, *more)
    flops = outcome.case["flops"]
    assert (without_angles(flops), flops["uncounted"], flops["counted_on"]) == (LLAMA_1B_FLOPS, [], "meta")
    assert sum(flops["by_dtype"].values()) == flops["model"] < flops["hardware"] == sum(flops["by_phase"].values())
    assert ("fp8" in flops["by_dtype"]) == ("dtype=fp8" in more)
    assert not flops.get("hardware_uncounted")
    assert outcome.result["teardown"]["clean"]


@pytest.mark.parametrize(("dtype", "format_name"), [("amp_bf16", "bf16"), ("tf32", "tf32"), ("fp32", "fp32")])
def test_the_format_is_that_of_the_products_and_not_of_the_weights(run_here, dtype, format_name):
    assert list(run_here(ONLY_COUNT, "workload=tiny", f"dtype={dtype}").case["flops"]["by_dtype"]) == [format_name]


def test_decode_is_bound_by_reading_the_weights_and_the_cache(run_here):
    case = run_here(*LLAMA_1B, "workload.step=decode", "soc=h100_sxm").case
    assert without_angles(case["flops"]) == 2 * 4 * (LLAMA_1B_MATRIX_WEIGHTS + 16 * 2 * 4096 * 2048)
    weights_and_cache = 2 * (LLAMA_1B_MATRIX_WEIGHTS + 16 * 2 * 4 * 4095 * 512)
    assert case["flops"]["unavoidable_bytes"] == pytest.approx(weights_and_cache, rel=1e-3)
    assert (case["bound"]["limit"], case["bound"]["operators"][0]["name"]) == ("memory", "aten::mm")


def test_where_meta_fails_the_device_counts(run_here):
    flops = run_here(*callable_named("positive_rows")).case["flops"]
    assert (flops["model"], flops["counted_on"]) == (2 * 3 * 16 * 16, "cpu")


def test_where_meta_guesses_the_device_counts_unless_it_is_forbidden(run_here):
    assert run_here(*callable_named("random_mask")).case["flops"]["model"] == 36 * 64
    guessed = run_here(*callable_named("random_mask"), "flops.where=meta").case
    assert guessed["flops"]["model"] == 64 * 64
    assert "all query-key pairs" in guessed["notes"][0]


def test_a_workloads_own_autocast_is_counted_where_it_acts(run_here):
    assert run_here(*callable_named("own_autocast"), "dtype=fp32").case["flops"]["by_dtype"] == {"bf16": 2 * 8**3}


def test_literals_and_a_ctc_loss_need_no_device(run_here):
    flops = run_here(*callable_named("speech"), "workload.step=backward").case["flops"]
    assert (flops["model"], flops["counted_on"]) == (2 * 2 * 6 * 16 * 5, "meta")


def test_a_bound_only_case_is_never_built_on_the_device(make_run, tmp_path):
    import torch

    class OnAnyDevice(Recipe):
        def describe(self):
            return {"kind": "hf"}

        def build(self, device, undo):
            function, args = workloads.positive_rows(torch.device(device), torch.float32)
            return Instance(function, function, device, args=args)

    run = make_run()
    run.add_cases([Case("large", OnAnyDevice(), "bound_only"), Case("small", OnAnyDevice())])
    workloads.BUILT_ON.clear()
    FlopsStage(where="device").run(run, tmp_path)
    assert workloads.BUILT_ON == ["meta", "cpu"]
    assert "cannot be counted on meta" in run.cases[0].reason


def test_a_hook_from_the_config(run_here):
    target, original = f"{workloads.__name__}:unseen", workloads.unseen
    outcome = run_here(*callable_named("hidden_product"), f"flops.hooks=[{{target:'{target}',formula:matmul}}]")
    assert outcome.case["flops"]["model"] == 2 * 8**3
    hooks = outcome.facts("flops")["hooks"]
    assert target in hooks["installed"]
    assert "flash_attn:flash_attn_func" in hooks["skipped"]
    assert (workloads.unseen, target in REGISTERED, outcome.result["teardown"]["clean"]) == (original, False, True)


def test_a_hook_from_a_decorator(run_here, tmp_path):
    target = f"{workloads.__name__}:unseen"
    module = tmp_path / "formulas.py"
    module.write_text(f"from runner.stages.flops import formula_for\nformula_for('{target}')(lambda a, b: 42)\n")
    try:
        assert run_here(*callable_named("hidden_product"), f"flops.modules=['{module}']").case["flops"]["model"] == 42
    finally:
        REGISTERED.pop(target, None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("flops.where=metta", "Did you mean 'meta'"),
        ("flops.hooks=[{target:no_colon,formula:matmul}]", "pkg.module:attr.path"),
        ("flops.hooks=[{target:'a:b',formula:matmull}]", "Did you mean 'matmul'"),
        ("flops.hooks=[{target:'a:b',formula:matmul,backward:-1}]", "from 0 to 100"),
    ],
)
def test_bad_settings_are_refused_before_the_run(run_here, override, message):
    with pytest.raises(InputError, match=message):
        run_here(ONLY_COUNT, "workload=tiny", override)


@pytest.mark.parametrize(("target", "message"), [("math:sqr", "Did you mean 'sqrt'"), ("aten::mmm", "No operator")])
def test_a_target_that_is_not_there_is_bad_input(run_here, target, message):
    outcome = run_here(*callable_named("hidden_product"), f"flops.hooks=[{{target:'{target}',formula:matmul}}]")
    assert outcome.exit_status == 2
    assert message in outcome.result["error"]["message"]


def test_ranges_reach_the_trace(run_here):
    outcome = run_here(*callable_named("positive_rows"), "flops.ranges=true")
    trace = json.loads((outcome.stage_folder("flops") / outcome.case["flops"]["trace"]).read_text())
    assert "1536-aten::addmm" in {event.get("name") for event in trace["traceEvents"]}


def test_the_package_imports_without_torch():
    check = "import sys, runner.stages.flops as flops; flops.FlopsStage(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_the_count_is_of_a_steady_step(run_here):
    flops = run_here(*callable_named("folds_its_weights_once")).case["flops"]
    assert (flops["model"], flops["hardware"], flops["by_call"]) == (2 * 4 * 32 * 32, 2 * 4 * 32 * 32, None)


def test_work_that_keeps_growing_is_timed_and_gets_no_rate(run_here):
    case = run_here(
        *callable_named("remembers_every_call"), "pipeline=[workload,flops,benchmark]", "benchmark=quick"
    ).case
    assert case["flops"]["by_call"][:2] == [2 * 1001 * 8, 2 * 1002 * 8]
    assert (case["seconds"]["median"] > 0, case["flops_per_second"], case["of_ceiling"]) == (True, None, None)
    assert "the work changes between calls" in case["notes"][-1]


def test_a_frozen_layer_gets_no_credit_for_its_gradients(run_here):
    freeze = "pipeline=[workload,freeze,flops]", f"+freeze._target_={workloads.__name__}.FreezeFirst"
    flops = run_here(*callable_named("two_layers"), *freeze, "workload.step=backward").case["flops"]
    # Both forward passes, and the second layer's two gradients: the first layer's bias still needs one of them.
    assert flops["model"] == flops["hardware"] == 4 * 2 * 8 * 64 * 64


def test_windows_in_plain_attention_and_dense_experts_of_transformers(run_here):
    sizes = "hidden_size:64,num_attention_heads:4,num_key_value_heads:2,head_dim:32,vocab_size:160,num_hidden_layers:2"
    small = ONLY_COUNT, "workload=hf", "workload.batch=2", "workload.seq=96", "workload.step=forward"

    def model_flops(model_type, fields):
        config = f"workload.config={{{sizes},intermediate_size:96,{fields}}}"
        return without_angles(run_here(*small, f"workload.model_type={model_type}", config).case["flops"])

    def expected(pairs, experts, router):
        layer = 64 * 32 * (4 + 4 + 2 + 2) + experts * 3 * 64 * 96 + 64 * router
        return 2 * 192 * (2 * layer + 64 * 160) + 2 * 4 * 4 * 32 * pairs

    window, causal, chunked = 16 * 17 // 2 + 80 * 16, 96 * 97 // 2, 3 * 32 * 33 // 2
    routed = "num_local_experts:8,num_experts_per_tok"
    assert model_flops("gemma2", "sliding_window:16") == expected(window + causal, 1, 0)
    assert model_flops("gpt_oss", f"sliding_window:16,{routed}:2") == expected(window + causal, 2, 8)
    assert model_flops("llama4_text", f"attention_chunk_size:32,{routed}:1") == expected(2 * chunked, 1 + 1, 8)


def test_a_torch_that_lacks_a_private_name_loses_only_the_count(run_here, monkeypatch):
    monkeypatch.delitem(vars(autograd), "current_node", raising=False)
    monkeypatch.setitem(autograd.PATHS, "current_node", "torch._C:_moved_away")
    monkeypatch.setattr(torch_private, "UNAVAILABLE", {})
    outcome = run_here("workload=tiny", "pipeline=[workload,flops,benchmark]", "benchmark=quick")
    assert (outcome.exit_status, outcome.case["flops"], outcome.case["seconds"]["median"] > 0) == (0, None, True)
    assert torch_private.UNAVAILABLE == {"FLOP counts": "this torch has no torch._C._moved_away"}
