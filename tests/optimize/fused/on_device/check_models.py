"""Whole models with a provider, against transformers' own code. The compile stage's check does the comparing."""

import os
import re
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import triton.language as tl
from triton.runtime import interpreter

from runner.optimize.fused import references
from runner.optimize.fused.ops import __all__ as FUSED_OPS
from runner.optimize.providers.fused import fuse_model
from runner.stages.custom_ops import ops
from runner.undo import UndoLog
from tests.conftest import ROOT

DEVICE = os.environ["KERNEL_DEVICE"]
SIZES = ["workload=tiny", "workload.seq=9", "workload.config.hidden_size=64", "workload.config.vocab_size=96"]
SIZES += ["workload.config.intermediate_size=48"]
BACKEND = "aot_eager" if DEVICE == "cpu" else "inductor"
QUICK_TIMING = ["benchmark.iters=2", "benchmark.warmup=0", "benchmark.profile=false"]
LAYER_OPS, LOSS = ["attention_inputs", "feed_forward"], ["linear_cross_entropy"]
ONE_OF_8 = "distributed.one_rank=true distributed.ranks=8 workload.seq=8"


@pytest.fixture(autouse=True)
def small_examples(monkeypatch):
    if DEVICE == "cpu":
        for name, size in {"TOKENS": 16, "WIDTH": 48, "INNER_WIDTH": 48, "CLASSES": 48}.items():
            monkeypatch.setattr(references, name, size)


@pytest.fixture
def run_model(run_here):
    def run(*overrides, provider="fused", stages="workload,custom_ops,compile", sizes=SIZES):
        fixed = [f"device={DEVICE}", *sizes, "workload.step=backward", f"pipeline=[{stages}]"]
        fixed += [f"custom_ops={provider}", "custom_ops.fuse_from=1"] if "custom_ops" in stages else []
        fixed += [f"compile.backend={BACKEND}"] if "compile" in stages else []
        outcome = run_here(*fixed, *overrides)
        assert outcome.exit_status == 0, outcome.result["error"] or outcome.case["reason"]
        assert outcome.result["teardown"]["leaks"] == []
        return outcome

    return run


def ops_that_ran(outcome):
    assert outcome.case["compile"]["check"]["passed"]
    assert all(swap["ran"] for swap in outcome.case["swaps"])
    # A chip has rewrites too, with tests of their own.
    return [swap["op"] for swap in outcome.case["swaps"] if swap["op"] in FUSED_OPS]


def test_plain_models_are_fused_and_put_back_in_any_order():
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 96}
    config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    other, model = (transformers.LlamaForCausalLM(config).to(DEVICE) for _ in range(2))
    tokens, layer = torch.randint(96, (2, 9), device=DEVICE), type(model.model.layers[0])
    expected = model(tokens).logits
    with UndoLog() as undo:
        with UndoLog() as earlier:
            fuse_model(other, earlier)
            witness = fuse_model(model, undo, fuse_from=1)
        with witness.step():
            torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
    assert [(swap.op, swap.ran) for swap in witness.swaps] == [(op, True) for op in LAYER_OPS]
    assert {type(each) for each in model.model.layers} == {layer}
    assert not hasattr(torch.ops.mfu_runner, "feed_forward")
    assert vars(ops) == {}


def test_llama_is_fused_checked_and_counted(run_model, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    outcome = run_model(stages="workload,custom_ops,flops,compile")
    assert ops_that_ran(outcome) == LAYER_OPS + LOSS
    loaded = outcome.facts("custom_ops")["ops"]
    assert [op["name"] for op in loaded if op["check"]["passed"] and op["check"]["opcheck"]] == LAYER_OPS + LOSS
    assert outcome.case["compile"]["breaks"] == []
    plain = run_model(provider="default", stages="workload,flops").case["flops"]
    assert outcome.case["flops"]["hardware"] == plain["hardware"]
    assert outcome.case["flops"]["uncounted"] == []
    checks = [run.facts("custom_ops")["ops"][0]["check"] for run in (outcome, run_model(stages="workload,custom_ops"))]
    assert [check["remembered"] for check in checks] == [False, True]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("workload.model_type=qwen2 dtype=amp_bf16", LAYER_OPS + LOSS),
        ("workload.model_type=mistral workload.config.sliding_window=4 workload.step=forward dtype=fp32", LAYER_OPS),
        ("workload.model_type=qwen3 workload.config.head_dim=16 dtype=fp16", ["feed_forward", *LOSS]),
        ("workload.checkpointing=true workload.step=train dtype=fp32", LAYER_OPS + LOSS),
        (f"{ONE_OF_8} distributed.context=2 workload.checkpointing=selective dtype=mixed_bf16", LAYER_OPS + LOSS),
        (f"{ONE_OF_8} distributed.tensor=2", ["gated_mlp", *LOSS]),
    ],
)
def test_other_models_steps_and_dtypes(run_model, overrides, expected):
    assert ops_that_ran(run_model(*overrides.split(), "custom_ops.check=false")) == expected


def test_the_loss_of_another_family_is_fused_and_counted_without_its_logits(run_model):
    bert = [
        "workload=hf",
        "workload.model_type=bert",
        "workload.seq=512",
        "workload.batch=8",
        "+workload.config.num_hidden_layers=2",
    ]
    fused, plain = (
        run_model(*bert, provider=each, stages="workload,custom_ops,flops", sizes=()).case
        for each in ("fused", "default")
    )
    assert [swap["op"] for swap in fused["swaps"]] == LOSS
    assert fused["flops"]["hardware"] == plain["flops"]["hardware"]
    assert fused["size"]["output_bytes"] < 8 * 512 * 30522 < plain["size"]["output_bytes"]


def test_the_loss_of_another_family_passes_the_check_and_is_seen_to_run(run_model):
    outcome = run_model(
        "workload.model_type=granite",
        "dtype=fp32",
        "custom_ops.fuse_from=1700",
        stages="workload,custom_ops,flops,compile",
    )
    assert outcome.case["compile"]["check"]["passed"]
    assert [swap["ran"] for swap in outcome.case["swaps"] if swap["op"] in LOSS] == [True]


def test_float8_products_are_fused_and_counted_as_float8(run_model):
    outcome = run_model("dtype=fp8", "workload.seq=8", stages="workload,custom_ops,flops,compile")
    assert ops_that_ran(outcome) == LAYER_OPS + LOSS
    weights = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 48) + 64 * 96
    assert outcome.case["flops"]["by_dtype"]["fp8"] == 6 * 16 * weights


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("workload.model_type=granite", "its forward is not that of Llama's layer"),
        ("workload.model_type=gemma", "its norms are not Llama's"),
        ("workload.config.hidden_act=gelu", "its MLP is not SwiGLU"),
        ("workload.config.mlp_bias=true", "its MLP is not SwiGLU"),
        ("workload.step=decode", "a decode step"),
        ("custom_ops.fuse_from=100000", "smaller than custom_ops.fuse_from"),
    ],
)
def test_what_does_not_match_is_passed_over(run_model, overrides, reason):
    case = run_model(overrides, "custom_ops.check=false", stages="workload,custom_ops").case
    assert not {swap["op"] for swap in case["swaps"]} & set(LAYER_OPS)
    assert reason in case["not_swapped"][0]["reason"]


def test_liger_as_a_provider(run_model, monkeypatch):
    if DEVICE == "cpu":
        # The interpreter has no libdevice, and leaves a float argument as Python's.
        convert = interpreter._implicit_cvt

        def convert_floats_too(value):
            if isinstance(value, float):
                return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
            return convert(value)

        monkeypatch.setattr(interpreter, "_implicit_cvt", convert_floats_too)
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))
    outcome = run_model("dtype=fp32", *QUICK_TIMING, provider="liger", stages="workload,custom_ops,benchmark")
    ran = [swap["op"] for swap in outcome.case["swaps"] if swap["ran"]]
    assert ran == ["liger_rms_norm", "liger_swiglu", "liger_rope", "liger_linear_cross_entropy"]
    assert all(op["check"]["passed"] for op in outcome.facts("custom_ops")["ops"])


def test_the_manual_takes_a_triton_kernel_to_a_measured_speed_up(run_here, tmp_path, monkeypatch):
    page = (ROOT / "docs/custom-ops.md").read_text()
    for name, code in re.findall(r"^```\w+ file=(\S+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    overrides = shlex.split(re.search(r"--config-dir conf (.*?)```", page, re.DOTALL)[1].replace("\\\n", ""))
    overrides = [each for each in overrides if not each.startswith("workload=")]
    case = run_here(f"device={DEVICE}", *SIZES, *overrides, *QUICK_TIMING, config_dir=tmp_path / "conf").case
    assert case["swaps"] == [{"target": "LlamaRMSNorm", "op": "rms_norm", "by": "user", "ran": True}]
    assert case["speedup"] == pytest.approx(case["baseline_seconds"]["median"] / case["seconds"]["median"])


def test_flag_gems_kernels_hold_only_during_the_candidates_steps(run_model, monkeypatch):
    """FlagGems needs a chip and an old numpy, so a module with its `enable` and two kernels takes its place."""

    def silu(x):
        calls.append(x.shape)
        return x * x.sigmoid()

    def enable(lib):
        lib.impl("silu", silu, "CUDA")
        lib.impl("erfinv", torch.erf, "CUDA")

    calls = []
    monkeypatch.setitem(sys.modules, "flag_gems", SimpleNamespace(enable=enable))
    case = run_model(*QUICK_TIMING, provider="flag_gems", stages="workload,custom_ops,benchmark").case
    assert case["swaps"] == [{"target": "aten::silu", "op": "silu", "by": "flag_gems", "ran": True}]
    calls.clear()
    torch.nn.functional.silu(torch.ones(1, device=DEVICE))
    assert calls == []
