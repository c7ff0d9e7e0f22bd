import pytest
import torch
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache

from runner.optimize.compile.background import building_in_background
from runner.optimize.compile.timeline import Timeline
from runner.torch_private import compiler as internals


@pytest.fixture
def timeline():
    torch.compiler.reset()
    internals.clear_caches()
    with config.patch(compile_threads=2):
        yield Timeline()
    torch.compiler.reset()
    internals.clear_caches()


def kernels_are_loaded():
    scopes = [vars(module) for module in PyCodeCache.modules]
    return sorted(type(scope[name]) is type(len) for scope in scopes for name in scope if name.startswith("cpp_fused"))


def compiled_sine():
    x = torch.linspace(0, 1, 64, requires_grad=True)
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return x, torch.compile(lambda x: x.sin())(x)


def test_nothing_waits_for_a_kernel_until_it_is_called_or_the_block_ends(timeline):
    with building_in_background(timeline):
        x, result = compiled_sine()
        assert kernels_are_loaded() == [False, True]
    assert kernels_are_loaded() == [True, True]
    result.sum().backward()
    torch.testing.assert_close((result, x.grad), (x.sin(), x.cos()))


def test_autotuning_never_runs_beside_a_build(timeline):
    with building_in_background(timeline), config.patch(max_autotune=True):
        compiled_sine()
        assert kernels_are_loaded() == [True, True]
