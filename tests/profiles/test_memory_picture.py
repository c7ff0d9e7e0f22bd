"""The memory picture of a script and of a trace. The sizes are worked out by hand."""

import gzip
import json

import pytest
import torch
from torch import nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from runner import api
from runner.profiles.sources import find_sources
from runner.traces.job import read_traces
from tests.profiles.outside import outside

WIDTH, LAYERS = 256, 4
WEIGHTS = 4 * LAYERS * WIDTH**2
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def training(rows, device, optimizer_class=torch.optim.AdamW):
    layers = (part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()))
    model = nn.Sequential(*layers).to(device)
    optimizer, x = optimizer_class(model.parameters(), fused=True), torch.randn(rows, WIDTH, device=device)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 2048])
def test_a_script_gets_the_picture(tmp_path, capfd, rows, device):
    step = training(rows, device)
    with api.measure(tmp_path / "run") as result:
        for _ in range(10):
            step()
    picture = result["cases"][0]["memory"]
    parts = picture["parts"]
    assert (parts["weights"], parts["optimizer"]) == pytest.approx((WEIGHTS, 2 * WEIGHTS), rel=0.001)
    if rows == 1:
        # Those of the step before were freed as this one began.
        assert parts["gradients"] == WEIGHTS
    else:
        assert picture["activations"]["Sequential.1"] == picture["activations"]["Sequential.5"] == 4 * rows * WIDTH
    assert not picture.get("inferred")
    assert "unknown size" not in capfd.readouterr().err


def test_a_script_that_generates_has_its_cache_in_the_picture(tmp_path):
    config = LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=4, num_attention_heads=2, vocab_size=8)
    model, cache, prompt = LlamaForCausalLM(config).eval(), DynamicCache(), 1000
    with torch.no_grad():
        model(torch.zeros(1, prompt, dtype=torch.long), past_key_values=cache)
        with api.measure(tmp_path / "run") as result:
            for _ in range(10):
                model(torch.zeros(1, 1, dtype=torch.long), past_key_values=cache)
    # Keys and values of four layers. One tensor more is there while it is copied to grow.
    assert result["cases"][0]["memory"]["parts"]["cache"] == pytest.approx(9 * 4 * 32 * prompt, rel=0.02)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("optimizer", "moments"), [(torch.optim.AdamW, 2), (torch.optim.SGD, 0)])
def test_a_trace_infers_what_was_there_before_it(tmp_path, optimizer, moments, device):
    (step := training(1, device, optimizer))()
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
        step()
        step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    picture = read_traces(find_sources(tmp_path / "trace.json")).record.memory
    held = [picture.parts.get(part, 0) for part in ("weights", "gradients", "optimizer")]
    assert held == pytest.approx([WEIGHTS, WEIGHTS, moments * WEIGHTS], rel=0.001)
    assert picture.inferred == ["weights", "optimizer"][: 1 + bool(moments)]


def test_a_trace_with_stacks_has_activations_by_module_and_one_without_memory_events_has_no_picture(tmp_path):
    (step := training(2048, "cpu"))()
    pictures = []
    for has_memory in (True, False):
        with torch.profiler.profile(record_shapes=True, profile_memory=has_memory, with_stack=True) as profiler:
            step()
        profiler.export_chrome_trace(str(path := tmp_path / f"{has_memory}.json"))
        pictures.append(read_traces(find_sources(path)).record.memory)
    # The peak falls once the first gradient is added, and by then the last result is freed.
    assert pictures[0].activations["Tanh"] == (LAYERS - 1) * 4 * 2048 * WIDTH
    assert pictures[1] is None


def test_a_real_gpu_trace_sums_to_its_allocators_peak():
    """A forward pass of Qwen1.5-0.5B, whose 464 million weights in bf16 were there before it."""
    path = outside("traces/h100_qwen1.5-0.5b_forward.json.gz")
    events = [each["args"] for each in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if "args" in each]
    parts = read_traces(find_sources(path)).record.memory.parts
    assert sum(parts.values()) == max(each.get("Total Allocated", 0) for each in events)
    assert parts["other"] == pytest.approx(2 * 464e6, rel=0.1)
