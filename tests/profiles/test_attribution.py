"""Real steps on this CPU. FLOPs and bytes are worked out by hand, and no test depends on a time."""

import linecache
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.devices.cpu import Cpu
from runner.devices.cuda import Cuda
from runner.profiles.attribution import Attribution
from runner.profiles.lines import _stack_in, marking_lines
from runner.profiles.marks import map_of, marking, marking_in_a_job, modules_of
from runner.profiles.owners import ModuleMap
from runner.profiles.recording import profile_step
from runner.targets import load_module
from runner.timing.memory import peak_memory
from runner.timing.memory_picture import memory_picture
from runner.traces.costs import Costs

ROWS, WIDTH, INNER, CLASSES, BLOCKS = 24, 16, 40, 10, 3
WEIGHTS = BLOCKS * 2 * WIDTH * INNER + WIDTH * CLASSES


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, INNER, bias=False), nn.Tanh(), nn.Linear(INNER, WIDTH, bias=False))

    def forward(self, x):
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head, self.reentrant = nn.Linear(WIDTH, CLASSES, bias=False), reentrant

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.head(x).sum()


def training(model):
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(ROWS, WIDTH, requires_grad=True)

    def step():
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()

    step()
    return step


@contextmanager
def marking_in_a_run(paths, stacks):
    with marking(paths):
        yield marking_lines(stacks)


@contextmanager
def marking_a_job(paths, stacks):
    yield marking_in_a_job(paths, stacks)


def profiled(model, step, tmp_path, marked=marking_in_a_run, device=Cpu):
    paths = modules_of(model)
    modules = map_of(paths)
    explain = partial(Attribution.explain, cost_of=Costs(), modules=modules)
    with marked(paths, modules.stacks) as around_step:
        return profile_step(device(), around_step(step), tmp_path / "trace.json", explain=explain)


def flops_of(profile):
    return {path: each.flops for path, each in profile.modules.items() if each.flops}


ONE_LAYER, HEAD = BLOCKS * 3 * 2 * ROWS * WIDTH * INNER, 3 * 2 * ROWS * WIDTH * CLASSES


@pytest.mark.parametrize(
    ("marked", "has_compiled"), [(marking_in_a_run, False), (marking_a_job, False), (marking_a_job, True)]
)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_pass_belongs_to_its_module(tmp_path, reentrant, marked, has_compiled, monkeypatch):
    monkeypatch.setattr("runner.torch_private.modules.has_compiled", lambda: has_compiled)
    profile = profiled(model := Net(reentrant), training(model), tmp_path, marked)
    assert flops_of(profile) == {"layers.*.mlp.0": ONE_LAYER, "layers.*.mlp.2": ONE_LAYER, "head": HEAD}
    phases = {"forward", "backward"} | (set() if reentrant is None else {"recompute"})
    assert profile.modules["layers.*.mlp.1"].by_phase.keys() == phases
    assert profile.modules["(optimizer)"].by_phase.keys() == {"optimizer"}
    assert profile.modules["layers.*"].source == f"{__file__}:{Block.forward.__code__.co_firstlineno}"
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_compiled_code_runs_as_it_is_and_its_matmuls_are_known_by_their_weights(tmp_path, whole, fullgraph):
    runs, model = [], Net()

    def backend(graph, _):
        runs.append("compiled")
        return lambda *inputs: runs.append("ran") or graph(*inputs)

    torch.compiler.reset()
    for block in model.layers:  # As a swap does. Dynamo then traces the module's whole call, with its tables of hooks.
        block.mlp.forward = partial(nn.Sequential.forward, block.mlp)
    for module in [model] if whole else model.layers:
        module.forward = torch.compile(module.forward, backend=backend, fullgraph=fullgraph)
    step = training(model)
    runs.clear()
    profile = profiled(model, step, tmp_path)
    step()
    assert runs == ["ran"] * 2 * (1 if whole else BLOCKS)
    # In the backward pass the two layers of an MLP have the same sizes.
    assert flops_of(profile) == {"layers.*.mlp": 2 * ONE_LAYER, "head": HEAD}


def test_what_a_compiled_function_runs_belongs_to_its_model(tmp_path):
    model = Net()
    compiled, x = torch.compile(lambda x: model(x), backend="aot_eager"), torch.randn(ROWS, WIDTH)
    step = lambda: compiled(x).backward()  # noqa: E731
    step()
    profile = profiled(model, step, tmp_path)
    assert flops_of(profile).keys() == {"layers.*.mlp", "head"}
    assert profile.modules["Net"].by_phase.keys() == {"forward", "backward"}


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = self.up(x)
        x = x.erf()
        return self.down(x)


class TwoGates(nn.Module):
    """All four weights have one shape, so only the source tells their matmuls apart."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Gate(), Gate()

    def forward(self, x):
        x = self.first(x)
        return self.second(x)


def text_at(line):
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip()


def test_a_kernel_has_the_line_that_launched_it_or_its_forward_pass(tmp_path):
    model, x = TwoGates(), torch.randn(ROWS, WIDTH)
    profile = profiled(model, lambda: model(x).sum().backward(), tmp_path)
    lines = {each.operator: text_at(each.line) for each in profile.shapes if each.line}
    assert lines["aten::erf"] == lines["aten::exp"] == "x = x.erf()"  # The second is in the backward pass.
    assert {"x = self.up(x)", "return self.down(x)"} < set(map(text_at, profile.lines))
    assert sum(profile.lines.values()) == pytest.approx(sum(each.seconds for each in profile.modules.values()))
    assert sys.gettrace() is None


def test_files_and_modules_may_have_any_name(tmp_path):
    file = tmp_path / '模型 "100%20".py'
    file.write_text("# coding: gbk\ndef step(model, x):\n    return model.投影(x).erf()\n", encoding="gbk")
    model = nn.ModuleDict({"投影": nn.Linear(WIDTH, WIDTH)})
    profile = profiled(model, partial(load_module(str(file)).step, model, torch.randn(ROWS, WIDTH)), tmp_path)
    assert f"{file}:3" in profile.lines
    assert "投影" in profile.modules


def test_a_debugger_keeps_its_tracing_and_a_long_loop_makes_few_marks():
    def debugger(*_):
        return None

    def loop():
        for _ in range(50_000):
            torch.is_grad_enabled()

    sys.settrace(debugger)
    try:
        with marking_lines(stacks := {}):
            loop()
        assert (sys.gettrace(), stacks) == (debugger, {})
    finally:
        sys.settrace(None)
    with torch.profiler.profile() as profiler, marking_lines({}):
        loop()
    assert 1000 < len(profiler.events()) < 2100


@pytest.mark.parametrize("device", [Cpu, pytest.param(Cuda, marks=pytest.mark.cuda)])
def test_inductors_kernels_have_names_modules_and_lines(tmp_path, device):
    model, x = TwoGates().to(device.kind), torch.randn(ROWS, WIDTH, device=device.kind)
    compiled, x = torch.compile(model), x.requires_grad_()
    step = lambda: compiled(x).backward(x)  # noqa: E731
    # Code that another checkout has left in Inductor's cache names that checkout's files.
    with torch.compiler.config.patch(cache_key_tag=__file__):
        step()
    profile = profiled(model, step, tmp_path, marking_a_job, device)
    paths = [f"{gate}.{linear}" for gate in ("first", "second") for linear in ("up", "down")]
    assert flops_of(profile) == dict.fromkeys(paths, 3 * 2 * ROWS * WIDTH * WIDTH)
    assert [profile.modules[gate].by_phase.keys() for gate in ("first", "second")] == [{"forward", "backward"}] * 2
    assert any("_fused_erf" in kernel.name for kernel in profile.kernels)
    assert "x = x.erf()" in map(text_at, profile.lines)


def test_a_fused_op_belongs_to_the_module_whose_weights_it_takes(tmp_path):
    @torch.library.custom_op("attribution_test::merged", mutates_args=())
    def merged(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight.T

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.block = Gate(), Block()

        def forward(self, x):
            merged(x, torch.cat([self.attention.up.weight, self.attention.down.weight]))

    # The activation has the sizes of the other block's weights.
    model, x = Layer().requires_grad_(False), torch.randn(INNER, WIDTH)
    assert flops_of(profiled(model, lambda: model(x), tmp_path)) == {"attention": 2 * INNER * 2 * WIDTH**2}


def test_an_encoder_and_a_decoder_share_the_path_of_their_like_layers():
    found, weights = ModuleMap("T5"), {"encoder.block.*.ff.wi", "encoder.block.*.ff.wo", "decoder.block.*.ff.wi"}
    assert found.narrowest("T5", weights) == "*.block.*.ff"
    assert found.narrowest("encoder", weights) == "encoder.block.*.ff"
    assert found.narrowest("T5", {*weights, "lm_head"}) == "T5"


def test_the_memory_picture_by_hand():
    """A forward pass that keeps its graph. Each Tanh keeps its result, and the next matmul a block's."""
    model, x = Net(), torch.randn(ROWS, WIDTH)
    picture = memory_picture(Cpu(), lambda: model(x), (model, x), modules_of(model))
    assert (picture.parts["weights"], picture.parts["inputs"]) == (4 * WEIGHTS, 4 * ROWS * WIDTH)
    assert picture.activations["layers.*.mlp.1"] == BLOCKS * 4 * ROWS * INNER
    assert sum(picture.activations.values()) == picture.parts["activations"]


def test_the_memory_picture_of_training_sums_to_the_peak():
    model = nn.Linear(512, 512, bias=False)
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(1, 512)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step()
    picture, weight = memory_picture(Cpu(), step, step, modules_of(model)), 4 * 512**2
    held = [picture.parts[part] for part in ("weights", "gradients", "optimizer")]
    assert held == pytest.approx([weight, weight, 2 * weight], abs=8)
    assert sum(picture.parts.values()) == pytest.approx(peak_memory(Cpu(), step), rel=0.002)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_run_says_where_its_time_and_memory_go(run_here, device):
    settings = ["workload.attention=eager", "workload.checkpointing=true", "benchmark.iters=2", "benchmark.warmup=1"]
    case = run_here(f"device={device}", "dtype=fp32", "pipeline=[workload,flops,benchmark]", *settings).case
    profile, parts = case["profile"], case["memory"]["parts"]
    assert sum(each["flops"] for each in profile["modules"].values()) == pytest.approx(case["flops"]["model"])
    assert profile["modules"]["model.layers.*.mlp.up_proj"]["by_phase"].keys() == {"forward", "backward", "recompute"}
    assert profile["suspects"]["unfused_attention"]["where"] == "model.layers.*.self_attn"
    assert case["other_attentions"] == ["sdpa", "flex_attention"]
    weights = case["size"]["parameter_bytes"]
    assert (parts["weights"], parts["optimizer"]) == pytest.approx((weights, 2 * weights), rel=0.01)
    assert sum(parts.values()) == pytest.approx(case["peak_memory"], rel=0.05)


def test_a_line_of_cached_code_is_found_where_it_has_moved(tmp_path):
    (file := tmp_path / "model.py").write_text("# new\n# lines\nx = x.erf()\nx = x.sin()\n")
    frames = ((1, "x = x.erf()"), (2, "x = x.cos()"))
    trace = "".join(f'  File "{file}", line {line}, in forward\n    {text}\n' for line, text in frames)
    assert _stack_in(trace) == ((str(file), 3),)


def test_a_changed_line_map_costs_only_the_lines(monkeypatch):
    monkeypatch.setattr("runner.torch_private.modules.line_maps", lambda: {__file__: ["no pair"]})
    monkeypatch.setattr("runner.profiles.lines.UNAVAILABLE", unavailable := {})
    with marking_lines({}):
        assert Gate()(torch.ones(WIDTH)).shape == (WIDTH,)
    assert (list(unavailable), sys.gettrace()) == (["time by source line"], None)
