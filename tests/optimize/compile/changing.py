"""Workloads whose code depends on something that is not in their graph: each scales by the number in one variable."""

import os
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch._inductor import decomposition, lowering
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

VARIABLE = "MFU_TEST_SCALE"
STATE = SimpleNamespace(scale=1.0, table={}, function=None)
PATCH = SimpleNamespace(monkeypatch=None)


def scale():
    return float(os.environ.get(VARIABLE, "1"))


def built(function):
    """Products alone, so that Inductor needs no C++ compiler."""
    return function, (torch.randn(8, 8, requires_grad=True),)


def scaled(x, factor):
    return torch.addmm(x, x, x, beta=0, alpha=factor)


def variable(device, dtype):
    return built(lambda x: scaled(x, scale()))


def presence_of_a_variable(device, dtype):
    return built(lambda x: scaled(x, 2 if VARIABLE in os.environ else 1))


def getenv(device, dtype):
    return built(lambda x: scaled(x, float(os.getenv(VARIABLE, "1"))))


def attribute_of_a_global(device, dtype):
    STATE.scale = scale()
    return built(lambda x: scaled(x, STATE.scale))


def attribute_of_a_library(device, dtype):
    PATCH.monkeypatch.setattr(np, "mfu_test_scale", scale(), raising=False)
    return built(lambda x: scaled(x, np.mfu_test_scale))


def key_of_a_table(device, dtype):
    STATE.table = {"twice": None} if scale() == 2 else {"once": None}
    return built(lambda x: scaled(x, 2 if "twice" in STATE.table else 1))


def missing_key(device, dtype):
    STATE.table = {"factor": 2} if scale() == 2 else {}

    def step(x):
        try:
            return scaled(x, STATE.table["factor"])
        except KeyError:
            return scaled(x, 1)

    return built(step)


def chosen_function(device, dtype):
    STATE.function = torch.mul if scale() == 2 else torch.matmul
    return built(lambda x: STATE.function(x, x))


class Scaling(nn.Module):
    factor = 1.0

    def forward(self, x):
        return scaled(x, self.factor)


def class_attribute(device, dtype):
    PATCH.monkeypatch.setattr(Scaling, "factor", scale())
    return built(Scaling())


def patched_class(device, dtype):
    if scale() == 2:
        PATCH.monkeypatch.setattr(Scaling, "forward", lambda self, x: scaled(x, 2))
    return built(Scaling())


def patched_torch_class(device, dtype):
    if scale() == 2:
        PATCH.monkeypatch.setattr(nn.Identity, "forward", lambda self, x: scaled(x, 2))
    layer = nn.Identity()
    return built(lambda x: layer(x) @ x)


@torch.compiler.assume_constant_result
def constant_scale():
    return scale()


def constant_result(device, dtype):
    return built(lambda x: scaled(x, constant_scale()))


@torch.compiler.allow_in_graph
def allowed(x):
    return scaled(x, scale())


def allowed_in_graph(device, dtype):
    return built(lambda x: allowed(x))


def allowed_under_checkpoint(device, dtype):
    return built(lambda x: checkpoint(lambda y: allowed(y), x, use_reentrant=False))


@torch.compiler.allow_in_graph
class Allowed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x @ x

    @staticmethod
    def backward(context, gradient):
        return scaled(gradient, scale())


def function_under_checkpoint(device, dtype):
    return built(lambda x: checkpoint(lambda y: Allowed.apply(y), x, use_reentrant=False))


@torch.library.custom_op("mfu_test_changing::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


square.register_fake(torch.empty_like)
square.register_autograd(lambda context, gradient: scaled(gradient, STATE.scale))


def backward_of_an_op(device, dtype):
    STATE.scale = scale()
    return built(lambda x: square(x))


def method_of_tensors(device, dtype):
    PATCH.monkeypatch.setattr(torch.Tensor, "inverse", lambda x: scaled(x, scale()))
    return built(lambda x: x.inverse())


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return "Wrapped"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Wrapped(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))
        return scaled(result, scale()) if function is torch.ops.aten.mm.default else cls(result)


def tensor_subclass(device, dtype):
    weight = Wrapped(torch.randn(8, 8))
    return (lambda x: x @ weight), (torch.randn(8, 8),)


def decomposed(device, dtype):
    table = decomposition.fast_random_decomps()
    PATCH.monkeypatch.setitem(table, torch.ops.aten.sin.default, lambda x: scaled(x, scale()))
    return (lambda x: x.sin()), (torch.randn(8, 8),)


def lowered(device, dtype):
    addmm = lowering.lowerings[torch.ops.aten.addmm.default]
    PATCH.monkeypatch.setitem(lowering.lowerings, torch.ops.aten.sin.default, lambda x: addmm(x, x, x, alpha=scale()))
    return (lambda x: x.sin()), (torch.randn(8, 8),)


def attention_backend(device, dtype):
    torch.backends.cuda.enable_flash_sdp(scale() == 1)
    return (lambda x: nn.functional.scaled_dot_product_attention(x, x, x)), (torch.randn(1, 1, 8, 8),)
