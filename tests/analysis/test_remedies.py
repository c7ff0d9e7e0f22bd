"""Advice fits the run: it is never on already, and it can be set."""

import pytest

from runner.analysis.remedies import Remedies
from runner.report.headline import headline
from runner.report.waterfall import waterfall
from runner.results.reader import open_stored
from tests.results import samples
from tests.results.samples import compiled, count, profiled_case

STAGES = [{"name": name, "status": "ok"} for name in ("inductor", "workload", "custom_ops", "compile", "benchmark")]
CAUSES = ("unfused_attention", "dense_mask", "slow_attention", "slow_matmul", "memory_bound_kernels", "host_bound")


def remedies(kind="hf", config=None, **facts):
    facts = {"compile": compiled(strategy="regional", backend="inductor"), "work": {"kind": kind}, **facts}
    result = samples.record(profiled_case(**facts), kind="cuda", stages=STAGES, config=config or {})
    return Remedies(result.cases[0], result)


def test_what_is_off_is_offered():
    found = remedies(other_attentions=["flex_attention"], config={"workload": {"checkpointing": True}})
    assert [getattr(found, cause)().fix for cause in (*CAUSES[1:], "recompute")] == [
        ["workload.attention=flex_attention"],
        None,
        ["inductor=max-autotune"],
        ["custom_ops=fused"],
        ["compile.mode=reduce-overhead"],
        ["workload.checkpointing=false"],
    ]


@pytest.mark.parametrize("cause", CAUSES)
def test_what_is_on_is_not(cause):
    config = {"custom_ops": {"providers": ["fused"]}, "compile": {"mode": "max-autotune"}}
    advice, fix = getattr(remedies(config=config), cause)()
    assert fix is None
    assert not any(word in advice for word in ("regional", "custom", "autotune", "Try"))


@pytest.mark.parametrize("kind", ["callable", "script", "trace"])
@pytest.mark.parametrize("cause", [*CAUSES, "recompute"])
def test_a_users_code_is_not_told_to_set_a_models_settings(kind, cause):
    found = remedies(
        kind, other_attentions=["sdpa", "flex_attention"], **{} if kind == "callable" else {"compile": None}
    )
    advice, fix = getattr(found, cause)()
    assert "workload." not in advice
    assert kind == "callable" or fix is None


def test_a_step_that_waits_for_memory_is_judged_by_bandwidth(tmp_path):
    """400 GB need 100 ms of the 250: 90 in the matmuls, which take 110, and 10 in attention, which takes 80."""
    operators = {
        "aten::mm": {"flops": 8 * 10**10, "unavoidable_bytes": 36 * 10**10},
        samples.ATTENTION: {"flops": 2 * 10**10, "unavoidable_bytes": 4 * 10**10},
    }
    shares = {"bf16": 10**11}
    flops = count(model=10**11, hardware=10**11, by_dtype=shares, hardware_by_dtype=shares, by_operator=operators)
    folder = samples.write_run(tmp_path / "run", profiled_case(flops=flops | {"unavoidable_bytes": 4 * 10**11}))
    with open_stored(folder) as stored:
        (case,) = (result := stored.runs[0].record).cases
    expected = {"memory_traffic": 99.9, "matmul_below_bandwidth": 20, "attention_below_bandwidth": 70}
    expected |= {"other_kernels": 50, "idle": 10, "communication": 0}
    assert {name: 1000 * seconds for name, seconds in case.losses.items()} == pytest.approx(expected)
    assert case.findings[0].message.endswith("1.60 TB/s, 40% of the chip's bandwidth")
    assert case.findings[0].seconds == pytest.approx(0.19 - 0.1)
    assert not any("ceiling" in each.message for each in case.findings)
    labels = [figure.label for figure in headline(result)[0].figures]
    assert labels.index("bandwidth use") < labels.index("MFU")
    assert waterfall(case).title == "From peak bandwidth to achieved"


@pytest.mark.parametrize(("generated", "is_advised"), [(0.001, True), (0.04, False)])
def test_a_job_is_told_to_compile_unless_its_kernels_show_that_it_does(generated, is_advised):
    times = {"triton_poi_fused_add_0": generated, "elementwise_kernel": 0.05 - generated}
    profile = {"kernels": [{"name": name, "seconds": seconds, "kind": "other"} for name, seconds in times.items()]}
    advice = remedies("trace", compile=None, profile=profile).memory_bound_kernels().advice
    assert ("torch.compile" in advice) == is_advised


@pytest.mark.parametrize("cause", ["unfused_attention", "dense_mask"])
@pytest.mark.parametrize(
    ("chip", "providers", "is_offered"), [("H200", [], True), ("H200", ["fused"], False), ("A100-SXM4-80GB", [], False)]
)
def test_our_attention_is_offered_on_hopper(cause, chip, providers, is_offered):
    case = profiled_case(compile=compiled(strategy="regional", backend="inductor"), work={"kind": "hf"})
    result = samples.record(case, kind="cuda", stages=STAGES, config={"custom_ops": {"providers": providers}})
    result.device.name = f"NVIDIA {chip}"
    assert getattr(Remedies(result.cases[0], result), cause)().fix == (["custom_ops=fused"] if is_offered else None)
