import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.analysis.answers import derive
from runner.results.result import result_from_json, result_to_json


def figure(value, source="the data sheet"):
    return {"value": value, "source": source}


HERE = {
    "name": "here",
    "kind": "cuda",
    "peak": {"bf16": figure(100e12), "fp8": figure(200e12, "the fp8 note")},
    "bandwidth": figure(1e12),
    "memory": figure(80e9),
    "l2_cache": figure(0.5e9),
}
ELSEWHERE = HERE | {"name": "elsewhere", "peak": {"bf16": figure(25e12)}, "memory": figure(8e9)}


def recorded(by_dtype, seconds=1.0, asked=HERE, detected=HERE, chips=1, flops=None, **case):
    model = sum(by_dtype.values())
    counted = {"model": model, "hardware": model, "by_dtype": by_dtype, "hardware_by_dtype": by_dtype, "uncounted": []}
    case = {"name": "a", "role": "measured", "status": "ok", "seconds": {"median": seconds}} | case
    return {
        "status": "ok",
        "device": {"count": chips},
        "dtype": {"math": "bf16"},
        "presets": {"asked": asked, "detected": detected},
        "cases": [case | {"flops": counted | (flops or {})}],
    }


def derived(data):
    derive(record := result_from_json(data))
    return result_to_json(record)


def result_of(*args, **kwargs):
    return derived(recorded(*args, **kwargs))


def case_of(*args, **kwargs):
    return result_of(*args, **kwargs)["cases"][0]


def test_the_figures_of_a_plain_case():
    result = result_of(
        {"bf16": 80e12},
        seconds=2.0,
        flops={"hardware_by_dtype": {"bf16": 100e12}, "full_square": 90e12, "unavoidable_bytes": 500e9},
        tokens=1000,
        baseline_seconds={"median": 3.0},
        ceiling={"flops": 80e12},
    )
    expected = {"mfu": 0.4, "hfu": 0.5, "mfu_full_square": 0.45, "of_ceiling": 0.5, "flops_per_second": 40e12}
    expected |= {"bandwidth_use": 0.25, "tokens_per_second": 500, "speedup": 1.5}
    assert {name: result["cases"][0][name] for name in expected} == pytest.approx(expected)
    assert result["peak"] == {"soc": "here", "flops": 100e12, "source": "the data sheet", "by_dtype": {"bf16": 100e12}}


def test_each_format_is_set_against_its_own_peak():
    result = result_of({"fp8": 60e12, "bf16": 20e12})
    assert result["cases"][0]["mfu"] == pytest.approx(60 / 200 + 20 / 100)
    assert result["peak"]["flops"] == pytest.approx(160e12)
    assert result["peak"]["source"] == "the fp8 note; the data sheet"


def test_a_format_with_no_sourced_peak_gives_no_mfu_unless_it_is_a_sliver():
    case = case_of({"bf16": 40e12, "fp32": 1e12}, ceiling={"flops": 82e12})
    assert (case["mfu"], case["bound"], case["of_ceiling"]) == (None, None, 0.5)
    assert all("no published peak for fp32" in note for note in case["notes"]) and len(case["notes"]) == 2
    assert case_of({"bf16": 40e12, "fp32": 1e6})["mfu"] == pytest.approx(0.4)


def test_a_preset_that_is_not_here_gives_a_bound_and_never_an_mfu():
    result = result_of({"bf16": 50e12}, asked=ELSEWHERE, detected=None)
    assert (result["peak"], result["cases"][0]["mfu"], result["cases"][0]["bound"]["min_seconds"]) == (None, None, 2)
    beside = result_of({"bf16": 50e12}, asked=ELSEWHERE)
    assert (beside["peak"]["soc"], beside["cases"][0]["mfu"]) == ("here", 0.5)
    assert beside["cases"][0]["bound"]["soc"] == "elsewhere"


@pytest.mark.parametrize(("model", "hardware"), [(150 * 10**12, 150 * 10**12), (90 * 10**12, 150 * 10**12)])
def test_a_rate_above_the_peak_fails_the_case_and_the_run(model, hardware):
    result = result_of({"bf16": model}, flops={"hardware_by_dtype": {"bf16": hardware}}, name="fast", tokens=8)
    (case,) = result["cases"]
    assert (case["status"], result["status"], case["seconds"]["median"]) == ("failed", "failed", 1.0)
    assert [case[name] for name in ("mfu", "hfu", "flops_per_second", "tokens_per_second")] == [None] * 4
    causes = ["150,000,000,000,000", "100 TFLOP/s", "the data sheet", "less work than was counted"]
    assert all(part in result["error"]["message"] for part in causes)


def test_compiled_code_gets_no_credit_for_work_that_reaches_no_result():
    flops = {"hardware_by_dtype": {"bf16": 80e12}, "unused": 50e12}
    assert case_of({"bf16": 20e12}, flops=flops)["hfu"] == pytest.approx(0.8)
    assert case_of({"bf16": 20e12}, flops=flops, compile={"graphs": 1})["hfu"] == pytest.approx(0.3)


def test_the_time_of_a_launch_gives_a_speed_up_and_no_rate():
    result = recorded({"bf16": 10e12}, baseline_seconds={"median": 2.0})
    result["cases"][0]["seconds"]["mode"] = "wrapper"
    result = derived(result)
    assert [result["cases"][0][name] for name in ("speedup", "mfu", "flops_per_second")] == [2.0, None, None]


def test_uncounted_work_makes_the_mfu_a_lower_bound():
    assert case_of({"bf16": 1e12})["mfu_is_lower_bound"] is False
    case = case_of({"bf16": 1e12}, flops={"uncounted": [{"op": "mine::fused"}]})
    assert case["mfu_is_lower_bound"] is True
    assert "mine::fused" in case["notes"][0]


def test_chips_share_the_work_and_the_state():
    case = case_of({"bf16": 200e12}, chips=4, size={"state_bytes": 300e9})
    bound = case["bound"]
    assert (case["mfu"], bound["min_seconds"], bound["state_bytes"], bound["fits"]) == (0.5, 0.5, 75e9, None)


def test_a_bound_set_by_memory_leaves_out_what_the_cache_could_hold():
    operators = {"mm": {"flops": 1e12, "unavoidable_bytes": 30e9}, "cat": {"flops": 0, "unavoidable_bytes": 10e9}}
    flops = {"unavoidable_bytes": 41e9, "by_operator": operators}
    bound = case_of({"bf16": 1e12}, flops=flops, size={"state_bytes": 81e9})["bound"]
    assert (bound["limit"], bound["min_seconds"], bound["max_mfu"], bound["fits"]) == ("memory", 0.04, 0.25, False)
    assert [(each["name"], each["share"]) for each in bound["operators"]] == [("mm", 0.75), ("cat", 0.25)]


def test_work_with_no_matrix_product_has_no_mfu():
    case = case_of({}, flops={"unavoidable_bytes": 501e9})
    assert (case["mfu"], case["flops_per_second"], case["bound"]["min_seconds"]) == (None, None, 0.5)


def test_data_from_a_cache_gives_no_bandwidth_use():
    case = case_of({}, seconds=1e-4, flops={"unavoidable_bytes": 0.4e9})
    assert (case["bytes_per_second"], case["bandwidth_use"], case["bound"]) == (4e12, None, None)
    assert "cache" in case["notes"][0]


def test_a_run_that_beats_the_bound_of_its_own_chip_withdraws_it():
    case = case_of({"bf16": 1e12}, seconds=0.02, flops={"unavoidable_bytes": 41e9})
    assert (case["bound"], case["mfu"]) == (None, 0.5)
    assert "No bound" in case["notes"][-1]


def test_roles_and_failures():
    assert case_of({"bf16": 1e12}, role="stand_in")["bound"] is None
    for unmeasured in (case_of({"bf16": 1e12}, role="bound_only"), case_of({"bf16": 1e12}, status="failed")):
        assert (unmeasured["mfu"], unmeasured["flops_per_second"]) == (None, None)
        assert unmeasured["bound"]["min_seconds"] == 0.01


@settings(max_examples=100, derandomize=True, database=None)
@given(st.data())
def test_any_subset_of_the_facts_will_do(data):
    result = recorded({"bf16": 50e12}, tokens=8, ceiling={"flops": 80e12}, size={"state_bytes": 1})
    for record, names in [
        (result, ["device", "dtype", "presets"]),
        (result["cases"][0]["flops"], ["hardware", "hardware_by_dtype"]),
        (result["cases"][0], ["flops", "seconds", "tokens", "ceiling", "size"]),
    ]:
        for name in data.draw(st.sets(st.sampled_from(names))):
            record.pop(name) if data.draw(st.booleans()) else record.update({name: None})
    once = derived(result)
    case = once["cases"][0]
    assert json.loads(json.dumps(derived(once), allow_nan=False)) == once
    assert case["mfu"] == (0.5 if result.get("presets") and case.get("flops") and case.get("seconds") else None)
