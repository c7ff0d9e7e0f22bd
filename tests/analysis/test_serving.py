"""Latencies, and the sweep of throughput against them, on the made-up chip of 1 PFLOP/s and 4 TB/s."""

import pytest

from runner.analysis.serving import curves_of
from runner.analysis.sweeps import best_point
from runner.report.blocks import Chart
from runner.report.headline import headline
from runner.report.links import Links
from runner.report.serving import serving_blocks
from runner.results.reader import open_stored
from runner.results.result import result_from_json
from tests.results import samples

NO_ROOM = "Out of memory on the chip. It failed to allocate 2 GiB."


def test_a_request_rates_its_prefill_by_compute_and_its_tokens_by_bandwidth():
    prefill = {"by_dtype": {"bf16": 10**14}, "unavoidable_bytes": 2 * 10**10}
    decode = {"by_dtype": {"bf16": 10**10}, "unavoidable_bytes": 16 * 10**9, "times": 100}
    flops = 10**14 + 100 * 10**10
    count = {"model": flops, "by_dtype": {"bf16": flops}, "unavoidable_bytes": 162 * 10**10}
    times = {"first": [0.2], "between": [0.005] * 98 + [0.009] * 3}
    case = samples.case(seconds=samples.timing(0.7), work={"step": "generate"}, tokens=101, token_times=times)
    case["flops"] = count | {"passes": {"prefill": prefill, "decode": decode}}
    result = result_from_json(samples.result(case))
    (case,), (measured, _) = result.cases, headline(result)
    first, between = case.time_to_first_token, case.time_between_tokens
    assert (first.median, first.mfu) == pytest.approx((0.2, 0.5))
    assert (between.median, between.p90, between.p99, between.bandwidth_use) == pytest.approx(
        (0.005, 0.005, 0.009, 0.8)
    )
    # The passes do not overlap, so their bounds add up.
    assert (case.bound.min_seconds, case.bound.limit) == (pytest.approx(0.1 + 100 * 0.004), "memory")
    notes = {figure.label: figure.note for figure in measured.figures}
    assert measured.figures[0].label == "bandwidth use"
    assert "MFU 50.0%" in notes["time to first token"] and "bandwidth use 80.0%" in notes["time between tokens"]


def decode_step(seq, batch):
    """4 ms for the weights, and 1 ms for each 10,000 tokens in the cache. 500,000 do not fit."""
    work, cached = {"step": "decode", "batch": int(batch), "seq": int(seq)}, int(seq) * int(batch)
    seconds = 0.004 + cached * 1e-7
    prediction = {"soc": "other", "seconds": 2 * seconds, "tokens": int(batch), "fits": cached < 50_000}
    if cached >= 500_000:
        return [samples.case(work=work, status="failed", reason=NO_ROOM, prediction=prediction)]
    return [samples.case(seconds=samples.timing(seconds), work=work, tokens=int(batch), prediction=prediction)]


def sweep(folder, most_latency):
    axes = {"workload.seq": ["1000", "10000"], "workload.batch": ["64", "1", "16", "4"]}
    fields = {"config": {"sweep": {"max_latency": most_latency}}, "soc": {"name": "other", "present": False}}
    with open_stored(samples.write_sweep(folder, axes, decode_step, **fields)) as stored:
        return stored


@pytest.mark.parametrize(
    ("most_latency", "measured", "predicted"),
    [
        (None, [(64, "no larger batch was tried"), (16, "batch 64 does not fit")], [16, 4]),
        (0.009, [(16, "batch 64 takes 10.4 ms"), (4, "batch 16 takes 20.0 ms")], [4, None]),
    ],
)
def test_the_largest_batch_fits_and_meets_the_latency(tmp_path, most_latency, measured, predicted):
    curves = curves_of(sweep(tmp_path / "sweep", most_latency))
    assert [curve.source for curve in curves] == ["measured"] * 2 + ["predicted"] * 2
    assert [(curve.best.batch, curve.limit) for curve in curves[:2]] == measured
    assert [curve.best and curve.best.batch for curve in curves[2:]] == predicted
    assert curves[0].points[0].tokens_per_second == pytest.approx(1 / 0.0041)


def test_the_best_point_of_a_sweep_meets_the_latency(tmp_path):
    free, limited = (best_point(sweep(tmp_path / str(most), most))[0].swept for most in (None, 0.009))
    assert (free["workload.batch"], limited["workload.batch"]) == ("64", "16")


def test_the_chart_marks_it_and_keeps_predictions_apart(tmp_path):
    stored = sweep(tmp_path / "sweep", 0.009)
    blocks = serving_blocks(curves_of(stored), Links(tmp_path))
    measured, predicted = (block for block in blocks if isinstance(block, Chart))
    assert measured.title.startswith("MEASURED") and predicted.title.startswith("PREDICTED for other, not measured")
    assert len(measured.plot.marks) == 7
    assert [mark.label for mark in measured.plot.marks if mark.style == "good"] == [
        "batch 16 seq=1000",
        "batch 4 seq=10000",
    ]
