"""Where steps begin and end, and what of a trace belongs to them."""

import random

import pytest

from runner.errors import InputError
from runner.profiles import json_events, spill
from tests.traces.recorded import blocks, read, record
from tests.traces.written import BF16, GEMM, Trace

MATMUL = 2 * 1000**3


def microseconds(record):
    return [round(step.seconds * 1e6, 3) for step in record.steps]


def test_a_step_lasts_till_its_kernels_end_and_not_while_earlier_ones_run(tmp_path):
    trace = Trace().kernel(GEMM, None, 0, 300).range("ProfilerStep#1", 10, 20).range("ProfilerStep#2", 20, 30)
    found = read(trace.matmul(11, 300, 700).matmul(21, 700, 1200, 3000).write(tmp_path / "t.json"))
    assert microseconds(found) == [400, 500]
    assert [step.flops for step in found.steps] == [MATMUL, 3 * MATMUL]
    assert (found.flops.model, found.flops.uncounted, found.profile.split["idle"]) == (2 * MATMUL, [], pytest.approx(0))


def test_a_marker_takes_only_its_ranges(tmp_path):
    trace = Trace().range("decode 1", 0, 100).range("prefill", 100, 900).range("decode 2", 900, 1100)
    path = trace.matmul(10, 20, 50).matmul(110, 120, 800, 9000).matmul(910, 920, 950).write(tmp_path / "t.json")
    found = read(path, "decode")
    assert (microseconds(found), found.flops.model) == ([100, 200], MATMUL)
    assert found.profile.split["matmul"] == pytest.approx(30e-6)
    with pytest.raises(InputError, match="no range whose name begins with 'train'"):
        read(path, "train")


def test_two_optimizers_end_one_step(tmp_path):
    trace = Trace()
    for start in (0, 100):
        trace.matmul(start, start + 5, start + 50).range("Optimizer.step#Muon.step", start + 60, start + 80)
        trace.matmul(start + 61, start + 65, start + 70).range("Optimizer.step#AdamW.step", start + 80, start + 100)
        trace.kernel("adam", start + 81, start + 85, start + 90)
    found = read(trace.write(tmp_path / "t.json"))
    assert (microseconds(found), found.flops.by_phase) == ([100, 100], {"forward": MATMUL, "optimizer": MATMUL})


def test_without_a_schedule_the_optimizer_marks_the_steps(tmp_path):
    step = blocks("cpu")
    scheduled, bare = (read(record(step, tmp_path / f"{each}.json", scheduled=each)) for each in (True, False))
    assert [each.flops for each in bare.steps] == [each.flops for each in scheduled.steps]
    assert not bare.notes


def test_an_operator_with_no_kernel_ran_only_if_launches_were_lost(tmp_path):
    trace = Trace().matmul(0, 10, 20).operator("aten::mm", 30, [[1000, 1000]] * 2)
    assert read(trace.write(tmp_path / "t.json")).flops.model == MATMUL
    assert read(trace.kernel(GEMM, None, 40, 50).write(tmp_path / "t.json")).flops.model == 2 * MATMUL


def test_a_matmul_with_no_operator_is_listed(tmp_path):
    found = read(Trace().matmul(0, 10, 20).kernel(GEMM, 30, 40, 50).write(tmp_path / "t.json"))
    assert (found.flops.model, found.flops.uncounted) == (MATMUL, [{"op": GEMM, "calls": 1}])


@pytest.mark.parametrize(("values", "pairs"), [(["", "", "", "0.", "True", "False", ""], 64 * 65 // 2), (None, 64**2)])
def test_an_older_trace_does_not_tell_causal_attention(values, pairs, tmp_path):
    dims, types = [[2, 4, 64, 32]] * 3 + [[]] * 4, [BF16] * 3 + ["Scalar"] * 3 + [""]
    trace = Trace().operator("aten::_scaled_dot_product_flash_attention", 0, dims, types, values)
    count = read(trace.kernel("flash_fwd_kernel", 0, 5, 9).write(tmp_path / "t.json")).flops
    assert (count.model, count.is_upper_bound) == (2 * 4 * pairs * 4 * 32, values is None)


def test_the_operators_of_flash_attn(tmp_path):
    values = ["", "", "", "0.", "0.125", "True", "-1", "-1", "0."]
    dims, types = [[2, 64, 4, 32]] * 3 + [[]] * 6, [BF16] * 3 + ["Scalar"] * 6
    trace = Trace().operator("flash_attn::_flash_attn_forward", 0, dims, types, values)
    trace.operator(
        "flash_attn::_flash_attn_backward", 10, dims[:1] * 6 + dims, types[:1] * 6 + types, [""] * 6 + values
    )
    trace.kernel("flash_fwd_kernel", 0, 5, 9).kernel("flash_bwd_kernel", 10, 15, 19)
    assert read(trace.write(tmp_path / "t.json")).flops.model == 3 * 2 * 4 * (64 * 65 // 2) * 4 * 32


@pytest.mark.parametrize("seed", range(3))
def test_the_split_is_that_of_a_count_of_microseconds_in_any_order_and_window(seed, tmp_path, monkeypatch):
    for name, value in {"ROWS_A_PAGE": 2, "ROWS_A_WINDOW": 8, "BYTES_IN_MEMORY": 64}.items():
        monkeypatch.setattr(spill, name, value)
    monkeypatch.setattr(json_events, "BLOCK", 1000)
    chance, trace = random.Random(seed), Trace().range("ProfilerStep#1", 0, 3000)
    computing, sending = set(), set()
    for launched in range(0, 2000, 20):
        start = launched + chance.randrange(5, 200)
        end = start + chance.choice([1, 5, 30, 150])
        if chance.random() < 0.3:
            trace.all_reduce(launched, start, end, 1, 2)
            sending.update(range(start, end))
        else:
            trace.matmul(launched, start, end)
            computing.update(range(start, end))
    chance.shuffle(trace.events)
    found = read(trace.write(tmp_path / "t.json"))
    expected = {"matmul": len(computing), "communication": len(sending - computing), "attention": 0, "other": 0}
    expected["idle"] = 3000 - len(computing | sending)
    assert {kind: seconds * 1e6 for kind, seconds in found.profile.split.items()} == pytest.approx(expected)
    assert found.flops.model == MATMUL * sum(event["name"] == "aten::mm" for event in trace.events)


@pytest.mark.parametrize(
    ("name", "dims", "flops"),
    [
        ("addmm_t_view", [[160], [4, 32, 96], [160, 96], [128, 160]], 2 * 128 * 96 * 160),
        ("mm_t_threshold_backward", [[4, 32, 160], [128, 96], [160, 96]], 2 * 160 * 128 * 96),
        ("add_bmm_relu", [[4, 32, 96], [4, 96, 160], [160], [4, 32, 160]], 2 * 4 * 32 * 96 * 160),
        ("addmm_select", [[160], [4, 32, 96], [4, 96, 160], [32, 160]], None),
    ],
)
def test_inductors_matmuls_count_unless_they_take_slices(name, dims, flops, tmp_path):
    trace = Trace().operator(f"triton_tem_fused_{name}_0", 0, dims).kernel(f"triton_tem_fused_{name}_0", 0, 5, 9)
    assert [step.flops for step in read(trace.write(tmp_path / "t.json")).steps] == [flops]
