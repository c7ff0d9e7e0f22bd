"""Kernels are built, and rewrites checked, while a draft of the graph is compiled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from torch import nn

from runner.optimize.compile.background import waiting_at_the_end
from runner.optimize.compile.model import compile_model
from runner.optimize.compile.options import CompileOptions
from runner.optimize.compile.passes import add_pass
from runner.optimize.kernels.ahead import BUILD
from runner.torch_private import find
from runner.undo import UndoLog


@pytest.mark.skipif(not hasattr(triton.JITFunction, BUILD), reason="this Triton builds nothing ahead")
def test_each_kernel_is_built_once_by_a_fork_and_a_warm_start_forks_nothing(tmp_path):
    script = Path(__file__).parent / "fused/on_device/build_ahead.py"
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300, env=variables)
    cold, warm = ["rehearsed", *["forked"] * 3, *["found"] * 3], [*["found"] * 3, "rehearsed"]
    assert done.stdout.split() == [*cold, "built", *warm], done.stderr[-4000:]


class SineBecomes:
    """A pass whose check accepts only a cosine."""

    can_draft = True

    def __init__(self, function):
        self.function = function

    def draft(self, module):
        for node in module.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = self.function
        module.recompile()
        return "applied"

    def __call__(self, module):
        return self.draft(module) if self.function is torch.cos else "passed over"


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(x)


@pytest.mark.parametrize(
    ("drafted", "expected", "compiles"),
    [(torch.cos, torch.cos, 1), (torch.tan, torch.sin, 2), (torch.linalg.inv, torch.sin, 1)],
    ids=["right", "wrong", "does not compile"],
)
def test_a_draft_runs_only_if_it_passes_its_check(drafted, expected, compiles):
    model, x = Sine(), torch.linspace(0.1, 1, 5, requires_grad=True)
    torch.compiler.reset()
    with UndoLog() as undo:
        add_pass(model, SineBecomes(drafted), undo)
        compiled = compile_model(model, undo, CompileOptions(backend="aot_eager"))
        assert torch.equal(model(x), expected(x))
        assert compiled.record().graphs == compiles


def test_inductors_kernels_are_waited_for_at_their_first_use_or_at_the_end():
    built = []

    def module_with(kernel):
        scope = {"triton_poi_0": find("torch._inductor.codecache:LambdaFuture")(lambda: built.append(kernel) or kernel)}
        find("torch._inductor.async_compile:AsyncCompile")().wait(scope)
        return scope

    with torch._inductor.config.patch(compile_threads=2), waiting_at_the_end():
        forward, backward = module_with("forward"), module_with("backward")
        assert not built
        assert backward["triton_poi_0"].upper() == "BACKWARD"
    assert built == ["backward", "forward"]
    assert (forward, backward) == ({"triton_poi_0": "forward"}, {"triton_poi_0": "backward"})
