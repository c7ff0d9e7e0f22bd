import json
import multiprocessing
import os
from importlib.util import find_spec

import pytest
import torch
import torch_npu
import transformers
from torch.utils.flop_counter import FlopCounterMode

from runner.config.composer import Composer
from runner.devices.detect import find_kind
from runner.devices.npu import Npu
from runner.devices.precision import precision_restored, set_matmul_precision, uses_tf32
from runner.errors import InputError
from runner.profiles.recording import record_kernels
from runner.results.presets import Preset
from runner.stages.flops import count
from tests.traces.recorded import read


@pytest.fixture
def matrix(npu):
    return torch.ones(64, 64).to(npu.torch_device)


def test_detection(npu):
    assert find_kind("auto") is Npu
    assert (npu.name, npu.identity, npu.cache_bytes) == ("Ascend910B3", "npu-0", 192 << 20)
    assert (
        npu.properties().items() >= {"cube_cores": 20, "vector_cores": 40, "soc_version": 223, "driver": None}.items()
    )
    assert npu.match(Composer().presets).name == "910B3"


def test_a_preset_matches_exactly_or_not_at_all(npu):
    near = [Preset("a", "npu", ["Ascend910B"]), Preset("b", "npu", ["Ascend910B3X"], soc_version=223)]
    assert npu.match([*near, Preset("c", "cuda", ["Ascend910B3"]), Preset("d", "npu", soc_version=221)]) is None
    assert npu.match([*near, Preset("by number", "npu", soc_version=223)]).name == "by number"


def test_visible_devices(npu, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3,5")
    assert npu.identity == "npu-3"
    for hiding_all, way_out in (("1,0", "Export 0,1"), ("0, 1", "only commas")):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", hiding_all)
        with pytest.raises(InputError, match=way_out):
            Npu.count()


def test_hf32_follows_the_runs_precision_and_is_put_back(npu):
    def switches():
        return torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32

    assert switches() == (False, True)
    with precision_restored():
        for precision, is_on in (("high", True), ("highest", False)):
            set_matmul_precision(precision)
            assert (*switches(), uses_tf32(npu.torch_device)) == (is_on,) * 3
        torch.set_float32_matmul_precision("high")
        assert not uses_tf32(npu.torch_device)
        torch.npu.matmul.allow_hf32 = True
        assert uses_tf32(npu.torch_device)
    assert switches() == (False, True)


def test_memory(npu):
    npu.reset_peak_memory()
    before = npu.peak_memory()
    torch.empty(32 << 20, dtype=torch.uint8, device=npu.torch_device)
    assert npu.peak_memory() - before == pytest.approx(32 << 20, rel=0.01)
    npu.empty_cache()
    npu.reset_peak_memory()
    assert npu.peak_memory() == before


def test_a_graph_is_captured_once_and_replayed(npu, matrix, calls, monkeypatch):
    replay = npu.capture_graph(lambda: matrix + matrix)
    replay()
    replay()
    # Some releases fill in the random generator's state at each capture and replay.
    kernels = [name for name, _ in calls("kernel") if name != "aclnnInplaceFillScalar"]
    assert (kernels, len(calls("replay"))) == (["aclnnAdd"], 2)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(InputError, match="TASK_QUEUE_ENABLE=1"):
        npu.capture_graph(lambda: None)


def test_a_fallback_is_named_every_time_and_only_where_it_ran(npu, matrix):
    for _ in range(2):  # torch_npu warns only the first time
        with npu.watch_fallbacks() as operators:
            torch.special.bessel_j0(matrix)
        assert operators == ["aten::special_bessel_j0"]
    with npu.watch_fallbacks() as operators:
        (matrix @ matrix).cpu()
    assert operators == []


def test_kernels_come_through_torch_npus_own_parser(npu, matrix, tmp_path):
    def work():
        torch.nn.functional.linear(matrix[None], matrix)
        matrix + matrix
        matrix + matrix

    start_method = multiprocessing.get_start_method(allow_none=True)
    kernels = record_kernels(npu, work, tmp_path / "trace.json")
    assert [(kernel.name, kernel.operator, kernel.kind, kernel.seconds) for kernel in kernels] == [
        ("aclnnMatmul", "aten::matmul", "matmul", 1e-6),
        *[("aclnnAdd", "aten::add", "other", 1e-6)] * 2,
    ]
    assert len({kernel.call for kernel in kernels}) == 3
    assert "aten::linear" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())}
    assert (tmp_path / "trace_ascend_pt/profiler_info.json").exists()
    assert [kernel.name for kernel in record_kernels(npu, work)] == [kernel.name for kernel in kernels]
    assert multiprocessing.get_start_method(allow_none=True) == start_method


def test_without_msprof_there_are_no_kernels_and_a_warning(npu, matrix, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", os.defpath)
    assert record_kernels(npu, lambda: matrix + matrix, tmp_path / "trace.json") == []
    assert "msprof" in caplog.text


def llama_step(device):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, **shape))
    model, tokens = model.to(device), torch.arange(64).view(2, 32).to(device)
    return lambda: model(tokens, use_cache=False, labels=tokens).loss.backward()


def test_a_llama_step_counts_the_same_as_on_the_cpu(npu):
    weights = 2 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 256) + 512 * 128
    linear, attention = 6 * 64 * weights, 3 * 2 * (2 * 4 * (32 * 33 // 2) * 4 * 32)
    step = llama_step(npu.torch_device)
    here, on_cpu = count(step), count(llama_step("cpu"))
    assert not here.uncounted
    assert here.model == on_cpu.model == pytest.approx(linear + attention, abs=2 * 16 * 32)  # the rotary table
    with FlopCounterMode(display=False) as stock:
        step()
    assert stock.get_total_flops() == pytest.approx(linear / 3, abs=2 * 16 * 32)


def test_a_profile_of_level0_counts_as_the_step_does(npu, tmp_path):
    step, profiler = llama_step(npu.torch_device), torch_npu.profiler
    keep = profiler.tensorboard_trace_handler(str(tmp_path))
    with profiler.profile(record_shapes=True, schedule=profiler.schedule(0, 2), on_trace_ready=keep) as recording:
        for _ in range(2):
            step()
            recording.step()
    traced = read(tmp_path)
    # It does not show that the attention is causal.
    assert [each.flops for each in traced.steps] == [count(step).full_square] * 2
    assert (traced.flops.is_upper_bound, traced.flops.uncounted) == (True, [])
    assert "Left out" in traced.notes[0]  # the cycle that began as the profiler stopped


def test_flops_ranges_reach_mstx(npu, calls, tmp_path):
    step, counts = llama_step(npu.torch_device), []
    record_kernels(npu, lambda: counts.append(count(step)), tmp_path / "trace.json")
    ranges = [message for domain, message in calls("range_start") if domain == "mfu_flops"]
    assert sum(int(message.partition("-")[0]) for message in ranges) == counts[0].model
    assert len(ranges) == calls("range_end").count(("mfu_flops", ""))


def test_we_open_a_range_only_where_torch_npu_opens_none(npu, matrix, calls, tmp_path):
    profiler, has_hooks = torch_npu.profiler, find_spec("torch_npu.profiler._flops_hook")
    keep = profiler.tensorboard_trace_handler(str(tmp_path), analyse_flag=False)
    settings = {"with_flops": True, "experimental_config": profiler._ExperimentalConfig(mstx=True)}
    with profiler.profile(on_trace_ready=keep, **settings), npu.profiler_range("1-ours"):
        torch.mm(matrix, matrix)
    assert [message for _, message in calls("range_start")] == [f"{2 * 64**3}-mm" if has_hooks else "1-ours"]


def test_the_fused_attention_op_is_counted_forward_and_backward(npu):
    query = torch.ones(2, 16, 4 * 32, dtype=torch.float16).to(npu.torch_device).requires_grad_()
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(npu.torch_device)

    def step():
        torch_npu.npu_fusion_attention(query, query, query, 4, "BSH", atten_mask=mask, sparse_mode=3)[
            0
        ].sum().backward()

    counted = count(step)
    assert (counted.model, counted.uncounted) == (3 * 2 * 4 * (16 * 17 // 2) * 4 * 32, [])


def test_calibrate_sees_the_matrix_work_of_torch_npus_own_operators(npu):
    from runner.predict.calibration import recorded_calls
    from runner.predict.kernels import Attention, Matmul, MemoryBound

    x, weight = (
        torch.ones(*shape, device="npu", dtype=torch.half, requires_grad=True) for shape in ((2, 32, 16), (64, 16))
    )
    with recorded_calls() as calls:
        heads = torch.nn.functional.linear(x, weight).view(2, 32, 4, 16).transpose(1, 2)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum().backward()
    assert {kernel for call in calls for kernel in call.kernels if not isinstance(kernel, MemoryBound)} == {
        Matmul(64, 64, 16, "fp16"),
        Matmul(64, 16, 64, "fp16", layout="nn"),
        Matmul(16, 64, 64, "fp16", layout="tn"),
        *(Attention(2, 4, 4, 32, 32, 16, "fp16", causal=True, backward=backward) for backward in (False, True)),
    }
    with torch.no_grad():
        for call in calls:
            call.again()
