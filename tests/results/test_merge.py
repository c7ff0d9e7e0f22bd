import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.results.merge import merge_ranks, merge_repeats, merge_shards
from runner.results.records import Count
from runner.results.result import Teardown, result_from_json


def record(cases, status="ok", leaks=(), **fields):
    error = None if status == "ok" else {"stage": "benchmark", "message": status}
    teardown = {"clean": not leaks, "leaks": list(leaks), "imports": []}
    return result_from_json({"status": status, "error": error, "teardown": teardown, "cases": cases, **fields})


def case(name="a", samples=None, **facts):
    seconds = samples and {"median": sorted(samples)[len(samples) // 2], "samples": samples}
    return {"name": name, "status": "ok", "role": "measured", "seconds": seconds, **facts}


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 20), st.integers(1, 6))
def test_shards_give_the_cases_back_in_their_order(count, shards):
    cases = [case(str(number)) for number in range(count)]
    assert merge_shards([record(cases[shard::shards]) for shard in range(shards)]).cases == record(cases).cases


def test_ranks_take_the_slowest_of_each_step_and_sum_their_work():
    work = {"tokens": 8, "flops": {"model": 10, "hardware": 12, "unused": 1, "by_dtype": {"bf16": 10}, "uncounted": []}}
    merged = merge_ranks([record([case(samples=samples, **work)]) for samples in ([1, 5, 2], [4, 1, 3])])
    (joined,) = merged.cases
    assert (joined.seconds.samples, joined.seconds.median) == ([4, 5, 3], 4)
    assert joined.flops == Count(model=20, hardware=24, unused=2, by_dtype={"bf16": 20})
    assert (joined.tokens, merged.device.count) == (16, 2)


def test_the_median_of_repeats_is_the_median_of_their_medians():
    repeats = [[1, 1, 1, 1, 1, 1, 1], [2], [3]]
    assert merge_repeats([record([case(samples=samples)]) for samples in repeats]).cases[0].seconds.median == 2


@pytest.mark.parametrize("merge", [merge_ranks, merge_repeats, merge_shards])
def test_the_worst_part_decides(merge):
    merged = merge([record([case()]), record([case()], "interrupted", ["a hook"]), record([], "crashed")])
    assert (merged.status, merged.error.message) == ("crashed", "crashed")
    assert merged.teardown == Teardown(clean=False, leaks=["a hook"])


def test_the_gauge_of_repeats_is_their_median():
    timings = [{"median": 1, "samples": [1], "gauge": {"compute": a, "memory": b}} for a, b in ((9, 4), (1, 6), (2, 5))]
    merged = merge_repeats([record([case(seconds=timing)]) for timing in timings])
    assert merged.cases[0].seconds.gauge == {"compute": 2, "memory": 5}


@pytest.mark.parametrize("merge", [merge_ranks, merge_repeats, merge_shards])
def test_a_users_facts_and_every_missing_feature_are_kept(merge):
    merged = merge([record([case(mine=[1])], unavailable={name: "a cause"}) for name in "ab"])
    assert (merged.cases[0].extra, list(merged.unavailable)) == ({"mine": [1]}, ["a", "b"])
