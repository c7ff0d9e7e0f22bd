import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.optimize.compile.helpers import events

TINY = ["workload=tiny", "workload.seq=8"]
NORM = "rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)"
OPS = """
    from torch.nn.functional import silu as original_silu
    def rms_norm(x, weight, eps): return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
    def whole_norm(module, x): return rms_norm(x, module.weight, module.variance_epsilon)
    def rotate(x): return torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    def silu(x): return x * x.sigmoid()
    def same_silu(x): return original_silu(x)
    def circular_silu(x): return torch.nn.functional.silu(x)
    def relu(x): return x.relu()
"""
COMPILED = "workload,custom_ops,compile"
SILU = "torch.nn.functional.silu(x * 2) + 1"


def ran(outcome):
    assert outcome.exit_status == 0, outcome.result["error"]
    assert outcome.result["teardown"]["leaks"] == []
    return [(swap["op"], swap["ran"]) for swap in outcome.case["swaps"]]


def test_module_and_function_swaps_run_in_a_compiled_model_and_are_undone(run_ops, write):
    before = modeling_llama.rotate_half, modeling_llama.LlamaRMSNorm.forward
    swaps = {"LlamaRMSNorm": NORM, f"{modeling_llama.__name__}:rotate_half": "rotate"}
    outcome = run_ops(workload=TINY, modules=[write(OPS)], swaps=swaps, stages=COMPILED)
    assert ran(outcome) == [("rms_norm", True), ("rotate", True)]
    assert outcome.case["compile"]["breaks"] == []
    assert (modeling_llama.rotate_half, modeling_llama.LlamaRMSNorm.forward) == before


def test_an_op_may_take_the_module_and_an_eager_step_is_proof_too(run_ops, write):
    swaps = {f"{modeling_llama.__name__}:LlamaRMSNorm.forward": "whole_norm"}
    timing = ["benchmark.iters=2", "benchmark.warmup=0"]
    outcome = run_ops(*timing, workload=TINY, modules=[write(OPS)], swaps=swaps, stages="workload,custom_ops,benchmark")
    assert ran(outcome) == [("whole_norm", True)]


def test_a_swap_is_not_said_to_have_run_when_nothing_did(run_ops, write):
    assert ran(run_ops(calls=SILU, modules=[write(OPS)], swaps={"aten::silu": "silu"})) == [("silu", None)]


def test_an_aten_swap_holds_in_code_from_inductor(run_ops, write):
    swaps = {"aten::silu": "same_silu(self)"}
    outcome = run_ops(
        "compile.backend=inductor", "workload.step=forward",
        calls="torch.nn.functional.silu(x)", modules=[write(OPS)], swaps=swaps, stages=COMPILED,
    )  # fmt: skip
    assert ran(outcome) == [("same_silu", True)]
    code = "".join(path.read_text() for path in outcome.stage_folder("compile").rglob("inductor_output*.py"))
    assert "torch.ops.aten.silu.default(" in code
    assert torch.nn.functional.silu(torch.zeros(1)).item() == 0


def test_a_swap_holds_in_an_artifact_that_is_loaded_without_tracing(run_ops, write, tmp_path):
    settings = {"modules": [write(OPS)], "swaps": {"torch.nn.functional:silu": "silu(input)"}, "stages": COMPILED}
    file = write(f"def step(x): return {SILU}\ndef build(device, dtype): return step, (torch.ones(4, device=device),)")
    workload = ["workload=callable", f"workload.target={file}:build"]
    for hits in (0, 1):
        outcome = run_ops(
            f"compile.cache_dir={tmp_path}",
            "compile.strategy=aot",
            "workload.step=forward",
            "compile.backend=inductor",
            workload=workload,
            **settings,
        )
        assert ran(outcome) == [("silu", True)]
        assert [line["load_result"] == "hit" for line in events(outcome, "aot_cache_load")] == [hits]


@pytest.mark.parametrize("target", ["torch.nn.functional:gelu", "aten::gelu", "torch.nn:GELU"])
def test_a_swap_that_does_not_run_is_an_error(run_ops, write, target):
    outcome = run_ops(calls=SILU, modules=[write(OPS)], swaps={target: "silu"}, stages=COMPILED)
    assert outcome.exit_status == 1
    assert "did not run" in outcome.result["error"]["message"]
    assert outcome.case["swaps"][0]["ran"] is False


@pytest.mark.parametrize(
    ("swaps", "status", "words"),
    [
        ({"torch.nn.functional:silu": "relu(input)"}, 1, "disagrees with torch.nn.functional:silu"),
        ({"aten.silu": "relu"}, 1, "disagrees with aten.silu"),
        ({"torch.nn.functional:silu": "circular_silu(input)"}, 1, "calls the function that it replaces"),
        ({"torch.nn.functional:silu": "silu(inptu)"}, 2, "Did you mean 'input'"),
        ({"torch.nn.functional:silu": "sliu"}, 2, "Did you mean 'silu'"),
        ({"aten::sillu": "silu"}, 2, "Did you mean 'silu'"),
        ({"aten::linear": "silu"}, 2, "no kernel to replace"),
        ({"NoSuchNorm": "silu"}, 2, "module class"),
        ({"math:pi": "silu"}, 2, "not a module class"),
    ],
)
def test_a_wrong_swap_fails_with_its_cause(run_ops, write, swaps, status, words):
    outcome = run_ops(calls=SILU, modules=[write(OPS)], swaps=swaps)
    assert outcome.exit_status == status
    assert words in outcome.result["error"]["message"]
    assert outcome.result["teardown"]["leaks"] == []


def test_on_a_cpu_fused_leaves_the_model_alone_and_says_so(run_ops):
    outcome = run_ops(workload=TINY, providers=["fused"])
    assert ran(outcome) == []
    assert "CPU" in outcome.case["not_swapped"][0]["reason"]
