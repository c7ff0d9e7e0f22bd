import json

import pytest

from runner.__main__ import main
from runner.analysis.findings import top_findings
from runner.results.reader import open_stored
from tests.results import samples

GIB = 2**30
# Qwen2.5-7B's published config.
QWEN = (
    "workload=hf",
    "workload.model_type=qwen2",
    "workload.config={hidden_size:3584,intermediate_size:18944,num_hidden_layers:28,num_attention_heads:28,"
    "num_key_value_heads:4,vocab_size:152064}",
    "workload.seq=4096",
    "soc=910b2",
)
QWEN_WEIGHTS = 2 * 7_615_616_512


def bound_of(size, chips=1, strategy="none", **fields):
    """On a chip of 80 GB."""
    case = samples.case(role="bound_only", flops=samples.count(), size=size)
    device = {"kind": "cpu", "name": "host", "count": chips}
    config = {"distributed": {"strategy": strategy}, **fields.pop("config", {})}
    return samples.result(case, kind="cpu", device=device, config=config, **fields)["cases"][0]["bound"]


@pytest.mark.parametrize(
    ("size", "chips", "strategy", "state", "least", "fits"),
    [
        ({"state_bytes": 1}, 1, "none", 1, 1, None),
        ({"state_bytes": 100e9}, 2, "ddp", 100e9, 100e9, False),
        ({"state_bytes": 100e9}, 2, "fsdp2", 50e9, 50e9, None),
        ({"state_bytes": 400e9}, 4, "fsdp2", 100e9, 100e9, False),
        ({"state_bytes": 100e9, "cache_bytes": 40e9}, 2, "fsdp2", 50e9, 90e9, False),
        ({"state_bytes": 10e9, "parameter_bytes": 10e9, "output_bytes": 71e9}, 1, "none", 10e9, 81e9, False),
        # The logits are alive before the gradients are.
        ({"state_bytes": 72e9, "parameter_bytes": 18e9, "output_bytes": 20e9}, 1, "none", 72e9, 74e9, None),
        (None, 1, "none", None, None, None),
    ],
)
def test_what_one_chip_must_hold(size, chips, strategy, state, least, fits):
    bound = bound_of(size, chips, strategy)
    assert (bound["state_bytes"], bound["least_bytes"], bound["fits"]) == (state, least, fits)


def test_logits_that_a_fused_loss_may_spare_do_not_count():
    stages = [{"name": "custom_ops", "status": "ok", "seconds": 1, "folder": "1_custom_ops"}]
    fused = {"custom_ops": {"providers": ["fused"]}}
    assert bound_of({"state_bytes": 1e9, "output_bytes": 90e9}, config=fused, stages=stages)["fits"] is None
    assert bound_of({"state_bytes": 1e9, "output_bytes": 90e9}, config=fused)["fits"] is False


@pytest.mark.parametrize(
    ("step", "batch", "least", "fits"),
    [
        # Keys and values: 28 layers, 4 heads of 128, two bytes each.
        ("decode", 256, QWEN_WEIGHTS + 256 * 4096 * 2 * 28 * 4 * 128 * 2, False),
        ("decode", 128, QWEN_WEIGHTS + 128 * 4096 * 2 * 28 * 4 * 128 * 2, None),
        # Weights and AdamW's two moments, and the logits.
        ("train", 64, 3 * QWEN_WEIGHTS + 64 * 4096 * 152_064 * 2, False),
    ],
)
def test_a_real_model_on_a_910b2(run_here, step, batch, least, fits):
    outcome = run_here(*QWEN, f"workload.step={step}", f"workload.batch={batch}", "pipeline=[workload,flops]")
    bound = outcome.case["bound"]
    assert (bound["least_bytes"], bound["fits"]) == (pytest.approx(least, rel=0.002), fits)
    with open_stored(outcome.folder) as stored:
        advice = " ".join(finding.advice for finding in top_findings(stored.runs[0].record))
    assert "larger batch" not in advice


def test_a_larger_batch_is_advised_only_where_there_may_be_room(tmp_path):
    def advice(name, **facts):
        flops = samples.count(unavoidable_bytes=10**13)
        folder = samples.write_run(tmp_path / name, samples.profiled_case(idle=3, flops=flops, **facts))
        with open_stored(folder) as stored:
            return " ".join(finding.advice for finding in top_findings(stored.runs[0].record))

    roomy = advice("roomy", size={"state_bytes": 1e9})
    assert all(words in roomy for words in ("larger batch", "Raise the batch"))
    assert "batch" not in advice("full", size={"state_bytes": 1e9}, peak_memory=50e9)
    assert "batch" not in advice("cache unknown", size={"state_bytes": 1e9}, work={"step": "decode"})


@pytest.mark.parametrize(("strategy", "state", "fits"), [("ddp", 100e9, False), ("fsdp2", 50e9, None)])
def test_a_stored_fits_true_is_not_believed(tmp_path, strategy, state, fits):
    case = samples.case(role="bound_only", flops=samples.count(), size={"state_bytes": 100e9})
    device = {"kind": "cpu", "name": "host", "count": 2}
    result = samples.result(case, kind="cpu", device=device, config={"distributed": {"strategy": strategy}})
    (case,) = result["cases"]
    del case["bound"]["least_bytes"]
    case["bound"] |= {"state_bytes": 100e9, "fits": True}
    (tmp_path / "result.json").write_text(json.dumps(result))
    with open_stored(tmp_path) as stored:
        bound = stored.runs[0].result["cases"][0]["bound"]
    assert (bound["state_bytes"], bound["fits"]) == (state, fits)
    assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    assert ("fits in" in page, "DOES NOT FIT" in page) == (False, fits is False)
