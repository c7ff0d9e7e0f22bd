"""The fused model against transformers' own code. The compile stage's check compares the loss and every gradient."""

import pytest

SWIGLU = {"npu_swiglu", "npu_swiglu_backward"}
ALL = {"npu_rms_norm", "npu_add_rms_norm", "npu_rms_norm_backward", "npu_rotary_mul", *SWIGLU}
FUSED = "custom_ops=fused custom_ops.fuse_from=1 custom_ops.check=false compile.backend=eager"
STEP = "workload.step=backward workload.batch=2 workload.seq=5 pipeline=[workload,custom_ops,compile]"
SMALL = "workload.config.num_hidden_layers=2 workload.config.vocab_size=96 workload.config.intermediate_size=96"
TINY = "workload=tiny workload.config.hidden_size=64"


@pytest.fixture
def run_fused(run_here):
    return lambda overrides: run_here(*f"{FUSED} {STEP} {SMALL} {overrides}".split()).case


@pytest.mark.parametrize(
    ("overrides", "operators"),
    [
        # The main job's heads and RoPE.
        ("workload=llama_1b workload.on_cpu=full workload.config.hidden_size=128 dtype=bf16", ALL),
        (f"{TINY} dtype=fp32 workload.checkpointing=true", ALL),
        (f"{TINY} dtype=fp16 workload.model_type=qwen2", ALL),
        (f"{TINY} dtype=amp_bf16", SWIGLU),
    ],
)
def test_the_loss_and_gradients_are_those_of_the_unfused_model(run_fused, chip, overrides, operators):
    case = run_fused(overrides)
    assert case["status"] == "ok", case["reason"]
    assert [swap["ran"] for swap in case["swaps"]] == [True] * 3
    check = case["compile"]["check"]
    assert check["passed"] and check["against"] in ("fp32", "fp64")
    assert (check["not_compared"], check["noisy"]) == (["output.logits"], [])
    assert set(chip.calls) == operators


def test_an_operator_that_we_had_misread_would_show(run_fused, chip):
    chip.wrong["npu_rms_norm_backward"] = lambda grads: (grads[0], 1.01 * grads[1])
    assert "The compiled result is wrong: the gradient of" in run_fused(f"{TINY} dtype=fp32")["reason"]
