"""Causes in traces whose every time is known, in microseconds, and in real profiles."""

import csv
from itertools import pairwise

import pytest

from runner.flops.registry import REGISTERED
from runner.profiles.attribution import Attribution
from runner.profiles.sources import Recorded, Source
from runner.results.records import Profile
from runner.results.result import result_from_json
from runner.scripts.history import TIMED, History, Stretch
from runner.traces.costs import Costs
from tests.profiles.outside import outside
from tests.traces.written import GEMM, Trace, kernel_details

US = 1e-6


@pytest.fixture
def case_of(run_here, tmp_path):
    def read(trace, *overrides):
        path = trace.write(tmp_path / "trace.json") if isinstance(trace, Trace) else trace
        return result_from_json(run_here("workload=trace", f"workload.path={path}", *overrides).result).cases[0]

    return read


def step(end):
    return Trace().range("ProfilerStep#1", 0, end)


def launch(trace, name, dims, start, end, kernel="elementwise_kernel", types=None):
    """Five microseconds before it starts."""
    trace.operator(name, start - 5, dims, types).kernel(kernel, start - 5, start, end)


def first(case):
    return case.findings[0].cause, case.findings[0].seconds / US, case.findings[0].where


def test_attention_that_fell_back_to_matmuls_is_attention(case_of):
    trace, heads, scores = step(1000), [8, 512, 64], [8, 512, 512]
    trace.range("nn.Module: layers.*.mlp", 1, 9).range("nn.Module: layers.*.attention", 390, 990)
    launch(trace, "aten::mm", [[4096, 4096], [4096, 4096]], 10, 410, GEMM)
    launch(trace, "aten::bmm", [heads, [8, 64, 512]], 410, 560, "sgemm", ["float"] * 2)
    launch(trace, "aten::_softmax", [[2, 4, 512, 512]], 560, 850, types=["float"])
    launch(trace, "aten::bmm", [scores, heads], 850, 1000, "sgemm", ["float"] * 2)
    case = case_of(trace)
    assert (case.profile.split["attention"], case.profile.split["matmul"]) == pytest.approx((590 * US, 400 * US))
    # At half the rate of the other matmul, its two products need 400 * 2 * (4 * 8 * 512**2 * 64) / (2 * 4096**3).
    assert first(case) == ("unfused_attention", pytest.approx(590 - 3.125), "layers.*.attention")
    assert "scaled_dot_product_attention(q, k, v" in case.findings[0].advice
    assert not {"wide_dtype", "memory_bound_kernels"} & {each.cause for each in case.findings}


def test_experts_as_batched_matmuls_are_no_attention(case_of):
    trace = step(400)
    launch(trace, "aten::bmm", [[8, 512, 64], [8, 64, 512]], 10, 100, GEMM)
    launch(trace, "aten::gelu", [[8, 512, 512]], 100, 200)
    launch(trace, "aten::bmm", [[8, 512, 512], [8, 512, 64]], 200, 400, GEMM)
    assert case_of(trace).profile.split["attention"] == 0


def test_a_wait_for_the_loader_is_no_reason_for_a_larger_batch(case_of):
    trace = step(1000).range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 790)
    case = case_of(trace.matmul(795, 800, 1000, size=60000))
    assert first(case) == ("input_wait", pytest.approx(790), "(data loader)")
    assert case.profile.idle == pytest.approx({"input_wait": 790 * US, "launching_forward": 10 * US})
    assert case.losses["input_wait"] == pytest.approx(790 * US)
    assert not any("batch size" in each.advice for each in case.findings)


def test_on_a_cpu_the_loaders_own_operators_are_part_of_the_wait(case_of):
    trace = Trace(device=None).range("ProfilerStep#1", 0, 1000)
    trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 800)
    trace.add("cpu_op", "aten::stack", 300, 500)
    trace.add("cpu_op", "aten::mm", 800, 200, **{"Input Dims": [[64, 64]] * 2, "Input type": ["float"] * 2})
    case = case_of(trace)
    assert first(case) == ("input_wait", pytest.approx(800), "(data loader)")
    assert case.profile.idle["input_wait"] == pytest.approx(case.profile.split["idle"]) == pytest.approx(800 * US)
    assert case.profile.split["other"] == pytest.approx(0)


def test_only_a_wait_that_more_work_follows_is_a_synchronisation(case_of):
    trace = step(1000).range("nn.Module: router", 0, 420).matmul(1, 5, 400, size=150000)
    trace.add("cpu_op", "aten::_local_scalar_dense", 10, 390).add("cuda_runtime", "cudaStreamSynchronize", 11, 388)
    trace.matmul(700, 705, 1000, size=100000).add("cuda_runtime", "cudaDeviceSynchronize", 710, 290)
    case = case_of(trace)
    assert first(case) == ("synchronisation", pytest.approx(310), "router")
    assert case.profile.suspects["synchronisation"].calls == 1
    assert "host_bound" not in {each.cause for each in case.findings}


@pytest.mark.parametrize(("columns", "is_found"), [(50257, True), (50304, False)])
def test_an_unaligned_matmul_loses_what_it_takes_beyond_the_others_rate(case_of, columns, is_found):
    trace = step(1000)
    launch(trace, "aten::mm", [[1024, 1024], [1024, 50176]], 10, 200, GEMM)
    launch(trace, "aten::mm", [[1024, 1024], [1024, columns]], 200, 1000, GEMM)
    found = {each.cause: each.seconds / US for each in case_of(trace).findings if each.seconds}
    assert found.get("unaligned_matmul") == (pytest.approx(800 - 190 * 50257 / 50176) if is_found else None)


def test_each_shape_is_set_against_its_own_roofline(case_of):
    """An H100 does 989.4 TFLOP/s and 3.35 TB/s."""
    trace = step(1000)
    launch(trace, "aten::mm", [[4096, 4096], [4096, 4096]], 10, 610, GEMM)
    launch(trace, "aten::mm", [[1, 8192], [8192, 8192]], 610, 910, GEMM)
    launch(trace, "aten::add", [[4096, 4096], [4096, 4096]], 910, 1000)
    least = [2 * 4096**3 / 989.4e12, 2 * (8192**2 + 2 * 8192) / 3.35e12, 3 * 2 * 4096**2 / 3.35e12]
    shapes = case_of(trace).profile.shapes
    assert [each.limit for each in shapes] == ["compute", "memory", "memory"]
    assert [each.seconds - each.lost_seconds for each in shapes] == pytest.approx(least, rel=1e-3)


def test_a_custom_op_with_a_formula_counts_once(case_of, monkeypatch):
    """It runs a kernel of its own, one of torch's matmuls, and its own again."""
    monkeypatch.setitem(REGISTERED, "test::gated", lambda x: 3 * 2 * 1000**3)
    trace = step(400).range("nn.Module: mlp", 0, 300)
    trace.add("cpu_op", "test::gated", 1, 250, **{"Input Dims": [[1000, 1000]], "Input type": ["c10::BFloat16"]})
    trace.kernel("my_gemm", 5, 10, 100).matmul(50, 100, 200).kernel("my_gemm", 90, 200, 400)
    profile = case_of(trace).profile
    assert [(each.operator, each.calls, each.flops) for each in profile.shapes] == [("test::gated", 1, 6e9)]
    assert profile.modules["mlp"].flops == 6e9


def test_kernels_on_an_ascend_chips_cpu(case_of, tmp_path):
    table = kernel_details(tmp_path / "kernel_details.csv", ("MatMulV2", "32,96;96,48", "32,48"), ("Sort", "64", "64"))
    table.write_text(table.read_text().replace("Sort,AI_CORE", "Sort,AI_CPU"))
    found = {each.cause: each for each in case_of(table, "soc=910b2").findings}
    assert found["cpu_fallback"].seconds == pytest.approx(10 * US)
    assert "memory_bound_kernels" not in found


@pytest.mark.parametrize("name", ["traces/h100_qwen1.5-0.5b_forward.json.gz", "ascend/alexnet_ddp_level1"])
def test_the_time_of_a_real_profile_has_owners(case_of, name):
    case = case_of(outside(name))
    modules = case.profile.modules
    computing = {path: each.seconds for path, each in modules.items() if path != "(communication)"}
    assert computing.get("(outside any module)", 0) < 0.06 * sum(computing.values())
    assert sum(each.flops for each in modules.values()) == pytest.approx(case.flops.model)
    assert sum(case.profile.idle.values()) == pytest.approx(case.profile.split["idle"])


def test_a_real_ascend_profile_shows_its_causes(case_of):
    """By the rows of its kernel_details.csv."""
    folder = outside("ascend/alexnet_ddp_level1")
    rows = list(csv.DictReader((folder / "kernel_details.csv").read_text().splitlines()))
    converting = sum(float(row["Duration(us)"]) for row in rows if row["Type"] == "TransData")
    case = case_of(folder, "soc=910b2")
    assert case.profile.suspects["format_conversion"].seconds == pytest.approx(converting * US)
    assert case.profile.modules["AlexNet.Sequential.Conv2d"].by_phase.keys() == {"forward", "backward"}
    assert case.findings[0].cause == "communication"


def test_a_wait_that_begins_a_step_drains_what_the_usual_step_finds_queued(tmp_path):
    """`loss.item()` after the optimizer. The profiled step begins with an empty queue, so it hardly waits."""
    trace = step(1000).range("line: /src/train.py:42 #1", 1, 1).add("cpu_op", "aten::_local_scalar_dense", 2, 10)
    path = trace.matmul(395, 400, 1000).write(tmp_path / "trace.json")
    Recorded(attribution=(attribution := Attribution("cuda"))).read(Source(path, "torch"), "cuda")
    for lead, expected in ((0, 10), (250, 260), (900, 400)):
        attribution.explain(profile := Profile(split={"matmul": 600 * US, "idle": 400 * US}), Costs(), lead=lead * US)
        assert profile.idle["synchronisation"] == pytest.approx(expected * US)
    assert profile.suspects["synchronisation"].line == "/src/train.py:42"


def test_the_lead_is_what_the_device_takes_longer_than_the_host():
    class Event(float):
        query = staticmethod(lambda: True)

        def elapsed_time(self, later):
            return 1000 * (later - self)

    # The host's clock and the device's. The queue is empty at first, and then three seconds long.
    marks = [(host, Event(device)) for host, device in ((0, 100), (1, 104), (6, 109), (11, 114))]
    history = History(None)
    history.unread += [Stretch(TIMED, *ends, number) for number, ends in enumerate(pairwise(marks), 1)]
    history.catch_up()
    assert history.usual_lead == pytest.approx(3)


def test_a_graph_break_costs_its_eager_kernels_and_the_entries_of_further_graphs(case_of, tmp_path):
    trace = step(1000).range("Torch-Compiled Region: 0/0", 0, 990).range("Torch-Compiled Region: 1/0", 600, 980)
    trace.range("## Call CompiledFxGraph a ##", 30, 60).range("## Call CompiledFxGraph b ##", 690, 720)
    launch(trace, "aten::mm", [[4096, 4096], [4096, 4096]], 40, 260, GEMM)
    launch(trace, "aten::mul", [[4096, 4096], [4096, 4096]], 300, 500)
    launch(trace, "aten::mm", [[4096, 4096], [4096, 4096]], 700, 1000, GEMM)
    found = {each.cause: each.seconds / US for each in case_of(trace).findings if each.seconds}
    # Three quarters of the eager kernel, the gap before it, and half of the gaps before the two graphs.
    assert found["graph_break"] == pytest.approx(0.75 * 200 + 40 + (40 + 200) / 2)
    assert found["host_bound"] == pytest.approx((40 + 200) / 2)
    assert "memory_bound_kernels" not in found
    Recorded(attribution=(attribution := Attribution("cuda"))).read(Source(tmp_path / "trace.json", "torch"), "cuda")
    attribution.explain(profile := Profile(split={"matmul": 1e-3, "idle": 1e-3}), Costs(), may_have_breaks=False)
    assert "graph_break" not in {*profile.idle, *profile.suspects}


@pytest.mark.parametrize(("copy_starts", "seconds"), [(700, 300), (500, 100), (100, None)])
def test_copies_to_the_device_count_where_no_compute_hides_them(case_of, copy_starts, seconds):
    trace = step(max(700, copy_starts + 300))
    launch(trace, "aten::mm", [[4096, 4096], [4096, 4096]], 10, 700, GEMM)
    launch(trace, "aten::copy_", [[4096], [4096]], copy_starts, copy_starts + 300, "Memcpy HtoD (Pinned -> Device)")
    found = {each.cause: each.seconds / US for each in case_of(trace).findings if each.seconds}
    assert found.get("host_copies") == (seconds and pytest.approx(seconds))
    assert "memory_bound_kernels" not in found


def test_generated_kernels_lose_only_their_time_beyond_a_good_bandwidth(case_of):
    """An H100 moves 3.35 TB/s. The second kernel takes ten times as long for the same bytes."""
    for took, is_found in ((35, False), (350, True)):
        trace = step(300 + took)
        launch(trace, "aten::mm", [[4096, 4096], [4096, 4096]], 10, 300, GEMM)
        launch(trace, "triton_poi_fused_add_0", [[4096, 4096]] * 3, 300, 300 + took, "triton_poi_fused_add_0")
        found = {each.cause: each.seconds / US for each in case_of(trace).findings if each.seconds}
        expected = pytest.approx(took - 3 * 2 * 4096**2 / (0.7 * 3.35e12) / US) if is_found else None
        assert found.get("memory_bound_kernels") == expected


def test_kernels_that_overlap_share_their_time(case_of):
    """As when each kernel of a decode step starts before the last one has ended."""
    trace = step(600).range("nn.Module: a", 1, 100).range("nn.Module: b", 190, 300)
    launch(trace, "aten::mm", [[1, 4096], [4096, 4096]], 10, 410, GEMM)
    launch(trace, "aten::mm", [[1, 4096], [4096, 4096]], 200, 600, GEMM)
    assert [each.seconds / US for each in case_of(trace).profile.modules.values()] == pytest.approx([295, 295])
