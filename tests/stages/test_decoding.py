"""The compile stage's choice between a decoder and torch.compile."""

import pytest

from runner.optimize.decoding.loop import LoopDecoder

QUICK = ("benchmark.iters=2", "benchmark.warmup=1", "benchmark.metrics=[latency,tokens_per_second,peak_memory]")
QUICK += ("workload.seq=24", "pipeline=[workload,flops,compile,benchmark]")
UNPROFILED = (*QUICK, "benchmark.profile=false")


@pytest.mark.parametrize(("step", "dtype"), [("prefill", "w8a8"), ("decode", "bf16"), ("generate", "w4")])
def test_a_decoder_is_timed_and_checked_against_the_plain_model(run_here, step, dtype):
    outcome = run_here(f"workload.step={step}", f"dtype={dtype}", "workload.new_tokens=4", *QUICK)
    case = outcome.case
    assert outcome.exit_status == 0 and outcome.result["teardown"]["clean"]
    assert case["decoding"] == {"path": "torch", "reason": None, "has_graph": False}
    check = case["compile"]["check"]
    assert (case["compile"]["strategy"], check["passed"], check["against"]) == ("decoder", True, "fp32")
    assert (bool(case["time_to_first_token"]), bool(case["time_between_tokens"])) == (
        step != "decode",
        step != "prefill",
    )
    assert step != "generate" or len(case["token_times"]["between"]) == 2 * 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_decoders_time_goes_to_the_modules_whose_work_it_does(run_here, device):
    model = ("workload=llama_1b", "workload.config.num_hidden_layers=2") if device == "cuda" else ()
    profile = run_here(f"device={device}", *model, "workload.step=decode", *QUICK, "workload.batch=1").case["profile"]
    seconds = {path: module["seconds"] for path, module in profile["modules"].items()}
    blocks = ("self_attn", "self_attn.o_proj", "mlp", "mlp.down_proj")
    owners = ["model.embed_tokens", "lm_head", *(f"model.layers.*.{name}" for name in blocks)]
    assert all(seconds[path] > 0 for path in owners)
    assert sum(seconds[path] for path in owners) > (0.95 if device == "cuda" else 0.5) * sum(seconds.values())


def test_only_the_decoders_cache_is_held(run_here):
    case = run_here("workload.step=decode", *UNPROFILED, "workload.seq=256", "workload.batch=8").case
    size = case["size"]
    assert size["cache_bytes"] <= case["peak_memory"] - size["parameter_bytes"] < 1.9 * size["cache_bytes"]


def test_a_decoder_that_goes_wrong_only_at_length_fails_the_run(run_here, monkeypatch):
    prefill = LoopDecoder.prefill
    monkeypatch.setattr(LoopDecoder, "prefill", lambda self, ids, mask=None: prefill(self, ids[:, :8], mask))
    outcome = run_here("workload.step=generate", "workload.new_tokens=2", *UNPROFILED)
    assert outcome.exit_status == 1 and "output.logits is off" in outcome.case["reason"]
    assert outcome.case["seconds"] is None


@pytest.mark.parametrize(
    ("overrides", "reason", "compiled"),
    [
        (["workload.step=prefill", "compile.backend=eager"], "compile.backend asks", True),
        (["workload.step=generate", "compile.decoder=false"], "compile.decoder is false", False),
        (["workload.step=generate", "workload.attention=eager"], "swaps", False),
        (
            [
                *("workload=hf", "workload.model_type=t5", "workload.step=generate"),
                "workload.config={d_model:32,d_ff:32,num_layers:1,vocab_size:64}",
            ],
            "not a decoder-only",
            False,
        ),
    ],
)
def test_the_plain_path_says_why(run_here, overrides, reason, compiled):
    case = run_here(*overrides, "workload.new_tokens=2", "compile.check=false", *UNPROFILED).case
    assert (case["status"], case["decoding"]["path"], case["compile"]["compiled"]) == ("ok", "plain", compiled)
    assert reason in case["decoding"]["reason"]


@pytest.mark.cuda
@pytest.mark.parametrize(("step", "dtype"), [("prefill", "w4"), ("decode", "w8a8"), ("generate", "w8")])
def test_on_a_gpu_a_token_is_one_graph_of_our_kernels(run_here, step, dtype):
    outcome = run_here("device=cuda", f"workload.step={step}", f"dtype={dtype}", "workload.new_tokens=4", *QUICK)
    assert outcome.exit_status == 0 and outcome.case["compile"]["check"]["passed"]
    assert outcome.case["decoding"] == {"path": "triton", "reason": None, "has_graph": step != "prefill"}
